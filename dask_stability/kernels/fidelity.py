"""Whether a kernel gives the estimator's own predictions, point by point, and its attributes.

scikit-learn's solvers stop early, and where they stop is part of the user's procedure. A mean over
points would hide the few, such as the carriers of a rare predictor, where that matters. So would a
look at two or three draws, as L-BFGS may converge on most and leave such a column out of the rest.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dask_stability.attributes import Attributes, Tree
from dask_stability.attributes.fitted import as_texts, read, same_texts
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Kernel
from dask_stability.kernels.features import Features
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw

#: A point's mean error may be this share of its spread. In simulations with rare predictors, the
#: errors that moved a point's MAPE by a quarter were above 0.25; those below 0.15 moved it by 5%.
_MOST_ERROR = 0.15
_SAME_STOP = 1e-4  # a share of the spread far below what stopping one step sooner would change
_ROUGH_DRAWS = 4  # enough to estimate the spread, for so small a share of it
_ROUNDING = 1e-12  # relative; thousands of times the machine's precision, for long sums
#: A share of the largest value. A solver that takes the same steps ends within a hundredth of this.
_MOST_ATTRIBUTE_ERROR = 1e-5


class EstimatorFit(NamedTuple):
    """The estimator's own fit of one draw."""

    fitted: Any  # the model that a kernel stands in for
    predictions: Array


def first_faithful(
    kernels: Sequence[Kernel],
    features: Features,
    draws: Sequence[Draw],
    own: Callable[[int], EstimatorFit],
) -> Kernel:
    """Return the first kernel whose error at each point is small beside that point's own spread.

    ``own(i)`` fits ``draws[i]`` with the estimator. That is slow, so a kernel that gives just what
    it does, on all rows and one resample, passes at once and stands in for it on the other draws.
    If none passes, `Unsupported` says why the last did not.
    """
    comparison, every = _Comparison(features, draws, own), range(len(draws))
    for position, kernel in enumerate(kernels):
        if comparison.is_exact(kernel):
            return kernel
        stand_in = next(filter(comparison.is_exact, kernels[position + 1 :]), None)
        if comparison.is_within(_MOST_ERROR, kernel, every, len(every), stand_in=stand_in):
            return kernel
    raise comparison.refusals[kernels[-1]]


