"""Measures of performance, as functions of outcomes and stored predictions."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.utils.metaestimators import available_if

from dask_stability.errors import InputError
from dask_stability.plan import Array
from dask_stability.reducers.curves import log_odds, logistic_fit

Measure = Callable[[Array, Array], Any]
#: By what the predictions are: the "risk" of an event, "probabilities" of several classes, class
#: "labels", a classifier's "margin", some other "ranking" of two classes, or "numbers".
_DEFAULTS = {
    "risk": ("auc", "brier", "calibration_intercept", "calibration_slope"),
    "probabilities": ("brier",),
    "labels": ("accuracy",),
    "margin": ("auc",),
    "ranking": ("auc",),
    "numbers": ("mse", "r2", "calibration_slope"),
}
_OF_AN_EVENT = "risk", "margin", "ranking"  # their outcomes are coded 0 and 1


class Predictions(BaseEstimator):
    """What stored predictions mean. To a scorer it is a model, whose features are those values."""

    def __init__(self, kind: str, classes: Array | None = None) -> None:
        self.kind, self.classes = kind, classes
        self.is_named = classes is not None
        self.classes_ = np.array([0, 1]) if classes is None else classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.kind == "numbers" else "classifier"
        return tags

    def outcomes(self, y: Array) -> Array:
        """Outcomes under the user's own labels, which a scorer's ``pos_label`` refers to."""
        return self.classes_[y.astype(int)] if self.kind in _OF_AN_EVENT else y

    def labels(self, values: Array) -> Array:
        if self.kind == "ranking":
            raise InputError("A callable's predictions have no threshold, so they give no labels.")
        if self.kind == "probabilities":
            return self.classes_[values.argmax(axis=-1)]
        cut = 0.5 if self.kind == "risk" else 0
        return self.outcomes(values > cut) if self.kind in _OF_AN_EVENT else values

    def predict(self, values: Array) -> Array:
        self.gave_labels = True
        return self.labels(values)

    @available_if(lambda self: self.kind in ("risk", "probabilities"))
    def predict_proba(self, values: Array) -> Array:
        return values if values.ndim == 2 else np.column_stack([1 - values, values])

    @available_if(lambda self: self.kind in ("margin", "ranking"))
    def decision_function(self, values: Array) -> Array:
        return values


@dataclass(frozen=True)
class Score:
    """A measure, and its value when predictions carry no information about outcomes."""

    measure: Measure
    uninformed: Measure
    per_row: Measure | None = None  # where the measure is the mean of these over rows
    needs_labels: bool = False


def _auc(y: Array, predicted: Array) -> float:
    cases, controls = np.sort(predicted[y == 1]), np.sort(predicted[y == 0])
    if not len(cases) or not len(controls):
        return np.nan
    below = np.searchsorted(controls, cases, "left") + np.searchsorted(controls, cases, "right")
    return float(below.sum() / (2 * len(cases) * len(controls)))


def _recalibration(position: int, y: Array, risk: Array) -> float:
    return float(logistic_fit(np.array([np.ones(len(y)), log_odds(risk)]), y)[position])


def _slope(y: Array, predicted: Array) -> float:
    centred = predicted - predicted.mean()
    return float(centred @ y / (centred @ centred)) if np.ptp(predicted) else np.nan


def _squared_errors(y: Array, predicted: Array) -> Array:
    return np.asarray((y - predicted) ** 2)


def _mixed_squared_error(y: Array, predicted: Array) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    gap = y.mean(axis=0) - predicted.mean(axis=0)
    return float(np.sum(y.var(axis=0) + predicted.var(axis=0) + gap**2))


def _as_r2(error: Measure, y: Array, predicted: Array) -> float:
    return float(1 - np.mean(error(y, predicted)) / y.var()) if np.ptp(y) else np.nan


def _mean_of(per_row: Measure, uninformed: Measure) -> Score:
    return Score(lambda y, p: per_row(y, p).mean(), uninformed, per_row)


def _built_in(held: Predictions) -> dict[str, Score]:
    kind, classes = held.kind, held.classes_
    squared = _mean_of(_squared_errors, _mixed_squared_error)
    if kind == "numbers":
        r2 = Score(partial(_as_r2, _squared_errors), partial(_as_r2, _mixed_squared_error))
        return {"mse": squared, "r2": r2, "calibration_slope": Score(_slope, lambda y, p: 0.0)}

    def by_chance(y: Array, predicted: Array) -> float:
        seen, said = held.outcomes(y), held.labels(predicted)
        return float(sum(np.mean(seen == c) * np.mean(said == c) for c in classes))

    accuracy = _mean_of(lambda y, p: held.labels(p) == held.outcomes(y), by_chance)
    scores = {"accuracy": replace(accuracy, needs_labels=True)}
    if kind == "probabilities":
        scores["brier"] = _mean_of(
            lambda y, p: _squared_errors(y[:, None] == classes, p).sum(axis=-1),
            lambda y, p: _mixed_squared_error(y[:, None] == classes, p),
        )
    if kind in _OF_AN_EVENT:
        scores["auc"] = Score(_auc, lambda y, p: 0.5)
    if kind == "risk":
        scores["brier"] = squared
        scores["calibration_slope"] = Score(partial(_recalibration, 1), lambda y, p: 0.0)
        scores["calibration_intercept"] = Score(
            partial(_recalibration, 0), lambda y, p: log_odds(y.mean())
        )
    return scores


def _wants_labels(score: Any, is_scorer: bool, held: Predictions) -> bool:
    """Try a score on two made-up rows per class, to see what it takes."""
    if held.kind in ("numbers", "labels"):
        return False
    model, n_classes = Predictions(held.kind, held.classes), len(held.classes_)
    y, even = np.tile(held.classes_, 2), np.full((2 * n_classes, n_classes), 1 / n_classes)
    values = even if held.kind == "probabilities" else even[:, 0]
    with warnings.catch_warnings(action="ignore"):
        try:
            get_scorer(score)(model, values, y) if is_scorer else score(y, values)
        except ValueError:
            if is_scorer:
                raise
            return True
    return hasattr(model, "gave_labels")


def _from_scikit_learn(score: Any, held: Predictions) -> Score:
    is_scorer = isinstance(score, str) or "estimator" in inspect.signature(score).parameters
    on_labels = _wants_labels(score, is_scorer, held)

    def measure(y: Array, predicted: Array) -> Any:
        if is_scorer:
            return get_scorer(score)(held, predicted, held.outcomes(y))
        return score(held.outcomes(y), held.labels(predicted) if on_labels else predicted)

    def shuffled(y: Array, predicted: Array) -> Any:
        random = np.random.default_rng(0)
        return np.mean([measure(random.permutation(y), predicted) for _ in range(50)])

    return Score(measure, shuffled, needs_labels=on_labels)


def choose_scores(wanted: Any, held: Predictions) -> dict[str, Score]:
    """Resolve names, scorers and metrics, given singly, as a list or as a dict by name."""
    wanted = _DEFAULTS[held.kind] if wanted is None else wanted
    wanted = [wanted] if isinstance(wanted, str) or callable(wanted) else wanted
    if not isinstance(wanted, Mapping):
        named = {getattr(score, "__name__", str(score)): score for score in wanted}
        if len(named) < len(wanted) or not named:
            raise InputError("scores must have distinct names. Pass a dict from name to score.")
        wanted = named
    built_in, chosen = _built_in(held), {}
    for name, score in wanted.items():
        if isinstance(score, str) and score in built_in:
            chosen[name] = built_in[score]
        elif callable(score) or score in get_scorer_names():
            chosen[name] = _from_scikit_learn(score, held)
        else:
            raise InputError(
                f"For this audit, scores may name {', '.join(built_in)} or a scikit-learn scorer, "
                f"or be a function of (y_true, y_pred); got {score!r}."
            )
    return chosen
