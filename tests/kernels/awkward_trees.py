"""Random tree models on awkward tables, and a kernel's fit beside the estimator's."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_stability import kernels
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample


class Case(NamedTuple):
    model: Any
    X: np.ndarray  # the training rows, then other points
    y: np.ndarray
    weights: np.ndarray | None
    rows: np.ndarray

    def parts(self):
        """The kernel, its table and its draw."""
        n_rows, classes, target = len(self.y), None, self.y
        if is_classifier(self.model):
            classes, target = np.unique(self.y, return_inverse=True)
        sample = Sample(self.X[:n_rows], self.y, (self.X,), target, classes, self.weights)
        counts = np.bincount(self.rows, minlength=n_rows)
        draw = Draw(0, self.rows, counts, None, self.model.random_state)
        return kernels.find(self.model, sample)[0], kernels.UsersFeatures(sample), draw

    def fitted(self, form=np.asarray):
        """None if the estimator warns or fails."""
        weights = None if self.weights is None else self.weights[self.rows]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                return clone(self.model).fit(form(self.X[self.rows]), self.y[self.rows], weights)
            except (ValueError, Warning, ZeroDivisionError):
                return None

    def expected(self, fitted):
        if not is_classifier(fitted):
            return fitted.predict(self.X)
        classes = np.unique(self.y)
        out = np.zeros((len(self.X), len(classes)))
        out[:, classes.searchsorted(fitted.classes_)] = fitted.predict_proba(self.X)
        return out


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def table(random, n_rows, *, gaps):
    normal = random.normal(size=(n_rows, 8))
    X = np.column_stack(
        [
            normal[:, 0],
            normal[:, 1].round(1),
            normal[:, 2].round(),
            normal[:, 3] > 1,
            normal[:, 3] <= 1,
            np.ones(n_rows),
            normal[:, 4] * 1e-6,  # many neighbours are too close to cut between
            np.maximum(normal[:, 5], 0) * 1e6,
        ]
    )
    if gaps:
        X[random.random(X.shape) < random.choice([0, 0.02, 0.3, 1], 8, p=[0.3, 0.3, 0.3, 0.1])] = (
            np.nan
        )
        X[-10:][random.random((10, 8)) < 0.4] = np.nan  # also where training has none
    return X, normal[:, :6].sum(axis=1) + normal[:, 6]


def _size(random):
    return {
        "max_depth": pick(random, None, None, 2, 5),
        "max_features": pick(random, None, "sqrt", "log2", 0.5, 1),
        "min_samples_leaf": pick(random, 1, 1, 4, 0.03),
        "min_samples_split": pick(random, 2, 2, 9, 0.1),
        "random_state": int(random.integers(1000)),
    }


def _model(random, family, n_classes, is_whole):
    params = _size(random)
    if family == "boosting":
        kind = (
            ensemble.GradientBoostingClassifier if n_classes else ensemble.GradientBoostingRegressor
        )
        rates = {"learning_rate": pick(random, 0.1, 0.5), "subsample": pick(random, 1.0, 0.6)}
        return kind(n_estimators=4, **rates, **params)
    if n_classes:
        params["criterion"] = pick(random, "gini", "entropy")
        class_weights = [None, None]
        if family != "bagging":
            class_weights.append({0: 3, 1: 2} if is_whole else {0: 0.3, 1: 1.7})
        if not is_whole:
            class_weights += ["balanced"] + ["balanced_subsample"] * (family == "forest")
        params["class_weight"] = pick(random, *class_weights)
    tree = DecisionTreeClassifier if n_classes else DecisionTreeRegressor
    if family == "tree":
        return tree(**params)
    bootstrap = pick(random, True, True, False)
    shares = [None, 0.7, 25] if bootstrap or family == "bagging" else [None]
    bags = {"n_estimators": 3, "bootstrap": bootstrap, "max_samples": pick(random, *shares)}
    if family == "forest":
        kind = ensemble.RandomForestClassifier if n_classes else ensemble.RandomForestRegressor
        return kind(**bags, **params)
    kind = ensemble.BaggingClassifier if n_classes else ensemble.BaggingRegressor
    columns = {"max_features": pick(random, 1.0, 0.6), "bootstrap_features": random.random() < 0.3}
    return kind(tree(**params), random_state=params["random_state"], **bags, **columns)


def random_case(seed, family, *, is_whole=False, gaps=None):
    """If it ``is_whole``, so are all weights and outcomes, and rounding decides nothing."""
    random = np.random.default_rng(seed)
    n_rows, n_classes = pick(random, 30, 120, 500), pick(random, 0, 0, 2, 2, 5)
    if gaps is None:
        gaps = family != "boosting" and random.random() < 0.6
    X, score = table(random, n_rows + 40, gaps=gaps)
    score = score[:n_rows]
    if n_classes:
        y = np.digitize(score, [0.5] if n_classes == 2 else [-2, 0.5, 2, 5.5])
    else:
        y = (score * 100).round() if is_whole else pick(random, score, score.round(1) + 100)
    some = (
        random.integers(4, size=n_rows) * 1.0 if is_whole else random.gamma(1, size=n_rows).round(1)
    )
    model = _model(random, family, n_classes, is_whole)
    can_weigh = family != "bagging" or model.bootstrap
    weights = pick(random, None, some) if can_weigh else None
    return Case(model, X, y, weights, random.integers(n_rows, size=n_rows))
