"""scikit-learn's scorers, on a kernel's predictions and without the costly checks.

Each does its arithmetic in scikit-learn's order, as the last bit decides between candidates that
all but tie. Each raises `Unsupported` where scikit-learn's would warn or fail.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.tuning.folds import Fold
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample

_EPSILON = np.finfo(np.float64).eps
#: Nearer than this to 0 or 1, probabilities may tie where the margins behind them do not.
_SATURATED = 1e-12
_SAME_SCORE = 1e-5  # of the spread between folds: far less than one changed label or solver step
_ROUNDING = 1e-10  # relative, for where there is one fold, or all score alike


class _Truth(NamedTuple):
    y: Array  # numbers, or class codes
    weights: Array | None
    event: int  # the code of the positive class

    def mean(self, values: Array) -> Array:
        """Over the last axis."""
        if self.weights is None:
            return values.sum(axis=-1) / len(self.y)
        return (values * self.weights).sum(axis=-1) / self.weights.sum()


def _undefined() -> Unsupported:
    return Unsupported("the score is not defined on one of the inner folds")


def _negative_mse(found: Array, truth: _Truth) -> Array:
    return -truth.mean((truth.y - found) ** 2)


def _negative_rmse(found: Array, truth: _Truth) -> Array:
    return -np.sqrt(-_negative_mse(found, truth))


def _negative_mae(found: Array, truth: _Truth) -> Array:
    return -truth.mean(np.abs(found - truth.y))


def _r2(found: Array, truth: _Truth) -> Array:
    weights = 1.0 if truth.weights is None else truth.weights
    total = (weights * (truth.y - truth.mean(truth.y)) ** 2).sum()
    if total == 0 or truth.y.min() == truth.y.max():  # rounding would decide the score
        raise _undefined()
    return 1 - (weights * (truth.y - found) ** 2).sum(axis=-1) / total


def _accuracy(found: Array, truth: _Truth) -> Array:
    return truth.mean(found.argmax(axis=-1) == truth.y)


def _balanced_accuracy(found: Array, truth: _Truth) -> Array:
    n_classes, scores = found.shape[-1], []
    for labels in found.argmax(axis=-1):
        present = np.flatnonzero(np.bincount(np.concatenate([truth.y, labels])))
        table = np.bincount(truth.y * n_classes + labels, truth.weights, n_classes**2)
        table = table.reshape(n_classes, n_classes)[np.ix_(present, present)]
        if len(present) < 2 or not (sizes := table.sum(axis=1)).all():
            raise _undefined()
        scores.append((table.diagonal() / sizes).mean())
    return np.array(scores)


def _f1(found: Array, truth: _Truth) -> Array:
    def total(is_counted: Array) -> float:
        return float(np.bincount(is_counted, truth.weights, 2)[1])

    is_event, scores = truth.y == truth.event, []
    for is_called in found.argmax(axis=-1) == truth.event:
        hits = total(is_event & is_called)
        # Through the confusion matrix and back, which rounds weighted totals.
        n_true, n_called = (hits + (total(side) - hits) for side in (is_event, is_called))
        if n_true + n_called == 0:
            raise _undefined()
        scores.append(2 * hits / (n_true + n_called))
    return np.array(scores)


def _negative_log_loss(found: Array, truth: _Truth) -> Array:
    from scipy.special import xlogy  # NumPy's own logarithm rounds otherwise

    of_truth = np.ascontiguousarray(found[:, np.arange(len(truth.y)), truth.y])
    return truth.mean(xlogy(1.0, of_truth.clip(_EPSILON, 1 - _EPSILON)))


def _negative_brier(found: Array, truth: _Truth) -> Array:
    n_classes = found.shape[-1]
    if n_classes == 2:
        found = np.stack([1 - found[..., 1], found[..., 1]], axis=-1)
    errors = ((np.eye(n_classes)[truth.y] - found) ** 2).sum(axis=-1)
    return -truth.mean(errors) * (0.5 if n_classes == 2 else 1.0)


def _above_thresholds(risks: Array, truth: _Truth) -> tuple[Array, Array]:
    """The weight of the events, and of the others, at or above each distinct risk."""
    order = np.argsort(-risks, stable=truth.weights is not None)
    weights = np.ones(len(risks)) if truth.weights is None else truth.weights
    order = order[weights[order] != 0]
    is_event, weights = truth.y[order] == truth.event, weights[order]
    ends = np.append(np.flatnonzero(np.diff(risks[order])), len(order) - 1)
    events, others = np.cumsum(weights * is_event)[ends], np.cumsum(weights * ~is_event)[ends]
    if not (events[-1] and others[-1]):
        raise _undefined()
    return events, others


def _roc_auc(found: Array, truth: _Truth) -> Array:
    scores = []
    for risks in found[..., truth.event]:
        events, others = _above_thresholds(risks, truth)
        is_corner = np.ones(len(events), bool)
        is_corner[1:-1] = (np.diff(events, 2) != 0) | (np.diff(others, 2) != 0)
        up, along = (np.append(0.0, side[is_corner]) / side[-1] for side in (events, others))
        scores.append((np.diff(along) * (up[1:] + up[:-1]) / 2).sum())
    return np.array(scores)


def _average_precision(found: Array, truth: _Truth) -> Array:
    scores = []
    for risks in found[..., truth.event]:
        events, others = (side[::-1] for side in _above_thresholds(risks, truth))
        steps = np.diff(np.append(events / events[0], 0.0))
        scores.append(-(steps * (events / (events + others))).sum())
    return np.array(scores)


_Score = Callable[[Array, _Truth], Array]
_OF_NUMBERS: dict[str | None, _Score] = {
    None: _r2,
    "r2": _r2,
    "neg_mean_squared_error": _negative_mse,
    "neg_root_mean_squared_error": _negative_rmse,
    "neg_mean_absolute_error": _negative_mae,
}
_OF_CLASSES: dict[str | None, _Score] = {
    None: _accuracy,
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "f1": _f1,
    "roc_auc": _roc_auc,
    "average_precision": _average_precision,
    "neg_log_loss": _negative_log_loss,
    "neg_brier_score": _negative_brier,
}
_OF_RANKS = _roc_auc, _average_precision
_OF_PROBABILITIES = _negative_log_loss, _negative_brier


class Scorer:
    """Stands in for ``step.scoring``; if that is None, for ``default`` or the model's ``score``."""

    def __init__(self, step: Any, sample: Sample, *, default: str | None = None) -> None:
        name = default if step.scoring is None else step.scoring
        known = _OF_CLASSES if is_classifier(step) else _OF_NUMBERS
        if not isinstance(name, str | None) or name not in known:
            raise unknown_value(step, "scoring")
        self.score, self.sample, self.event = known[name], sample, 1
        classes = [] if sample.classes is None else sample.classes.tolist()
        if self.score in (_f1, *_OF_RANKS) and len(classes) != 2:
            raise unknown_value(step, "scoring")
        if self.score in (_f1, _average_precision):  # their event is the label 1
            if 1 not in classes:
                raise unknown_value(step, "scoring")
            self.event = classes.index(1)
        if self.score is _negative_brier and len(classes) == 2 and isinstance(classes[0], str):
            raise unknown_value(step, "scoring")

    def __call__(
        self, predictions: Array, fold: Fold, *, is_weighted: bool = True, has_margins: bool = True
    ) -> Array:
        """Score each of a stack of predictions at ``fold.test``; higher is better.

        The sample's weights count if it ``is_weighted``. A model that ``has_margins``, which is to
        say a ``decision_function``, is ranked by those.
        """
        target, weights = self.sample.target, self.sample.weights
        assert target is not None
        weights = weights[fold.test] if is_weighted and weights is not None else None
        if weights is not None and not weights.any():
            raise _undefined()
        truth = _Truth(target[fold.test], weights, self.event)
        if self.score in (_f1, *_OF_RANKS, *_OF_PROBABILITIES):  # they look for a model's classes
            trained = target[fold.train.rows]
            for codes in (trained,) if self.score is _f1 else (trained, truth.y):
                if not np.bincount(codes, minlength=predictions.shape[-1]).all():
                    raise _undefined()
        if self.score in _OF_RANKS and has_margins and predictions.min() < _SATURATED:
            raise Unsupported("probabilities of 0 or 1 hide the order of the margins")
        return self.score(np.ascontiguousarray(predictions), truth)


def are_same_scores(ours: Array, theirs: Array) -> Array:
    """Which scores agree, to a sliver of how much they vary between folds, the last axis."""
    slack = _SAME_SCORE * theirs.std(axis=-1, keepdims=True) + _ROUNDING * np.abs(theirs)
    return np.abs(ours - theirs) <= slack
