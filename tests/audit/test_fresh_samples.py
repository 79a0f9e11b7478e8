"""Default figures against the truth from fresh samples. ``-s`` prints the manual's table."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import ensemble, linear_model, metrics, tree
from sklearn.base import clone

import dask_stability as dst

pytestmark = pytest.mark.slow
N_ROWS, N_FRESH, N_AUDITS, N_REFITS = 400, 24, 12, 40
BOOSTING = {"max_iter": 30, "early_stopping": False}
MODELS = {
    "linear": (linear_model.LinearRegression(), linear_model.LogisticRegression()),
    "tree": (tree.DecisionTreeRegressor(), tree.DecisionTreeClassifier()),
    "forest": (ensemble.RandomForestRegressor(40), ensemble.RandomForestClassifier(50)),
    "boosting": (
        ensemble.HistGradientBoostingRegressor(**BOOSTING),
        ensemble.HistGradientBoostingClassifier(**BOOSTING),
    ),
}


def draw(kind, seed, n=N_ROWS):
    """Predictors, outcomes, and the groups or weights that go with them."""
    random, extra = np.random.default_rng(seed), {}
    X = random.normal(size=(n * (20 if kind == "case-control" else 1), 8))
    shared = 0
    if kind == "clusters":
        extra["groups"] = groups = np.arange(n) // 5
        X[:, :4], shared = random.normal(size=(n, 4))[groups], random.normal(size=n)[groups]
    signal = 1.2 * X[:, 0] + 0.8 * X[:, 1] * (X[:, 5] > 0) + 0.5 * X[:, 6] + shared
    if kind == "numbers":
        return X, signal + random.normal(size=n), extra
    if kind == "three classes":
        limits = softmax(np.c_[signal, -signal, X[:, 2]], axis=1).cumsum(axis=1)
        return X, (limits < random.random((n, 1))).sum(axis=1), extra
    y = random.random(len(X)) < expit(signal - (2.5 if kind == "case-control" else 0.7))
    if kind == "case-control":  # every case, and one control in five
        kept = np.flatnonzero(y | (random.random(len(y)) < 0.2))[:n]
        X, y, extra["sample_weight"] = X[kept], y[kept], np.where(y[kept], 1.0, 5.0)
    return X, y, extra


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["binary", "numbers", "three classes", "clusters", "case-control"])
def test_default_figures_are_those_of_fresh_samples(kind, name):
    model, method = MODELS[name][kind != "numbers"], "predict" + "_proba" * (kind != "numbers")
    score = {"numbers": "r2", "three classes": "brier"}.get(kind, "auc")
    metric = {
        "r2": metrics.r2_score,
        "brier": metrics.brier_score_loss,
        "auc": lambda y, p, **weights: metrics.roc_auc_score(y, p[:, 1], **weights),
    }[score]
    points, outcomes, at_points = draw(kind, 999, 10_000)
    fresh, mapes, errors = [], [], []
    for seed in range(N_FRESH):
        X, y, extra = draw(kind, seed)
        seeded = {"random_state": seed} if name != "linear" else {}
        fitted = clone(model).set_params(**seeded)
        fitted.fit(X, y, sample_weight=extra.get("sample_weight"))
        fresh.append(getattr(fitted, method)(points))
        if seed < N_AUDITS:
            audit = dst.bootstrap_predictions(
                model, X, y, None, None, N_REFITS, seed, method, **extra
            )
            mapes.append(float(dst.summarize(audit)["mape"]))
            truth = metric(outcomes, fresh[-1], sample_weight=at_points.get("sample_weight"))
            corrected = dst.corrected_performance(audit)["corrected"].sel(score=score)
            errors.append(float(corrected) - truth)
    true_mape = np.abs(fresh - np.mean(fresh, axis=0)).mean() * np.sqrt(N_FRESH / (N_FRESH - 1))
    print(f"\n{kind}, {name}: {np.mean(mapes) / true_mape:.2f}, {score} {np.mean(errors):+.3f}")
    assert np.mean(mapes) == pytest.approx(true_mape, rel=0.3)
    # R² and a summed Brier score move about twice as far as an AUC for the same loss of skill.
    assert abs(np.mean(errors)) < (0.05 if score == "auc" else 0.1)
