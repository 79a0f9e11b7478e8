"""Least squares and its penalised kin are scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_regression
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.helpers import per_task, resample
from tests.kernels.helpers import AWKWARD, awkward, both_engines


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        Ridge(3.0),
        Lasso(0.1, tol=1e-10, max_iter=10**5),
        ElasticNet(0.2, tol=1e-10, max_iter=10**5),
    ],
)
def test_linear_kernels_are_scikit_learns(regression, model, intercept, scaled):
    X, y = regression
    X = np.column_stack([X * [1, 30, 0.1, 1] + [0, 20, 0, 1], np.arange(80) < 1])  # often constant
    model.set_params(fit_intercept=intercept)
    rows = [np.arange(1, 80), *np.random.default_rng(0).integers(80, size=(6, 80))][::-1]
    rows[0] = np.arange(80) // 2
    fast, own = both_engines(
        make_pipeline(StandardScaler(), model) if scaled else model,
        X,
        y + 50,
        "linear",
        resamples=rows,
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


@pytest.mark.parametrize("model", [Ridge(5.0), make_pipeline(StandardScaler(), Ridge(5.0))])
def test_ridge_with_more_columns_than_rows(model):
    X, y = make_regression(40, 90, noise=5, random_state=0)
    fast, own = both_engines(model, X[:30] + 3, y[:30], "linear", X_eval=X + 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)


def test_a_run_may_mix_solved_and_declined_draws(regression):
    X, y = regression
    X = np.c_[X, np.arange(80) == 0]  # least squares is singular in a resample without that row
    rows = [np.arange(80) // 2, *(resample(index, 80) for index in range(12))]
    assert 0 < sum(0 in one for one in rows) < len(rows)
    with per_task(13):
        fast, own = both_engines(LinearRegression(), X, y, "linear", resamples=rows)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)
    assert_array_equal(fast["counts"], own["counts"])


def test_an_outlier_that_a_resample_lacks_costs_no_digits(regression):
    X, y = regression
    X[0, 0] = 1e9
    rows = [np.arange(80) // 2, np.arange(1, 80)]
    fast, own = both_engines(
        make_pipeline(StandardScaler(), Ridge()), X, y, "linear", resamples=rows, X_eval=X[1:]
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


def test_a_grid_of_penalties_shares_work_but_not_answers(regression):
    fast, own = both_engines(Ridge(), *regression, "linear", param_grid={"alpha": [0.1, 10, 1000]})
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize(
    "model",
    [Lasso(0.002), Lasso(0.3), Lasso(0.05, tol=0.03), Lasso(500), ElasticNet(0.01, l1_ratio=0)],
)
def test_coordinate_descent_stops_where_scikit_learns_does(model, case):
    X, y, options = awkward(case)
    fast, own = both_engines(model, X, y, "linear", 20, **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)
