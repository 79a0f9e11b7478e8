"""Measures of performance, as functions of outcomes and stored predictions."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names

from dask_stability.errors import InputError
from dask_stability.plan import Array
from dask_stability.reducers.curves import log_odds, logistic_fit

Measure = Callable[[Array, Array], Any]
#: What predictions are: "risk" of an event (with outcomes 0 or 1), "probabilities" of several
#: classes, class "labels", a classifier's "margin", or "numbers".
DEFAULTS = {
    "risk": ("auc", "brier", "calibration_intercept", "calibration_slope"),
    "probabilities": ("brier", "accuracy"),
    "labels": ("accuracy",),
    "margin": ("auc",),
    "numbers": ("mse", "r2", "calibration_slope"),
}


@dataclass(frozen=True)
class Score:
    """A measure, and its value when predictions carry no information about outcomes."""

    measure: Measure
    uninformed: Measure
    per_row: Measure | None = None  # where the measure is the mean of these over rows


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


def _labels(kind: str, classes: Array, predicted: Array) -> Array:
    if kind == "probabilities":
        return np.asarray(classes[predicted.argmax(axis=-1)])
    return (
        predicted
        if kind == "labels"
        else np.asarray(predicted > (0.5 if kind == "risk" else 0), float)
    )


def _built_in(kind: str, classes: Array) -> dict[str, Score]:
    squared = _mean_of(_squared_errors, _mixed_squared_error)
    if kind == "numbers":
        r2 = Score(partial(_as_r2, _squared_errors), partial(_as_r2, _mixed_squared_error))
        return {"mse": squared, "r2": r2, "calibration_slope": Score(_slope, lambda y, p: 0.0)}

    def by_chance(y: Array, predicted: Array) -> float:
        labels = _labels(kind, classes, predicted)
        return float(sum(np.mean(y == c) * np.mean(labels == c) for c in classes))

    scores = {"accuracy": _mean_of(lambda y, p: _labels(kind, classes, p) == y, by_chance)}
    if kind == "probabilities":
        scores["brier"] = _mean_of(
            lambda y, p: _squared_errors(y[:, None] == classes, p).sum(axis=-1),
            lambda y, p: _mixed_squared_error(y[:, None] == classes, p),
        )
    if kind in ("risk", "margin"):
        scores["auc"] = Score(_auc, lambda y, p: 0.5)
    if kind == "risk":
        scores["brier"] = squared
        scores["calibration_slope"] = Score(partial(_recalibration, 1), lambda y, p: 0.0)
        scores["calibration_intercept"] = Score(
            partial(_recalibration, 0), lambda y, p: log_odds(y.mean())
        )
    return scores


class _Numbers(RegressorMixin, BaseEstimator):
    """Stands in for a model before a scorer: its "features" are the stored predictions."""

    def predict(self, predicted: Array) -> Array:
        return predicted


class _Classes(ClassifierMixin, BaseEstimator):
    def __init__(self, kind: str, classes: Array) -> None:
        self.kind, self.classes, self.classes_ = kind, classes, classes

    def predict(self, predicted: Array) -> Array:
        return _labels(self.kind, self.classes, predicted)

    def predict_proba(self, predicted: Array) -> Array:
        if self.kind in ("labels", "margin"):
            raise InputError("This score needs an audit with prediction_method='predict_proba'.")
        return predicted if predicted.ndim == 2 else np.column_stack([1 - predicted, predicted])


def _wants_labels(metric: Measure, kind: str, classes: Array) -> bool:
    """Ask a metric, on two made-up rows per class, whether it accepts what the audit holds."""
    y, even = np.tile(classes, 2), np.full((2 * len(classes), len(classes)), 1 / len(classes))
    try:
        metric(y, even if kind == "probabilities" else even[:, 0])
    except ValueError:
        return True
    return False


def _from_scikit_learn(score: Any, kind: str, classes: Array) -> Score:
    model = _Numbers() if kind == "numbers" else _Classes(kind, classes)
    is_scorer = isinstance(score, str) or "estimator" in inspect.signature(score).parameters
    on_labels = (
        not is_scorer and kind not in ("numbers", "labels") and _wants_labels(score, kind, classes)
    )

    def measure(y: Array, predicted: Array) -> Any:
        if is_scorer:
            return get_scorer(score)(model, predicted, y)
        return score(y, model.predict(predicted) if on_labels else predicted)

    def shuffled(y: Array, predicted: Array) -> Any:
        random = np.random.default_rng(0)
        return np.mean([measure(random.permutation(y), predicted) for _ in range(50)])

    return Score(measure, shuffled)


def choose_scores(wanted: Any, kind: str, classes: Array) -> dict[str, Score]:
    """Resolve names, scorers and metrics, given singly, as a list or as a dict by name."""
    wanted = DEFAULTS[kind] if wanted is None else wanted
    wanted = [wanted] if isinstance(wanted, str) or callable(wanted) else wanted
    if not isinstance(wanted, Mapping):
        named = {getattr(score, "__name__", str(score)): score for score in wanted}
        if len(named) < len(wanted) or not named:
            raise InputError("scores must have distinct names. Pass a dict from name to score.")
        wanted = named
    built_in, chosen = _built_in(kind, classes), {}
    for name, score in wanted.items():
        if isinstance(score, str) and score in built_in:
            chosen[name] = built_in[score]
        elif callable(score) or score in get_scorer_names():
            chosen[name] = _from_scikit_learn(score, kind, classes)
        else:
            raise InputError(
                f"For this audit, scores may name {', '.join(built_in)} or a scikit-learn scorer, "
                f"or be a function of (y_true, y_pred); got {score!r}."
            )
    return chosen
