"""From the refits' scores to a corrected one, and the choice between the ways to do it.

A calibration slope grows as a model's predictions are shrunk, so refits that were shrunk unlike the
original measure it in another *unit*. If so, or if a few refits' scores are *wild*, all are put in
the original's unit, and their median replaces their mean.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from dask_stability.reducers.averages import quantiles
from dask_stability.study.plan import Array

_TAIL = 0.1  # the central range leaves out this share of the refits on each side
#: Scores are wild if their standard deviation is this many times what their central range implies.
#: In simulations, the slopes of plain logistic regression with 30 events stayed below it.
_WILD = 3.0
#: A refit's unit is unlike the original's beyond this factor. A logistic fit to noise has 1.4.
_UNLIKE = 3.0
_MEDIAN_ERROR = np.sqrt(np.pi / 2)  # a median's standard error over a mean's, for normal values
_TIED = 1e-12  # of the standard deviation: a central range so short is only rounding
BY_REFITS = "optimism", "oob", ".632", ".632+"
HELD_OUT = "folds", "test"
METHODS = "auto", *BY_REFITS, *HELD_OUT
#: How much better than .632+ an optimism-corrected score may be, in standard deviations of a
#: refit's out-of-bag score. In simulations, logistic regression with signal stayed below this.
_MOST_HOPE = 0.4
#: The squared gap between the original and the mean refit, over the refits' variance, below which
#: bagging leaves a model as it is. Least squares has under 0.02, and trees about 0.4.
_MOST_SHIFT = 0.05
#: A bootstrap resample has a mean count of 1, and leaves out this share of the rows.
ORDINARY_DRAW = np.array([1, np.exp(-1)])
_DRAW_SLACK = 0.06  # for few rows, or clusters of unequal size
_ROUNDING = 1e-12  # so that methods which agree are not told apart by their last bits
#: Efron's weights: the shares of the rows that a resample holds and leaves out, as he rounds them.
_SEEN, _UNSEEN = 0.632, 0.368


def moments(scores: Array) -> tuple[Array, Array, Array]:
    """The mean, standard deviation and number of the scores that are defined."""
    defined = np.ma.masked_invalid(scores)
    mean, spread = defined.mean(axis=-2), defined.std(axis=-2, ddof=1)
    return mean.filled(np.nan), spread.filled(np.nan), defined.count(axis=-2)


def _quantiles(scores: Array, *shares: float) -> list[Array]:
    """Over the refits for which a score is defined."""
    return quantiles(np.where(np.isfinite(scores), scores, np.nan), shares, axis=-2)


def central_spread(scores: Array) -> Array:
    """The standard deviation of a normal distribution with the same central range."""
    low, high = _quantiles(scores, _TAIL, 1 - _TAIL)
    return np.asarray((high - low) / -ndtri(_TAIL) / 2)


def are_wild(scores: Array, comparable: Array) -> Array:
    """Whether a few refits decide the mean. ``comparable`` is the scores, in a common unit."""
    spread, usual = moments(scores)[1], central_spread(comparable)
    return np.asarray((spread > _WILD * usual) & (usual > _TIED * spread))


def are_unlike(relative_spreads: Array) -> Array:
    """Whether many refits are shrunk far more, or far less, than the original."""
    low, high = _quantiles(relative_spreads, _TAIL, 1 - _TAIL)
    return np.asarray((low < 1 / _UNLIKE) | (high > _UNLIKE))


def deviation(scores: Array, is_wild: Array) -> Array:
    """The standard deviation, or for wild scores that which their central range implies."""
    return np.where(is_wild, central_spread(scores), moments(scores)[1])


class Correction(NamedTuple):
    """Scores by one method, with their Monte Carlo standard errors."""

    apparent: Array
    optimism: Array
    corrected: Array
    standard_error: Array
    n_refits_used: Array
    by_median: Array


def is_ordinary(draw: Array | None) -> bool:
    """Whether resamples are like a bootstrap's; ``draw`` is None if they are one.

    Otherwise it holds their mean count, then the share of rows that they leave out.
    """
    return draw is None or bool((np.abs(draw - ORDINARY_DRAW) <= _DRAW_SLACK).all())


@dataclass(frozen=True)
class Evidence:
    """What a correction rests on. Axes are any candidates and outputs, any refits, then scores."""

    apparent: Array
    uninformed: Array  # the no-information value
    on_resample: Array  # by refit
    on_all_rows: Array  # by refit
    out_of_bag: Array  # by refit
    pooled: Array | None  # the out-of-bag score taken row by row, then its standard error
    is_pooled: Array  # which scores are taken so
    bounds: Array  # the least that each score can be, then the most
    scales: Array
    ignores_pairing: Array
    needs_all_rows: Array
    #: Which scores have a denominator that may be all but zero. Only these may go by the median:
    #: a loss that is huge in a few refits is part of what is estimated.
    is_ratio: Array
    #: By refit, the original's unit over the refit's: as their slopes on their own rows show it,
    #: and as the spreads of their predictions do. NaN for a score that has no unit.
    unit_by_slope: Array
    unit_by_spread: Array
    unseen_slope: Array  # by refit, the calibration slope out of bag; NaN likewise

    def averaged(self, method: str) -> Array:
        """By refit, what the method takes the average of."""
        if method == "optimism":
            return np.asarray(self.on_resample - self.on_all_rows)
        return np.where(self.needs_all_rows, np.nan, self.out_of_bag)

    def unit_for(self, method: str) -> Array:
        """Out of bag it is by spread, as the slope of a model that memorises says nothing."""
        return self.unit_by_slope if method == "optimism" else self.unit_by_spread

    def needs_median(self, method: str) -> Array:
        """The ratios whose mean is decided by a few refits, or is not in the original's unit."""
        comparable = self.in_unit(self.unit_for(method), where=self.is_ratio)
        is_wild = are_wild(self.averaged(method), comparable.averaged(method))
        return np.asarray(self.is_ratio & (is_wild | are_unlike(self.unit_by_spread)))

    def in_unit(self, unit: Array, *, where: Array) -> "Evidence":
        """With some scores as they would be if each refit were shrunk as much as the original.

        A refit that is all but constant has a huge slope, but loses an ordinary share of it on
        other rows.
        """
        where = (where & np.isfinite(unit).any(axis=-2))[..., None, :]
        origin, converted = self.uninformed[..., None, :], {}
        for name in "on_resample", "on_all_rows", "out_of_bag":
            scores = getattr(self, name)
            converted[name] = np.where(where, origin + (scores - origin) * unit, scores)
        return replace(self, **converted)

    def choose(self, primary: int, *, is_loss: bool, bagged: Array, draw: Array | None) -> str:
        """Return "optimism" if other estimates bear it out for every candidate, and else "oob".

        ``primary`` is the position of the primary score, which decides. ``bagged`` holds that score
        for each row's out-of-bag mean prediction, then how far bagging shifts the model. ``draw``
        is as `is_ordinary` takes it.
        """
        if not is_ordinary(draw):
            return "oob"
        by_optimism, by_632_plus, by_oob = (
            _unbounded(method, self).corrected[..., primary]
            for method in ("optimism", ".632+", "oob")
        )
        hope = by_632_plus - by_optimism if is_loss else by_optimism - by_632_plus
        spread = moments(self.out_of_bag)[1]
        is_modest = hope <= _MOST_HOPE * spread[..., primary] + _ROUNDING
        # With many predictors a refit is far worse than the original, so .632+ is too low as well.
        # But if bagging changes nothing, the out-of-bag mean is a leave-one-out prediction.
        left_out, shift = bagged[..., 0], bagged[..., 1]
        is_nearer = np.abs(by_optimism - left_out) < np.abs(by_oob - left_out)
        return "optimism" if (is_modest | ((shift < _MOST_SHIFT) & is_nearer)).all() else "oob"


