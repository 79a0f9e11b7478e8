"""MAPE at any training size, from its values at a few, with a 95% band."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_stability.plan import Array

#: No size is given beyond this many times the largest that was tried.
FURTHEST = 20
N_FITTED = 3  # of the largest sizes give the slope; smaller halves have troubles of their own
#: In the long run a model's spread falls as one over the root of its rows, or slower. Small halves
#: often fall faster, and in simulations carrying that on understated MAPE by up to a quarter.
STEEPEST = -0.5
#: The standard deviation of the slope's change beyond the sizes tried, as found in simulations.
_BEND = 0.07
_Z = 1.96
_N_STEPS = 2000  # at which a crossing is sought: under 0.5% apart, for any usual curve


class Band(NamedTuple):
    middle: Array
    lower: Array
    upper: Array


@dataclass(frozen=True, kw_only=True)
class PowerLaw:
    """Straight lines in log MAPE and log size: between the sizes tried, and on from the last."""

    sizes: Array  # rising
    mape: Array
    errors: Array  # Monte Carlo
    n_units: float  # of the data, on which its MAPE rests

    @cached_property
    def _positive(self) -> Array:
        return np.maximum(self.mape, np.finfo(np.float64).tiny)

    @cached_property
    def _slope_weights(self) -> Array:
        """Of each log MAPE in the least-squares slope."""
        logs = np.log(self.sizes[-N_FITTED:])
        centred = logs - logs.mean()
        return centred / (centred @ centred)

    @property
    def slope(self) -> float:
        return float(self._slope_weights @ np.log(self._positive[-N_FITTED:]))

    @property
    def slope_error(self) -> float:
        relative = (self.errors / self._positive)[-N_FITTED:]
        return float(np.linalg.norm(self._slope_weights * relative))

    @property
    def falls(self) -> bool:
        """Whether it does so beyond Monte Carlo error."""
        return self.slope + _Z * self.slope_error < 0

    @property
    def rises(self) -> bool:
        return self.slope - _Z * self.slope_error > 0

    @property
    def furthest(self) -> int:
        return FURTHEST * int(self.sizes[-1])

    def at(self, sizes: Array) -> Band:
        """MAPE at sizes from the smallest tried upwards.

        All pairs come from one data set, so more of them cannot remove its own sampling error. A
        spread that is measured on k units is uncertain by about 1/√k of itself.
        """
        logs, tried = np.log(sizes), np.log(self.sizes)
        beyond = np.maximum(logs - tried[-1], 0)
        slope = np.clip(self.slope, STEEPEST, 0)
        middle = np.interp(logs, tried, np.log(self._positive)) + slope * beyond
        monte_carlo = np.interp(logs, tried, self.errors / self._positive)
        of_level = _Z * np.sqrt(monte_carlo**2 + 1 / self.n_units)
        of_slope = _Z * np.hypot(self.slope_error, _BEND)
        steepest = max(slope - of_slope, min(self.slope, STEEPEST) - _Z * self.slope_error)
        flattest = np.clip(self.slope + of_slope, STEEPEST, 0)
        below, above = (np.hypot(of_level, (end - slope) * beyond) for end in (steepest, flattest))
        return Band(np.exp(middle), np.exp(middle - below), np.exp(middle + above))

    def sizes_for(self, target: float) -> Band:
        """From what size each edge of the band, and its middle, stays within the target.

        It is 0 for one that does so throughout, and infinity for one that never does.
        """
        grid = np.union1d(np.geomspace(self.sizes[0], self.furthest, _N_STEPS), self.sizes)
        return Band(*(np.array(_last_crossing(grid, line, target)) for line in self.at(grid)))


def _last_crossing(sizes: Array, mape: Array, target: float) -> float:
    [too_high] = np.nonzero(mape > target * (1 + 1e-12))  # a logarithm and back may round
    if not len(too_high):
        return 0.0
    last = too_high[-1]
    if last == len(sizes) - 1:
        return np.inf
    ends = [last + 1, last]
    return float(np.round(np.interp(target, mape[ends], sizes[ends])))
