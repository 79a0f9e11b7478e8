"""Refits that are fitted again."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Lasso, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from tests.attributes.helpers import clinic, plain_loop, preparation
from tests.helpers import audit, resample, risk_audit

pytestmark = pytest.mark.usefixtures("serial")


def test_any_refit_is_rebuilt_from_a_store(tmp_path):
    X, y = clinic()
    model = make_pipeline(preparation(), Lasso(0.1))
    audit(model, X, y, store=tmp_path)
    found = dst.rebuild_refit(model, X, y, dst.open_predictions(tmp_path), 7)
    np.testing.assert_allclose(found[-1].coef_, plain_loop(model, X, y)[7][-1].coef_, atol=1e-13)
    assert not hasattr(model[-1], "coef_")


def test_the_representative_refit_is_nearest_to_the_mean_or_the_vote(regression, binary):
    X, y = regression
    loop = plain_loop(Ridge(), X, y)
    predictions = np.array([each.predict(X) for each in loop])
    nearest = np.square(predictions - predictions.mean(axis=0)).sum(axis=1).argmin()
    found = dst.rebuild_refit(Ridge(), X, y, audit(Ridge(), X, y))
    np.testing.assert_array_equal(found.coef_, loop[nearest].coef_)

    tree = DecisionTreeClassifier(max_depth=2, random_state=0)
    said = np.array([each.predict(X) == "yes" for each in plain_loop(tree, *binary, 11)])
    nearest = (said != (said.mean(axis=0) > 0.5)).sum(axis=1).argmin()
    found = dst.rebuild_refit(tree, *binary, audit(tree, *binary, 11))
    np.testing.assert_array_equal(found.predict(X) == "yes", said[nearest])


def test_open_seeds_clusters_weights_and_other_points(binary):
    X, y = binary
    design = {
        "groups": np.arange(80) // 4,
        "sample_weight": 1 + np.arange(80) % 3,
        "X_eval": X[:9] + 1,
    }
    forest, grid = RandomForestClassifier(3), {"max_depth": [1, 3]}
    result = risk_audit(forest, X, y, 5, param_grid=grid, **design).isel(candidate=1)
    found = dst.rebuild_refit(forest, X, y, result, 4, param_grid=grid, **design)
    np.testing.assert_allclose(found.predict_proba(X[:9] + 1), result["bootstrap"][4])
    for name, cause in {
        "groups": "resampled",
        "sample_weight": "does not give",
        "X_eval": "points",
    }.items():
        with pytest.raises(dst.InputError, match=cause):
            dst.rebuild_refit(forest, X, y, result, 4, param_grid=grid, **design | {name: None})


@pytest.mark.parametrize(
    "model", [RidgeCV(), GridSearchCV(RidgeCV(), {"fit_intercept": [True]}, cv=3)]
)
def test_a_tuned_refit_is_an_ordinary_estimator(regression, model):
    X, y = regression
    result = audit({"tuned": model, "plain": Ridge()}, X, y, 3).sel(candidate="tuned")
    found = dst.rebuild_refit({"plain": Ridge(), "tuned": model}, X, y, result, 2)
    found = pickle.loads(pickle.dumps(found))
    np.testing.assert_allclose(found.predict(X), result["bootstrap"][2])
    on_new_rows = clone(found).fit(X[:50], y[:50]).predict(X)
    np.testing.assert_array_equal(on_new_rows, clone(model).fit(X[:50], y[:50]).predict(X))


def test_a_kernels_other_ties_are_told(regression):
    X, y = regression
    tree = DecisionTreeRegressor(random_state=0)
    with pytest.warns(dst.StabilityWarning, match="differs at"):
        found = [dst.rebuild_refit(tree, X, y, audit(tree, X, y), i) for i in range(3)]
    rows = resample(2, len(y))
    np.testing.assert_array_equal(found[2].predict(X), clone(tree).fit(X[rows], y[rows]).predict(X))


def test_what_is_not_the_audits_is_refused(regression):
    X, y = regression
    result = audit(Ridge(), X, y)
    for arguments, cause in [
        ((Ridge(1.1), X, y, result), "does not give"),
        ((Ridge(), X[::-1], y[::-1], result), "does not give"),
        ((Ridge(), X[1:], y[1:], result), "79 rows"),
        ((Ridge(), X, y, result, 12), "from 0 to 11"),
        ((Ridge(), X, y, result, "median"), "from 0 to 11"),
        ((Ridge(), X, y, audit(Ridge(), X, y, param_grid={"alpha": [1, 2]})), "Choose one"),
    ]:
        with pytest.raises(dst.InputError, match=cause):
            dst.rebuild_refit(*arguments)