def correct(method: str, evidence: Evidence) -> Correction:
    """Correct by one method, and clip the result to each score's range."""
    found = _unbounded(method, evidence)
    kept = np.clip(found.corrected, *evidence.bounds)
    is_moved = np.abs(kept - found.corrected) > 0
    return found._replace(
        corrected=kept, optimism=np.where(is_moved, found.apparent - kept, found.optimism)
    )


def _unbounded(method: str, evidence: Evidence) -> Correction:
    apparent, by_median = evidence.apparent, evidence.needs_median(method)
    evidence = evidence.in_unit(evidence.unit_for(method), where=by_median)
    by_refit = evidence.averaged(method)
    mean, _, n_used = moments(by_refit)
    centre = np.where(by_median, _quantiles(by_refit, 0.5)[0], mean)
    error = deviation(by_refit, by_median) / np.sqrt(np.maximum(n_used, 1))
    error = np.where(by_median, _MEDIAN_ERROR * error, error)
    if method == "optimism":
        return Correction(apparent, centre, apparent - centre, error, n_used, by_median)
    assert evidence.pooled is not None
    centre = np.where(evidence.is_pooled, evidence.pooled[..., 0, :], centre)
    error = np.where(evidence.is_pooled, evidence.pooled[..., 1, :], error)
    low, corrected, high = (_blend(method, evidence, centre + step) for step in (-error, 0, error))
    error = np.abs(high - low) / 2
    return Correction(apparent, apparent - corrected, corrected, error, n_used, by_median)


def _blend(method: str, evidence: Evidence, out_of_bag: Array) -> Array:
    if method == "oob":
        return out_of_bag
    apparent = evidence.apparent
    plain = _UNSEEN * apparent + _SEEN * out_of_bag
    if method == ".632":
        return plain
    # How far overfitting has gone, from none (0) to a model that has learnt nothing (1).
    room = evidence.uninformed - apparent
    rate = np.clip((out_of_bag - apparent) / np.where(room == 0, np.inf, room), 0, 1)
    return np.asarray(plain + rate * room * (_UNSEEN * _SEEN * rate) / (1 - _UNSEEN * rate))
