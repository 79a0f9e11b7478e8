"""Least squares and its penalised kin are scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_regression
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from dask_stability.kernels import UsersFeatures
from dask_stability.kernels.linear.kernel import LinearKernel
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample
from tests.helpers import per_task, resample
from tests.kernels.helpers import AWKWARD, awkward, both_engines, mixed_table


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
    # Without the first row, the last column is too near the first for cross-products.
    X = np.c_[X, X[:, 0] + (np.arange(80) == 0) + 1e-5 * np.cos(np.arange(80))]
    rows = [np.arange(80) // 2, *(resample(index, 80) for index in range(12))]
    assert 0 < sum(0 in one for one in rows) < len(rows)
    with per_task(13):
        fast, own = both_engines(LinearRegression(), X, y, "linear", resamples=rows, most_left=4)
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


@pytest.mark.parametrize(
    "steps",
    [
        [StandardScaler(), LinearRegression()],
        pytest.param([LinearRegression(fit_intercept=False)], marks=pytest.mark.slow),
        pytest.param([StandardScaler(), Ridge()], marks=pytest.mark.slow),
        pytest.param([Lasso(0.01)], marks=pytest.mark.slow),
    ],
)
def test_collinear_indicators_on_a_fresh_table(steps):
    """A resample that lacks the rare category shows which of the equal fits was taken."""
    prepare, X, y = mixed_table()
    rows = [resample(0, 120), np.flatnonzero(X["c"] != "s")]
    fast, own = both_engines(
        make_pipeline(prepare, *steps), X, y, "prepared+linear", resamples=rows
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize(("noise", "engine"), [(0, "linear"), (1e-9, "linear"), (2e-6, "sklearn")])
def test_least_squares_is_declined_near_where_it_drops_a_direction(regression, noise, engine):
    X, y = regression
    X = np.c_[X, X[:, 0] + noise * np.random.default_rng(1).normal(size=80)]
    fast, own = both_engines(LinearRegression(), X, y, engine, 3, X_eval=X + np.arange(5))
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-7)


def test_ridge_takes_columns_in_very_different_units(regression):
    X, y = regression
    fast, own = both_engines(Ridge(), X * [1e5, 1, 1e-3, 1], y, "linear", 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "engine"),
    [(Lasso(0.01), "linear"), (Ridge(), "sklearn"), (LinearRegression(), "sklearn")],
)
def test_only_coordinate_descent_is_the_same_on_a_sparse_table(regression, model, engine):
    X, y = regression
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), model)
    fast, own = both_engines(pipeline, X.round(), y, f"prepared+{engine}", 4)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize("model", [Ridge(2.0), ElasticNet(0.01, l1_ratio=0, tol=1e-11)])
def test_a_member_with_its_own_columns_has_their_fit_and_leverage(regression, model):
    X, y = regression
    sample, rows, columns = Sample(X, y, (X,), y, None), resample(0, 80), np.array([3, 0, 3])
    counts = np.bincount(rows, minlength=80)
    draw = Draw(0, rows, counts, 0, columns=columns)
    [found] = LinearKernel(model, sample).fit(UsersFeatures(sample), [draw], leverage=True)
    expected = model.fit(X[rows][:, columns], y[rows]).predict(X[:, columns])
    assert_allclose(found.predictions, expected, atol=1e-8)
    Z = np.c_[X[:, columns], np.ones(80)] * np.sqrt(counts)[:, None]
    penalty = np.diag([1, 1, 1, 0]) * model.alpha * (1 if isinstance(model, Ridge) else 80)
    assert_allclose(found.leverage, np.diag(Z @ np.linalg.solve(Z.T @ Z + penalty, Z.T)))


@pytest.mark.parametrize("n_columns", [2, 70])  # solved by columns, and by rows
def test_a_column_that_varies_only_by_rounding_is_not_scaled_up(n_columns):
    random = np.random.default_rng(0)
    X = random.normal(size=(60, n_columns))
    X[:, 1] = np.r_[0.6, np.where(random.random(59) < 0.3, 0.1 + 0.2, 0.3)]
    rows = [np.arange(60) // 2 * 2, np.arange(1, 60)]
    model = make_pipeline(StandardScaler(), Ridge())
    fast, own = both_engines(model, X, X[:, 0] + random.normal(size=60), "linear", resamples=rows)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)
