"""Random pipelines on awkward tables: ``engine="auto"`` audits what ``"sklearn"`` does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import ensemble, linear_model, model_selection, neighbors, tree
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline

from tests.helpers import audit
from tests.kernels import awkward_pipelines as awkward
from tests.kernels.awkward_pipelines import pick
from tests.kernels.helpers import left_to_fit, logistic

pytestmark = pytest.mark.filterwarnings("ignore")


def tree_settings(random):
    return {
        "max_depth": pick(random, None, 2, 4),
        "min_samples_leaf": pick(random, 1, 5),
        "max_features": pick(random, None, "sqrt", 0.7),
        "random_state": pick(random, None, 3),
    }


def neighbour_settings(random):
    return {"n_neighbors": pick(random, 1, 4), "weights": pick(random, "uniform", "distance")}


def histogram_settings(random):
    return {
        "max_iter": 6,
        "min_samples_leaf": pick(random, 3, 20),
        "max_bins": pick(random, 8, 255),
        "l2_regularization": pick(random, 0, 1),
    }


def regressor(random):
    return pick(
        random,
        linear_model.Ridge(pick(random, 0.1, 30)),
        linear_model.Lasso(pick(random, 0.05, 1), fit_intercept=pick(random, True, False)),
        linear_model.ElasticNetCV(alphas=5, eps=0.05, cv=3),
        linear_model.RidgeCV(),
        tree.DecisionTreeRegressor(**tree_settings(random)),
        ensemble.RandomForestRegressor(4, **tree_settings(random)),
        ensemble.GradientBoostingRegressor(n_estimators=5, subsample=pick(random, 1.0, 0.7)),
        ensemble.HistGradientBoostingRegressor(**histogram_settings(random)),
        neighbors.KNeighborsRegressor(**neighbour_settings(random)),
        model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [0.1, 10, 1000]}, cv=3),
    )


def classifier(random):
    weights = {"class_weight": pick(random, None, None, "balanced")}
    grid = {"max_depth": [1, 2, 4], "min_samples_leaf": [1, 8]}
    return pick(
        random,
        logistic(pick(random, 1.0, 10.0), max_iter=2000, **weights),
        logistic(1.0, solver="newton-cholesky", **weights),
        logistic(2.0, l1_ratio=0.5, solver="saga", tol=0.01, max_iter=2000),
        tree.DecisionTreeClassifier(**tree_settings(random), **weights),
        ensemble.RandomForestClassifier(4, **tree_settings(random), **weights),
        ensemble.GradientBoostingClassifier(n_estimators=4, min_samples_leaf=4),
        ensemble.HistGradientBoostingClassifier(**histogram_settings(random), **weights),
        neighbors.KNeighborsClassifier(**neighbour_settings(random)),
        model_selection.RandomizedSearchCV(tree.DecisionTreeClassifier(), grid, n_iter=3, cv=3),
    )


def case(seed):
    """A pipeline, its data, and options for the audit."""
    random = np.random.default_rng(seed)
    X, last = awkward.table(random, 150), pick(random, regressor, classifier)(random)
    y = (X["smooth"] / 5 + 3 * (X["colour"] == "red") + random.normal(0, 2, 150)).round()
    options = {"on_error": "skip", "X_eval": pick(random, None, X[100:])}
    if is_classifier(last):
        y = np.where(y > 11, "high", "low").astype(object)
        y[: pick(random, 0, 0, 3, 30)] = "other"  # a third class, perhaps a tiny one
        options["prediction_method"] = pick(random, "predict_proba", "predict_proba", "predict")
    if random.random() < 0.2 and "Neighbors" not in type(last).__name__:
        options["sample_weight"] = random.integers(1, 4, 120)
    if random.random() < 0.2:
        options["groups"] = random.integers(50, size=120)
    return make_pipeline(*awkward.preparation(random), last), X[:120], y[:120], options


def rounding_may_decide(pipeline):
    """Between cuts of equal merit, or between rows that scaling leaves exactly as far away."""
    last, name = pipeline[-1], type(pipeline[-1]).__name__
    is_rescaled = any(
        word in repr(pipeline.get_params()) for word in ("StandardScaler", "'mean'", "Spline")
    )
    if name.startswith(("Hist", "KNeighbors")):
        return is_rescaled or name.startswith("Hist")
    has_fractions = getattr(last, "class_weight", None) and name.startswith("DecisionTree")
    return name.startswith("Gradient") or has_fractions


def compare(seed):
    """Return the engine, or None for a pipeline that scikit-learn itself cannot fit."""
    model, X, y, options = case(seed)
    try:
        own = audit(model, X, y, 8, engine="sklearn", **options)
    except (RuntimeError, ValueError):
        return None
    fast = audit(model, X, y, 8, **options)
    assert fast.attrs["failures"] == own.attrs["failures"]
    assert fast.attrs["warnings"] == own.attrs["warnings"]
    ours, theirs = fast["bootstrap"].values, own["bootstrap"].values
    if theirs.dtype.kind != "f":
        ours, theirs = (labels[..., None] == np.unique(y) for labels in (ours, theirs))
    errors = np.abs(1.0 * ours - theirs).mean(axis=0)
    spreads = np.abs(theirs - theirs.mean(axis=0)).mean(axis=0)
    if rounding_may_decide(model):
        assert errors.mean() <= 0.2 * spreads.mean() + 1e-9
    else:
        assert_array_equal(np.flatnonzero(errors > 0.15 * spreads + 1e-9), [])
    return fast.attrs["engine"], left_to_fit(fast) / fast.sizes["refit"]


@pytest.mark.slow
def test_kernels_give_the_estimators_own_audit():
    engines = []
    for seed in range(100):
        try:
            engines.append(compare(seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    fitted = [each for each in engines if each]
    shares_left = [share for engine, share in fitted if "sklearn" not in engine]
    assert len(shares_left) > 0.75 * len(fitted) and np.mean(shares_left) < 0.1
    assert len({engine for engine, _ in fitted}) >= 10
