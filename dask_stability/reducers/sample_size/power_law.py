"""MAPE at any training size, from its values at a few, with a 95% band."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_stability.study.plan import Array

#: No size is given beyond this many times the largest that was tried.
FURTHEST = 20
_N_FITTED = 3  # the slope is fitted to the largest sizes, as small halves behave differently
#: More sizes are taken until the largest is this many times the least, or noise decides the slope.
LEAST_SPAN = 2
#: In the long run a model's spread falls as one over the root of its rows, or slower. Small halves
#: often fall faster, and in simulations carrying that on understated MAPE by up to a quarter.
STEEPEST = -0.5
#: Least squares on p columns falls with slope -m / (2 (m - p)), which is -1 at two rows a column.
#: A lasso on 100 columns, whose halves had 120 rows, went on to fall at -0.9.
_STEEPEST_IF_WIDE = -1.0
#: The standard deviation of the slope's change beyond the sizes tried, as found in simulations.
_BEND = 0.07
#: Beyond the sizes tried, a regression's slope closes half its gap to STEEPEST each time that the
#: rows are multiplied by this. It was chosen by simulation.
HALF_LIFE = 2
#: How far from STEEPEST regressions' slopes lie. A slope measured less well than this counts less.
_SPREAD_OF_REGRESSIONS = 0.2
_Z = 1.96
_N_STEPS = 2000  # at which a crossing is sought: under 0.5% apart, for any usual curve


class Band(NamedTuple):
    middle: Array
    lower: Array
    upper: Array


class Slope(NamedTuple):
    """Of log MAPE on log size, with its Monte Carlo error."""

    value: float
    error: float

    @property
    def falls(self) -> bool:
        return self.value + _Z * self.error < 0

    @property
    def rises(self) -> bool:
        return self.value - _Z * self.error > 0


@dataclass(frozen=True, kw_only=True)
class PowerLaw:
    """Straight lines in log MAPE and log size between the sizes tried, and a line on from there."""

    sizes: Array  # rising
    mape: Array
    errors: Array  # Monte Carlo
    n_units: float  # the rows, events or clusters that limit how well the data fix MAPE
    is_regression: bool = False  # with a fixed number of coefficients
    is_held_back: bool = False  # by a penalty that outweighs the data
    is_wide: bool = False  # the largest half has few rows for each column

    def _slope_over(self, start: int, stop: int) -> Slope:
        """By least squares. It is NaN where MAPE is 0, which has no logarithm."""
        mape, errors = self.mape[start:stop], self.errors[start:stop]
        if not mape.all():
            return Slope(np.nan, np.nan)
        logs = np.log(self.sizes[start:stop])
        centred = logs - logs.mean()
        weights = centred / (centred @ centred)
        return Slope(float(weights @ np.log(mape)), float(np.linalg.norm(weights * errors / mape)))

    @cached_property
    def n_fitted(self) -> int:
        """How many of the largest sizes give the slope. It is never fitted across a turn."""
        n_sizes = len(self.sizes)
        if self._slope_over(n_sizes - 2, n_sizes).rises:
            return 2
        start = n_sizes - 2
        while start > 0:
            is_long = self.sizes[-1] >= LEAST_SPAN * self.sizes[start]
            is_enough = is_long and n_sizes - start >= _N_FITTED
            is_peak = self.mape[start - 1] == 0 or self._slope_over(start - 1, start + 1).rises
            if is_enough or is_peak:
                break
            start -= 1
        return n_sizes - start

    @cached_property
    def slope(self) -> Slope:
        return self._slope_over(len(self.sizes) - self.n_fitted, len(self.sizes))

    @property
    def is_narrow(self) -> bool:
        """Whether the sizes tried are too close together to show a slope."""
        return bool(self.sizes[-1] < LEAST_SPAN * self.sizes[0])

    @property
    def steepens(self) -> bool:
        """Whether the slope is taken to tend to STEEPEST."""
        is_early = self.is_held_back or self.slope.rises or np.isnan(self.slope.value)
        return self.is_regression and not is_early

    @property
    def turns_later(self) -> bool:
        """Whether the slope will tend to STEEPEST, but nothing says from what size."""
        return self.is_regression and not self.steepens

    @property
    def falls(self) -> bool:
        """Whether MAPE is known to fall beyond the sizes tried."""
        return self.slope.falls or self.steepens

    @property
    def peaks_later(self) -> bool:
        """Whether MAPE has yet to start falling, so that only the band's edges are extrapolated."""
        return self.turns_later and not self.falls

    @property
    def furthest(self) -> int:
        return FURTHEST * int(self.sizes[-1])

    def at(self, sizes: Array) -> Band:
        """MAPE at sizes from the smallest tried upwards.

        All pairs come from one data set, so more of them cannot remove its own sampling error. A
        spread that is measured on k units is uncertain by about 1/√k of itself.
        """
        logs, tried = np.log(sizes), np.log(self.sizes)
        if self.mape.all():
            level = np.exp(np.interp(logs, tried, np.log(self.mape)))
        else:
            level = np.interp(logs, tried, self.mape)
        relative_errors = self.errors / np.where(self.mape > 0, self.mape, np.inf)
        of_level = _Z * np.sqrt(np.interp(logs, tried, relative_errors) ** 2 + 1 / self.n_units)
        change = self._change(np.maximum(logs - tried[-1], 0))
        middle = level * np.exp(change.middle)
        below = np.hypot(of_level, change.middle - change.lower)
        above = np.hypot(of_level, change.upper - change.middle)
        return Band(middle, middle * np.exp(-below), middle * np.exp(above))

    def _change(self, beyond: Array) -> Band:
        """How log MAPE changes over so much log size past the largest size."""
        measured, error = self.slope
        if np.isnan(measured):
            return Band(0 * beyond, 0 * beyond, 0 * beyond)
        # A rise within Monte Carlo error is not carried on.
        flat = np.inf if self.slope.rises else 0
        slope = np.clip(measured, STEEPEST, flat)
        doubt = _Z * np.hypot(error, _BEND)
        steepest = max(slope - doubt, min(measured, STEEPEST) - _Z * error)
        if self.is_regression:
            steepest = min(steepest, STEEPEST)
        if self.is_wide:
            steepest = min(steepest, _STEEPEST_IF_WIDE)
        flattest = np.clip(measured + doubt, STEEPEST, flat)
        if not self.steepens:
            return Band(slope * beyond, steepest * beyond, flattest * beyond)
        trust = _SPREAD_OF_REGRESSIONS**2 / (_SPREAD_OF_REGRESSIONS**2 + error**2)
        gap, rate = trust * (slope - STEEPEST), np.log(2) / np.log(HALF_LIFE)
        middle = STEEPEST * beyond + gap * (1 - np.exp(-rate * beyond)) / rate
        # The band still allows for a curve that does not steepen.
        return Band(middle, steepest * beyond, flattest * beyond)

    def sizes_for(self, target: float) -> Band:
        """From what size each edge of the band, and its middle, stays within the target.

        It is 0 for one that does so throughout, and infinity for one that never does.
        """
        grid = np.union1d(np.geomspace(self.sizes[0], self.furthest, _N_STEPS), self.sizes)
        crossings = [_last_crossing(grid, line, target) for line in self.at(grid)]
        return Band(*map(np.array, crossings))


def _last_crossing(sizes: Array, mape: Array, target: float) -> float:
    too_high = np.flatnonzero(mape > target * (1 + 1e-12))  # a logarithm and back may round
    if not len(too_high):
        return 0.0
    last = too_high[-1]
    if last == len(sizes) - 1:
        return np.inf
    ends = [last + 1, last]
    return float(np.round(np.interp(target, mape[ends], sizes[ends])))
