"""How well curves, and the sizes read from them, match the truth from fresh samples.

``python -m tests.size_coverage`` prints the table in docs/sample-size.md, in about ten minutes.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst

EFFECTS = np.array([1.0, -0.7, 0.5, 0.3, 0, 0, 0, 0, 0, 0])


def binary(random, n, intercept=-0.5):
    X = random.normal(size=(n, len(EFFECTS)))
    return X, (random.random(n) < expit(X @ EFFECTS + intercept)).astype(int), None


def rare(random, n):
    return binary(random, n, intercept=-3.0)


def numbers(random, n):
    X = random.normal(size=(n, len(EFFECTS)))
    return X, X @ EFFECTS + random.normal(size=n), None


def heavy_tailed(random, n):
    X = random.lognormal(sigma=0.7, size=(n, len(EFFECTS)))
    return X, X @ EFFECTS + random.standard_t(4, size=n), None


def clustered(random, n):
    groups = np.arange(n) // 10
    X, y, _ = numbers(random, n)
    shifts = random.normal(size=(groups[-1] + 1, len(EFFECTS) + 1))[groups]
    return X + shifts[:, 1:], y + shifts[:, 1:] @ EFFECTS + shifts[:, 0], groups


class Case(NamedTuple):
    model: Any
    sample: Callable
    n_rows: int = 1000
    method: str = "predict_proba"
    n_fresh: int = 200  # fits behind each true value


CASES = {
    "linear": Case(LinearRegression(), numbers, method="predict"),
    "linear, heavy tails": Case(LinearRegression(), heavy_tailed, method="predict"),
    "linear, 100 clusters": Case(LinearRegression(), clustered, method="predict"),
    "lasso": Case(Lasso(0.05), numbers, method="predict"),
    "logistic": Case(LogisticRegression(), binary),
    "logistic, 300 rows": Case(LogisticRegression(), binary, n_rows=300),
    "logistic, 9% events": Case(LogisticRegression(), rare),
    "logistic, labels": Case(LogisticRegression(), binary, method="predict"),
    "logistic, C=0.05": Case(LogisticRegression(C=0.05), binary),
    "tree, depth 3": Case(DecisionTreeClassifier(max_depth=3), binary, n_fresh=60),
    "25 neighbours": Case(KNeighborsClassifier(25), binary, n_fresh=30),
    "forest": Case(RandomForestClassifier(30, min_samples_leaf=5), binary, n_fresh=12),
    "boosting": Case(HistGradientBoostingClassifier(max_iter=30, max_depth=3), binary, n_fresh=20),
}


def true_mape(case, size, seed=0):
    """The mean absolute gap between fits to fresh samples, over the square root of 2."""
    random, found = np.random.default_rng([seed, size]), []
    points = case.sample(random, 2000)[0]
    for _ in range(case.n_fresh):
        model = clone(case.model)
        if "random_state" in model.get_params():
            model.set_params(random_state=int(random.integers(2**31)))
        found.append(getattr(model.fit(*case.sample(random, size)[:2]), case.method)(points))
    found = np.array(found, float)
    gaps = [np.abs(found - np.roll(found, shift, axis=0)).mean() for shift in (1, 2, 3)]
    return np.mean(gaps) / np.sqrt(2)


def curve_of(case, seed, **options):
    X, y, groups = case.sample(np.random.default_rng(seed), case.n_rows)
    return dst.stability_curve(
        case.model, X, y, groups=groups, prediction_method=case.method, random_state=seed, **options
    )
