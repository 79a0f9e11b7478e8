"""scikit-learn's scorers without their costly checks, for searches and for kernels that tune.

Each scores a stack of predictions, and higher is better. Each does its arithmetic in scikit-learn's
order, as the last bit decides between candidates that all but tie; and raises `Unsupported` where
scikit-learn's would warn or fail.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.study.plan import Array

_EPSILON = np.finfo(np.float64).eps


class Truth(NamedTuple):
    """The outcomes that predictions are scored against."""

    y: Array  # numbers, or class codes
    weights: Array | None
    event: int  # the code of the positive class

    def mean(self, values: Array) -> Array:
        """Over the last axis."""
        if self.weights is None:
            return values.sum(axis=-1) / len(self.y)
        return (values * self.weights).sum(axis=-1) / self.weights.sum()


def undefined() -> Unsupported:
    return Unsupported("the score is not defined on one of the inner folds")


def negative_mse(found: Array, truth: Truth) -> Array:
    return -truth.mean((truth.y - found) ** 2)


def negative_rmse(found: Array, truth: Truth) -> Array:
    return -np.sqrt(-negative_mse(found, truth))


def negative_mae(found: Array, truth: Truth) -> Array:
    return -truth.mean(np.abs(found - truth.y))


def r2(found: Array, truth: Truth) -> Array:
    weights = 1.0 if truth.weights is None else truth.weights
    total = (weights * (truth.y - truth.mean(truth.y)) ** 2).sum()
    if total == 0 or truth.y.min() == truth.y.max():  # rounding would decide the score
        raise undefined()
    return 1 - (weights * (truth.y - found) ** 2).sum(axis=-1) / total


def accuracy(found: Array, truth: Truth) -> Array:
    return truth.mean(found.argmax(axis=-1) == truth.y)


def balanced_accuracy(found: Array, truth: Truth) -> Array:
    n_classes, scores = found.shape[-1], []
    for labels in found.argmax(axis=-1):
        present = np.flatnonzero(np.bincount(np.concatenate([truth.y, labels])))
        table = np.bincount(truth.y * n_classes + labels, truth.weights, n_classes**2)
        table = table.reshape(n_classes, n_classes)[np.ix_(present, present)]
        if len(present) < 2 or not (sizes := table.sum(axis=1)).all():
            raise undefined()
        scores.append((table.diagonal() / sizes).mean())
    return np.array(scores)


def f1(found: Array, truth: Truth) -> Array:
    def total(is_counted: Array) -> float:
        return float(np.bincount(is_counted, truth.weights, 2)[1])

    is_event, scores = truth.y == truth.event, []
    for is_called in found.argmax(axis=-1) == truth.event:
        hits = total(is_event & is_called)
        # Through the confusion matrix and back, which rounds weighted totals.
        n_true, n_called = (hits + (total(side) - hits) for side in (is_event, is_called))
        if n_true + n_called == 0:
            raise undefined()
        scores.append(2 * hits / (n_true + n_called))
    return np.array(scores)


def negative_log_loss(found: Array, truth: Truth) -> Array:
    from scipy.special import xlogy  # NumPy's own logarithm rounds otherwise

    of_truth = np.ascontiguousarray(found[:, np.arange(len(truth.y)), truth.y])
    return truth.mean(xlogy(1.0, of_truth.clip(_EPSILON, 1 - _EPSILON)))


def negative_brier(found: Array, truth: Truth) -> Array:
    n_classes = found.shape[-1]
    if n_classes == 2:
        found = np.stack([1 - found[..., 1], found[..., 1]], axis=-1)
    errors = (((truth.y[:, None] == np.arange(n_classes)) - found) ** 2).sum(axis=-1)
    return -truth.mean(errors) * (0.5 if n_classes == 2 else 1.0)


def _above_thresholds(risks: Array, truth: Truth) -> tuple[Array, Array]:
    """The weight of the events, and of the others, at or above each distinct risk."""
    order = np.argsort(-risks, stable=truth.weights is not None)
    weights = np.ones(len(risks)) if truth.weights is None else truth.weights
    order = order[weights[order] != 0]
    is_event, weights = truth.y[order] == truth.event, weights[order]
    ends = np.append(np.flatnonzero(np.diff(risks[order])), len(order) - 1)
    events, others = np.cumsum(weights * is_event)[ends], np.cumsum(weights * ~is_event)[ends]
    if not (events[-1] and others[-1]):
        raise undefined()
    return events, others


def roc_auc(found: Array, truth: Truth) -> Array:
    scores = []
    for risks in found[..., truth.event]:
        events, others = _above_thresholds(risks, truth)
        is_corner = np.ones(len(events), bool)
        is_corner[1:-1] = (np.diff(events, 2) != 0) | (np.diff(others, 2) != 0)
        up, along = (np.append(0.0, side[is_corner]) / side[-1] for side in (events, others))
        scores.append((np.diff(along) * (up[1:] + up[:-1]) / 2).sum())
    return np.array(scores)


def average_precision(found: Array, truth: Truth) -> Array:
    scores = []
    for risks in found[..., truth.event]:
        events, others = (side[::-1] for side in _above_thresholds(risks, truth))
        steps = np.diff(np.append(events / events[0], 0.0))
        scores.append(-(steps * (events / (events + others))).sum())
    return np.array(scores)
