"""Linear models that tune their own penalty choose the one that scikit-learn does."""

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as ms
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNetCV, LassoCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dask_stability.kernels.linear import kernel as linear
from dask_stability.kernels.products import cross_products_of_few
from tests.helpers import audit, per_task, resample
from tests.kernels.helpers import both_engines, mixed_table

pytestmark = pytest.mark.usefixtures("serial")
slow = pytest.mark.slow
ALPHAS = np.logspace(-1, 2.5, 15)
OVERLAPPING = [(np.arange(50), np.arange(40, 70)), (np.arange(40, 80), np.arange(40))]


@pytest.fixture
def noisy():
    """Weak signals, so that the choice varies; and a column that is often constant in a fold."""
    random = np.random.default_rng(0)
    X = random.normal(size=(80, 6))
    y = X[:, 0] + X[:, 1] / 3 + random.normal(size=80) + 2
    return np.c_[X * [1, 3, 0.5, 1, 1, 1] + [0, 5, 0, 1, 0, 0], np.arange(80) < 2], y


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"inner_cv": "naive"}, marks=slow),
        pytest.param({"groups": np.arange(80) // 4}, marks=slow),
        pytest.param({"sample_weight": 0.5 + np.arange(80) % 4}, marks=slow),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), LassoCV(alphas=20, cv=3)),
        ElasticNetCV(l1_ratio=[0.2, 0.9], alphas=8, cv=ms.ShuffleSplit(2), fit_intercept=False),
        RidgeCV(ALPHAS),
        pytest.param(LassoCV(alphas=[0.01, 1, 0.1], cv=OVERLAPPING, tol=0.01), marks=slow),
        pytest.param(make_pipeline(StandardScaler(), LassoCV(fit_intercept=False)), marks=slow),
        pytest.param(RidgeCV(ALPHAS[::4], scoring="neg_mean_absolute_error"), marks=slow),
        pytest.param(
            make_pipeline(StandardScaler(), RidgeCV(ALPHAS[::4], fit_intercept=False)), marks=slow
        ),
        pytest.param(RidgeCV(ALPHAS[::4], cv=ms.KFold(3, shuffle=True)), marks=slow),
    ],
)
def test_tuned_linear_models_are_scikit_learns(noisy, model, options):
    is_prepared = hasattr(model, "steps") and "sample_weight" in options
    kernel = "prepared+linear-cv" if is_prepared else "linear-cv"
    fast, own = both_engines(model, *noisy, kernel, 4, X_eval=noisy[0][:30] + 0.5, **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@slow
@pytest.mark.parametrize("model", [LassoCV(), RidgeCV(ALPHAS), RidgeCV(cv=3)])
def test_collinear_indicators_on_a_fresh_table(model):
    prepare, X, y = mixed_table()
    pipeline = make_pipeline(prepare, StandardScaler(), model)
    fast, own = both_engines(pipeline, X, y, "prepared+linear-cv", 10)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@slow
@pytest.mark.parametrize("model", [LassoCV(alphas=10, cv=3), RidgeCV(ALPHAS)])
def test_within_a_search(noisy, model):
    search = ms.GridSearchCV(model, {"fit_intercept": [False, True]}, cv=3)
    fast, own = both_engines(search, *noisy, "search+linear-cv", 4)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@slow
@pytest.mark.parametrize("model", [LassoCV(), RidgeCV(), ms.GridSearchCV(RidgeCV(), {})])
def test_a_refit_has_the_same_bits_in_any_block(noisy, model):
    results = []
    for length, scheduler in (1, "threads"), (7, "synchronous"):
        with per_task(length), dask.config.set(scheduler=scheduler):
            results.append(audit(model, *noisy, 7))
    assert all(result.attrs["engine"].endswith("linear-cv") for result in results)
    assert_array_equal(results[0]["bootstrap"], results[1]["bootstrap"])


@slow
def test_a_path_that_does_not_converge_keeps_its_warning(noisy):
    X, y = noisy
    X[60:, 1] = X[60:, 0] + X[60:, 1] / 100  # a resample of these rows alone is slow to fit
    rows = [resample(0, 80), 60 + resample(1, 20)]
    with pytest.warns(ConvergenceWarning):
        fast, own = both_engines(
            LassoCV(alphas=5, max_iter=60), X, y, "linear-cv", resamples=rows, most_left=1
        )
    assert fast.attrs["warnings"] == own.attrs["warnings"]
    assert_array_equal(fast["bootstrap"][-1], own["bootstrap"][-1])


@pytest.mark.parametrize("model", [LassoCV(alphas=[0.1], cv=2), RidgeCV([1.0])])
def test_wrong_folds_fail_the_check_though_the_choice_is_right(noisy, model, monkeypatch):
    rows = linear.split_rows
    monkeypatch.setattr(linear, "split_rows", lambda m, d, s: rows(m, d._replace(inner_cv=None), s))
    monkeypatch.setattr(linear, "keeps_copies_together", lambda *_: False)
    assert "scores its penalties otherwise" in audit(model, *noisy, 2).attrs["engine_reason"]


def test_products_of_a_few_rows_span_several_strips():
    random = np.random.default_rng(0)
    table, weights = random.normal(size=(5000, 7)), random.poisson([[0], [0.01], [1]], (3, 5000))
    expected = np.einsum("ir,rj,rk->ijk", weights, table, table)
    assert_allclose(cross_products_of_few(table, weights * 1.0), expected, atol=1e-9)