class _Comparison:
    """Makes each fit at most once, and only when a verdict needs it."""

    def __init__(
        self, features: Features, draws: Sequence[Draw], own: Callable[[int], EstimatorFit]
    ) -> None:
        self.features, self.draws, self.own = features, draws, cache(own)
        self.is_resample = [bool((draw.counts != 1).any()) for draw in draws]
        self.refusals: dict[Kernel, Unsupported] = {}
        self.first_draws = cache(self._first_draws)
        self.is_exact = cache(self._is_exact)
        self.predictions = cache(self._predictions)
        self.retraced = cache(self._retraced)
        self.spread = cache(self._spread)

    def _first_draws(self, kernel: Kernel) -> list[int]:
        """Any fit on all rows, and the first true resample that the kernel does not decline."""
        resamples = [i for i, is_resample in enumerate(self.is_resample) if is_resample] or [0]
        accepted = (i for i in resamples if self.predictions(kernel, i) is not None)
        return [*range(resamples[0]), next(accepted, resamples[0])]

    def _is_exact(self, kernel: Kernel) -> bool:
        """Whether a kernel stops just where the estimator does, on its first draws."""
        n_rough = min(self.first_draws(kernel)[-1] + _ROUGH_DRAWS - 1, len(self.draws))
        return self.is_within(_SAME_STOP, kernel, self.first_draws(kernel), n_for_spread=n_rough)

    def is_within(
        self,
        share: float,
        kernel: Kernel,
        chosen: Sequence[int],
        n_for_spread: int,
        *,
        stand_in: Kernel | None = None,
    ) -> bool:
        """Whether each point's mean error on the ``chosen`` draws is within a share of its spread.

        If not, the reason is kept in ``refusals``. A ``stand_in`` replaces the estimator on all but
        the first draws.
        """
        try:
            total = None
            for i in chosen:
                found = expected = None
                if i not in self.first_draws(kernel):
                    if (found := self.predictions(kernel, i)) is None:
                        continue  # the run, too, will leave this draw to the estimator
                    expected = self.predictions(stand_in, i) if stand_in else None
                if expected is None:
                    found, expected = self.retraced(kernel, i), self.own(i).predictions
                if found is None:
                    raise kernel.refusal("could not be fitted by its kernel on this data")
                if total is None:  # start below zero, by all the error that rounding could cause
                    total = -len(chosen) * _ROUNDING * (np.abs(found) + np.abs(found).mean())
                total += np.abs(found - expected.reshape(found.shape))
                if total.max() <= 0:
                    continue
                if not np.all(total <= len(chosen) * share * self.spread(kernel, n_for_spread)):
                    raise kernel.refusal("differs from its kernel at some points of this data")
        except Unsupported as refusal:
            self.refusals[kernel] = refusal
            return False
        return True

    def _retraced(self, kernel: Kernel, i: int) -> Array | None:
        """The kernel's predictions, to be compared with the estimator's own fit of a draw."""
        try:
            fitted = self.own(i).fitted
        except Unsupported:
            raise
        except Exception:  # the refit's own task will report it
            raise kernel.refusal("failed on one of the first resamples") from None
        kernel.require_applies(self.features, fitted)
        is_plain_fit = type(kernel).retrace is Kernel.retrace
        if is_plain_fit and (known := self.predictions(kernel, i)) is not None:
            return known
        found = kernel.retrace(self.features, self.draws[i], fitted)
        return found.predictions if found else None

    def _predictions(self, kernel: Kernel, i: int) -> Array | None:
        try:
            [found] = kernel.attempt(self.features, [self.draws[i]])
        except Exception:
            try:
                self.own(i)
            except Exception:  # the estimator fails too, and the refit's own task will report it
                return None
            raise
        return found.predictions if found else None

    def _spread(self, kernel: Kernel, n_draws: int) -> Array:
        """Each point's mean absolute deviation between the first draws."""
        refits = [p for i in range(n_draws) if (p := self.predictions(kernel, i)) is not None]
        if not refits:
            return np.zeros(())
        centre = sum(refits) / len(refits)
        return np.asarray(sum(np.abs(p - centre) for p in refits) / len(refits))


def check_attributes(kernel: Kernel, features: Features, draw: Draw, fitted: Any) -> None:
    """Raise `Unsupported` unless the kernel gives what is recorded, as ``fitted`` has it.

    Equal predictions do not show it: collinear columns can share a coefficient in many ways.
    """
    kinds = kernel.sample.recorded
    found = kernel.retrace(features, draw, fitted)
    if found is None:  # the run, too, will leave this draw to the estimator
        return
    ours = found.attributes or Attributes()
    if missing := [kind for kind in sorted(kinds) if not ours.has([kind])]:
        raise kernel.refusal(f"has a kernel that does not give its {missing[0]}")
    theirs = read(fitted, kinds, names=features.names, points=kernel.sample.points[0])
    if theirs.names not in (None, ours.names):
        raise kernel.refusal("is given other columns than its kernel is")
    for kind in sorted(kinds):
        if not _are_same(getattr(ours, kind), getattr(theirs, kind)):
            raise kernel.refusal(f"has other {kind} than its kernel on this data")


def _are_same(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, Tree):
        is_split = theirs.column >= 0
        return (
            np.array_equal(ours.column >= 0, is_split)
            and np.array_equal(ours.column[is_split], theirs.column[is_split])
            and np.array_equal(ours.threshold[is_split], theirs.threshold[is_split])
            and np.array_equal(ours.leaves[: len(theirs.leaves)], theirs.leaves)
        )
    if isinstance(theirs, dict):
        return same_texts(as_texts(ours), as_texts(theirs), share=_MOST_ATTRIBUTE_ERROR)
    allowed = _MOST_ATTRIBUTE_ERROR * np.abs(theirs).max()
    return bool(ours.shape == theirs.shape and np.abs(ours - theirs).max() <= allowed)
