"""The score of a frontier's candidates, on its validation rows."""

import inspect
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score, get_scorer, get_scorer_names, r2_score

from dask_stability.api.data import AuditData
from dask_stability.errors import InputError
from dask_stability.study.disclosure import public
from dask_stability.study.outcomes import Outcome
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table, copy_of

BRIER = "neg_brier_score"


@dataclass(frozen=True)
class Scoring:
    """A scorer, or the name of one, and the rows on which it judges a fitted model."""

    scorer: Any
    X: Table
    y: Table
    weights: Array | None
    classes: Array | None
    censored: Outcome | None = None  # which turns a survival model into a classifier

    @classmethod
    def of(cls, scorer: Any, data: AuditData, outcome: Outcome) -> Self:
        X = data.for_model.X_eval
        if outcome.horizon is None:
            y, weights = data.for_model.y_eval, data.eval_weights
            return cls(scorer, X=X, y=y, weights=weights, classes=outcome.classes)
        known = outcome.at_points(data.y_eval, data.eval_weights)
        y, weights = known["outcome"].values, known["sample_weight"].values
        return cls(scorer, X=X, y=y, weights=weights, classes=outcome.classes, censored=outcome)

    def __post_init__(self) -> None:
        is_named = isinstance(self.scorer, str) and self.scorer in get_scorer_names()
        if not (is_named or callable(self.scorer)):
            raise InputError(
                f"scoring must be a scikit-learn scorer or the name of one; got {self.scorer!r}."
            )
        try:
            inspect.signature(get_scorer(self.scorer)).bind("model", "X", "y", **self._weighting)
        except TypeError as error:
            arguments = ", ".join(["estimator, X, y", *self._weighting])
            raise InputError(
                f"scoring must be a scorer, which takes ({arguments}): {error}."
            ) from None

    @property
    def _weighting(self) -> dict[str, Array]:
        return {} if self.weights is None else {"sample_weight": self.weights}

    def describe(self, user_modules: set[str]) -> dict[str, str]:
        described = public(get_scorer(self.scorer), user_modules)
        return described | dict.fromkeys(self._weighting, "used")

    def __call__(self, model: Any) -> float:
        """The default scores ask the model for nothing but predictions, so any object will do."""
        X = copy_of(self.X)
        if self.censored:
            model = _AtHorizon(model, self.censored)
        if self.scorer == BRIER:
            classes = getattr(model, "classes_", self.classes)
            return -_brier(np.ravel(self.y), model.predict_proba(X), classes, self.weights)
        if self.scorer in ("accuracy", "r2"):
            metric = accuracy_score if self.scorer == "accuracy" else r2_score
            return float(metric(self.y, model.predict(X), **self._weighting))
        return float(get_scorer(self.scorer)(model, X, self.y, **self._weighting))


class _AtHorizon(ClassifierMixin, BaseEstimator):
    """A fitted survival model, as a scorer takes a classifier."""

    def __init__(self, model: Any, outcome: Outcome) -> None:
        self.model, self.outcome, self.classes_ = model, outcome, outcome.classes

    def predict_proba(self, X: Table) -> Array:
        return self.outcome.predict(self.model, X)

    def predict(self, X: Table) -> Array:
        return np.asarray(self.predict_proba(X).argmax(axis=1))


def _brier(y: Array, probabilities: Any, classes: Any, weights: Array | None) -> float:
    """As scikit-learn defines it; its scorer refuses text labels, and rows that lack a class."""
    errors = ((y[:, None] == np.asarray(classes)) - np.asarray(probabilities)) ** 2
    return float(np.average(errors.sum(axis=1), weights=weights)) / (2 if len(classes) == 2 else 1)
