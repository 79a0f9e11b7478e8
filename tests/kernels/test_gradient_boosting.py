"""Gradient boosting is scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_classification, make_regression
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

import dask_stability as dst
from dask_stability.errors import Unsupported
from tests.helpers import audit
from tests.kernels.awkward_trees import Case, random_case
from tests.kernels.helpers import both_engines

KERNEL = "gradient-boosting"


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.slow)])
def test_a_retraced_fit_is_the_estimators_at_every_point(seeds):
    n_declined = 0
    for seed in seeds:
        case = random_case(seed, "boosting")
        (kernel, features, draw), fitted = case.parts(), case.fitted()
        if kernel.attempt(features, [draw]) == [None]:
            n_declined += 1
            continue
        found = kernel.retrace(features, draw, fitted)
        assert_allclose(found.predictions, case.expected(fitted), atol=1e-9, err_msg=seed)
    assert n_declined <= len(seeds) / 10


@pytest.mark.parametrize("subsample", [1.0, 0.7])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_refits_are_the_estimators_where_large_leaves_make_ties_rare(n_classes, subsample):
    params = {"n_estimators": 8, "min_samples_leaf": 30, "subsample": subsample, "max_features": 3}
    if n_classes:
        model = GradientBoostingClassifier(**params)
        X, y = make_classification(300, 6, n_informative=4, n_classes=n_classes, random_state=0)
    else:
        model, (X, y) = GradientBoostingRegressor(**params), make_regression(300, 6, random_state=0)
    fast, own = both_engines(model, X, y, KERNEL, 3, sample_weight=1 + np.cos(np.arange(300)))
    assert np.isclose(fast["bootstrap"], own["bootstrap"], rtol=1e-9, atol=1e-9).mean() > 0.99


@pytest.mark.slow
def test_instability_agrees_where_splits_tie_heavily():
    X, y = make_regression(140, 30, n_informative=3, noise=30, random_state=0)
    model = GradientBoostingRegressor(n_estimators=15, learning_rate=0.4, random_state=0)
    results = both_engines(model, X[:40], y[:40], KERNEL, 300, X_eval=X[40:])
    fast, own = (dst.summarize(result).compute() for result in results)
    assert abs(fast["pairwise_mean"] - own["pairwise_mean"]) < 3 * own["pairwise_standard_error"]


@pytest.mark.parametrize(
    "change", [{"learning_rate": 0.11}, {"subsample": 0.9}, {"loss": "huber"}, {"init": "zero"}]
)
def test_another_model_is_not_retraced(regression, change):
    model = GradientBoostingRegressor(n_estimators=10, random_state=0)
    case = Case(model, *regression, None, np.arange(80))
    kernel, features, draw = case.parts()
    other = case._replace(model=clone(model).set_params(**change)).fitted()
    try:
        found = kernel.retrace(features, draw, other)
    except Unsupported:
        return
    assert not np.allclose(found.predictions, case.expected(other), atol=1e-3)


def test_a_draw_that_lacks_classes_is_a_smaller_problem():
    X, y = make_classification(120, 5, n_informative=3, n_classes=4, random_state=0)
    model = GradientBoostingClassifier(n_estimators=3, random_state=0)
    for kept in [0, 1, 3], [1, 3]:
        case = Case(model, X, y, None, np.flatnonzero(np.isin(y, kept)))
        (kernel, features, draw), fitted = case.parts(), case.fitted()
        assert_allclose(kernel.retrace(features, draw, fitted).predictions, case.expected(fitted))
    kernel, features, draw = Case(model, X, y, None, np.flatnonzero(y == 1)).parts()
    assert kernel.attempt(features, [draw]) == [None]


def test_stages_are_shorter_fits_to_the_bit():
    for seed in range(10):
        case = random_case(seed, "boosting")
        kernel, features, draw = case.parts()
        for size, stage in zip([1, 2, 7], kernel.stages(features, draw, [1, 2, 7]), strict=True):
            shorter = case._replace(model=clone(case.model).set_params(n_estimators=size))
            [expected] = shorter.parts()[0].fit(features, [draw])
            assert_array_equal(stage.predictions, expected.predictions)


@pytest.mark.parametrize(
    "params", [{"init": "zero"}, {"loss": "absolute_error"}, {"max_leaf_nodes": 3}]
)
def test_other_settings_are_left_to_the_estimator(regression, params):
    result = audit(GradientBoostingRegressor(n_estimators=2, **params), *regression, 2)
    assert result.attrs["engine"] == "sklearn"
    assert next(iter(params)) in result.attrs["engine_reason"]
