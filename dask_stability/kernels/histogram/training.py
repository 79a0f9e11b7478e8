"""What a model makes of a draw before its first tree: weights, held-out rows and a baseline."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from dask_stability.errors import Unsupported
from dask_stability.kernels.class_weights import balancing, looked_up
from dask_stability.kernels.features import Features
from dask_stability.kernels.histogram.holdout import held_out
from dask_stability.kernels.histogram.layout import BINOMIAL, MULTINOMIAL, POISSON, SQUARED_ERROR
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import MOST_ROWS_UNSTOPPED, Draw
from dask_stability.study.resampling.seeds import legacy_stream
from dask_stability.study.sample import Sample

_EPSILON = np.finfo(np.float64).eps


class Members(NamedTuple):
    """The rows that go down the trees: those in the bag, and then the riders."""

    rows: Array
    copies: Array  # that each row in the bag stands for
    position: Array  # among these, of each row of the table that is one of them


@dataclass(frozen=True)
class Training:
    """One model's view of one draw."""

    draw: Draw
    loss: int
    classes: Array  # those that the draw holds, as positions among the sample's
    target: Array  # for each training row; a class is its position in ``classes``
    weights: Array | None  # for each training row
    rows: Array  # that trees are grown on, in the model's order and with repeats
    judged: Array  # whose loss decides when to stop; none without early stopping

    @classmethod
    def of(cls, model: Any, sample: Sample, draw: Draw) -> Self:
        """`Unsupported` leaves it to the model to explain what is wrong with a draw."""
        assert sample.target is not None
        target, weights, classes = sample.target, sample.weights, np.empty(0, np.int64)
        if sample.classes is None:
            loss = POISSON if model.loss == "poisson" else SQUARED_ERROR
        else:
            is_present = np.bincount(target, draw.counts) > 0
            classes, target = np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[target]
            loss = BINOMIAL if len(classes) == 2 else MULTINOMIAL
            if len(classes) < 2:
                raise Unsupported("a resample has one class")
            if model.class_weight is not None:
                by_class = _class_weights(model, target[draw.rows], len(classes))[target]
                weights = by_class if weights is None else weights * by_class
        rows, judged = _split(model, draw, None if sample.classes is None else target)
        for part in (rows, judged):
            if weights is not None and len(part) and not _are_usable(weights[part]):
                raise Unsupported("a resample has negative weights, or none above zero")
        if loss == POISSON and (target.min() < 0 or not target[rows].any()):
            raise Unsupported("a resample's outcomes are not counts")
        return cls(draw, loss, classes, target.astype(np.float64), weights, rows, judged)

    def members(self, features: Features, *, in_order: bool) -> Members:
        """Each distinct row once; or, ``in_order``, each copy where the model would have it."""
        counts = np.bincount(self.rows, minlength=len(features.columns[0]))
        bag = self.rows if in_order else np.flatnonzero(counts)
        is_needed = np.zeros(len(counts), bool)
        is_needed[features.points] = is_needed[self.judged] = True
        rows = np.append(bag, np.flatnonzero(is_needed & (counts == 0)))
        position = np.empty(len(counts), np.int64)
        position[rows] = np.arange(len(rows))
        return Members(
            rows, np.ones(len(bag)) if in_order else counts[bag].astype(np.float64), position
        )

    def stream(self) -> np.random.RandomState:
        return legacy_stream(own_seeds(self.draw)[0])

    def baseline(self) -> Array:
        """The raw prediction of a model with no trees, for each tree of a round."""
        y = self.target[self.rows]
        weights = None if self.weights is None else self.weights[self.rows]
        if self.loss == MULTINOMIAL:
            each = [np.average(y == k, weights=weights) for k in range(len(self.classes))]
            shares = np.clip(each, _EPSILON, 1 - _EPSILON)
            return np.log(shares / np.exp(np.log(shares).mean()))
        mean, margin = np.average(y, weights=weights, keepdims=True), 10 * _EPSILON
        if self.loss == BINOMIAL:
            return special.logit(np.clip(mean, margin, 1 - margin))
        return np.log(np.maximum(mean, margin)) if self.loss == POISSON else mean

    def predictions(self, raw: Array, n_classes: int) -> Array:
        """Numbers, or the probability of each of the sample's classes."""
        if self.loss in (SQUARED_ERROR, POISSON):
            return np.exp(raw[0]) if self.loss == POISSON else raw[0]
        out = np.zeros((raw.shape[1], n_classes))
        if self.loss == MULTINOMIAL:
            out[:, self.classes] = special.softmax(raw, axis=0).T
        else:
            second = special.expit(raw[0])
            out[:, self.classes[0]], out[:, self.classes[1]] = 1 - second, second
        # The model's labels follow the raw predictions, which may differ where these are equal.
        likeliest = raw.argmax(axis=0) if self.loss == MULTINOMIAL else (raw[0] > 0).astype(int)
        labels = self.classes[likeliest]
        tied = np.flatnonzero(out.argmax(axis=1) != labels)
        out[tied, labels[tied]] = np.nextafter(out[tied].max(axis=1), 1)
        return out


def own_seeds(draw: Draw) -> list[int]:
    """The model's seed for choosing rows, and its seed for choosing columns."""
    return legacy_stream(draw.seed).randint(2**32 - 1, size=2, dtype=np.uint64).tolist()


def _are_usable(weights: Array) -> bool:
    return bool(weights.min() >= 0 and 0 < weights.sum() < np.inf)


def _class_weights(model: Any, y: Array, n_classes: int) -> Array:
    """The model looks a class up by its position among those of the draw, and not by its label."""
    if model.class_weight == "balanced":
        return balancing(np.bincount(y), if_absent=0.0)
    return looked_up(model.class_weight, np.arange(n_classes))


def _split(model: Any, draw: Draw, strata: Array | None) -> tuple[Array, Array]:
    """The rows to grow trees on, and the rows to judge them on."""
    rows, stops = draw.rows, model.early_stopping
    if stops == "auto":
        stops = round(len(rows) * draw.stands_for) > MOST_ROWS_UNSTOPPED
    if not stops:
        return rows, rows[:0]
    if model.validation_fraction is None:
        return rows, rows
    fraction, random = model.validation_fraction, legacy_stream(own_seeds(draw)[0])
    return held_out(rows, fraction, None if strata is None else strata[rows], random)
