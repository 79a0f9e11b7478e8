"""From the refits' scores to a corrected one, and the choice between the ways to do it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_stability.plan import Array

METHODS = "auto", "optimism", "oob", ".632", ".632+"

#: How much more hopeful than .632+ the optimism correction may be, in standard deviations of a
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


class Correction(NamedTuple):
    """Scores by one method. The standard error is that of the Monte Carlo."""

    apparent: Array
    optimism: Array
    corrected: Array
    standard_error: Array
    n_refits_used: Array


def is_ordinary(draw: Array | None) -> bool:
    """Whether resamples are like a bootstrap's; ``draw`` is None if they are one.

    Otherwise it holds their mean count, then the share of rows that they leave out.
    """
    return draw is None or bool((np.abs(draw - ORDINARY_DRAW) <= _DRAW_SLACK).all())


@dataclass(frozen=True)
class Evidence:
    """Scores along the last axis, after any candidates and outputs and, where it says, refits."""

    apparent: Array
    uninformed: Array
    on_resample: Array  # by refit
    on_all_rows: Array  # by refit
    out_of_bag: Array  # by refit
    pooled: Array | None  # the out-of-bag score taken row by row, then its standard error
    is_pooled: Array
    bounds: Array  # the least that each score can be, then the most

    def choose(self, lead: int, *, is_loss: bool, bagged: Array, draw: Array | None) -> str:
        """Optimism only if the lead score bears it out for all, and the resamples are ordinary.

        ``bagged`` holds the lead score of each row's out-of-bag mean prediction, then how far
        bagging shifts the model. ``draw`` describes the caller's own resamples.
        """
        if not is_ordinary(draw):
            return "oob"
        by_optimism, by_632_plus, by_oob = (
            _unbounded(method, self).corrected[..., lead] for method in ("optimism", ".632+", "oob")
        )
        hope = by_632_plus - by_optimism if is_loss else by_optimism - by_632_plus
        _, spread, _ = over_refits(self.out_of_bag)
        is_modest = hope <= _MOST_HOPE * spread[..., lead] + _ROUNDING
        # With many predictors a refit is far worse than the original, so .632+ is too low as well.
        # But if bagging changes nothing, the out-of-bag mean is a leave-one-out prediction.
        left_out, shift = bagged[..., 0], bagged[..., 1]
        is_nearer = np.abs(by_optimism - left_out) < np.abs(by_oob - left_out)
        return "optimism" if (is_modest | ((shift < _MOST_SHIFT) & is_nearer)).all() else "oob"


def over_refits(scores: Array) -> tuple[Array, Array, Array]:
    """The mean, standard deviation and number of the scores that are defined."""
    defined = np.ma.masked_invalid(scores)
    mean, spread = defined.mean(axis=-2), defined.std(axis=-2, ddof=1)
    return mean.filled(np.nan), spread.filled(np.nan), defined.count(axis=-2)


def correct(method: str, evidence: Evidence) -> Correction:
    """Correct by one method, but to nothing that a score cannot be."""
    found = _unbounded(method, evidence)
    kept = np.clip(found.corrected, *evidence.bounds)
    is_moved = np.abs(kept - found.corrected) > 0
    return found._replace(
        corrected=kept, optimism=np.where(is_moved, found.apparent - kept, found.optimism)
    )


def _unbounded(method: str, evidence: Evidence) -> Correction:
    apparent, by_refit = evidence.apparent, evidence.out_of_bag
    if method == "optimism":
        by_refit = evidence.on_resample - evidence.on_all_rows
    mean, spread, n_used = over_refits(by_refit)
    error = spread / np.sqrt(np.maximum(n_used, 1))
    if method == "optimism":
        return Correction(apparent, mean, apparent - mean, error, n_used)
    assert evidence.pooled is not None
    mean = np.where(evidence.is_pooled, evidence.pooled[..., 0, :], mean)
    error = np.where(evidence.is_pooled, evidence.pooled[..., 1, :], error)
    low, corrected, high = (_blend(method, evidence, mean + shift) for shift in (-error, 0, error))
    return Correction(apparent, apparent - corrected, corrected, np.abs(high - low) / 2, n_used)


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
