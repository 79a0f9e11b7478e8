"""Subsets of the rows, with no copies: an audit's half-samples, and a curve's disjoint pairs."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from dask_stability.errors import InputError, RefitError
from dask_stability.study.plan import ORIGINAL, Array, Cell
from dask_stability.study.resampling.base import (
    N_TRIALS,
    Draw,
    Resampler,
    RowResampler,
    Stacked,
    pair_stream,
)
from dask_stability.study.resampling.units import Units

_MOST_DEALS = 100  # of one pair. At any size that is allowed, most deals succeed
LEAST_UNITS = 4  # so that a half-sample has two


@dataclass(frozen=True, kw_only=True)
class Half:
    """The key of a half's draw."""

    size: int
    refit: int
    n_redeals: int  # deals of its pair that were discarded
    held_out: Array = field(compare=False)  # by row, whether it is in neither half


def _deal(units: Units, size: int, random: np.random.Generator) -> list[Array]:
    """The rows of two disjoint halves, in a random order. Each has ``size`` on average.

    The number of clusters is set before they are drawn. Filling a half up to ``size`` rows
    would favour large clusters.
    """
    n_each, remainder = divmod(size * units.count, units.n_rows)
    if random.integers(units.n_rows) < remainder:
        n_each += 1
    n_each = min(n_each, units.count // 2)
    if units.strata is None:
        both = random.choice(units.count, 2 * n_each, replace=False)
        return [units.rows(both[:n_each]), units.rows(both[n_each:])]
    # Evenly spaced couples give each half its share of every stratum, rounded alike for both.
    couples = _couples(units.strata.of_units, random)
    steps = random.integers(len(couples)) + len(couples) * np.arange(n_each)
    dealt = random.permuted(couples[steps // n_each], axis=1)
    return [units.rows(random.permutation(half)) for half in dealt.T]


def _couples(strata: Array, random: np.random.Generator) -> Array:
    """Random couples of units, in order of stratum; then couples of the strata's odd units."""
    shuffled = random.permutation(len(strata))
    shuffled = shuffled[len(strata) % 2 :]  # any one unit is left out of an odd number
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    sizes = np.bincount(strata[shuffled])
    last_of_odd = np.cumsum(sizes)[sizes % 2 == 1] - 1
    odd_units = random.permutation(by_stratum[last_of_odd])
    return np.concatenate([np.delete(by_stratum, last_of_odd), odd_units]).reshape(-1, 2)


class HalfSamples(RowResampler):
    """Half of the rows or clusters, drawn without replacement; a one-class half is drawn again.

    About their mean, smooth fits to m of n rows have the variance of fits to fresh samples of n
    rows, times n/m - 1. That factor is 1 for a half.
    """

    def __init__(self, *, units: Units, count: int, seed: int) -> None:
        if units.count < LEAST_UNITS:
            raise InputError(
                f"Half-samples need at least {LEAST_UNITS} "
                f"{'groups' if units.are_clusters else 'rows'}; got {units.count}."
            )
        self.units, self.seed = units, seed
        super().__init__(units.n_rows, max(count, N_TRIALS), units.codes_to_check)

    def rows(self, refit: int) -> Array:
        return self._draw(refit)[0]

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        drawn, counts = self._counted(refits)
        draws = (
            Draw(refit, rows, own, key=refit if refit == ORIGINAL else ("half", refit))
            for refit, rows, own in zip(refits, drawn, counts, strict=True)
        )
        return Stacked((d._replace(stands_for=self.n_rows / len(d.rows)) for d in draws), counts)

    def notes(self, refit: int) -> dict[str, int]:
        n_rejected = self._draw(refit)[1]
        return ({"rejections": n_rejected} if n_rejected else {}) | super().notes(refit)

    def _draw(self, refit: int) -> tuple[Array, int]:
        """The rows, and how many draws were discarded before them."""
        size = self.n_rows // 2
        random = pair_stream(self.seed, size, refit)
        for n_rejected in range(_MOST_DEALS):
            half, _ = _deal(self.units, size, random)
            if not self.units.has_one_class(half):
                return half, n_rejected
        raise RefitError(f"none of {_MOST_DEALS} half-samples held two classes")


class Halves(Resampler):
    """Refits 2i and 2i + 1 of a size are a pair. A pair with a one-class half is dealt again."""

    def __init__(self, *, units: Units, sizes: Sequence[int], seed: int) -> None:
        self.units, self.sizes, self.seed = units, sizes, seed
        self.trials = range(N_TRIALS)

    def with_trials_from(self, refit: int) -> Self:
        later = copy(self)
        later.trials = range(refit, refit + N_TRIALS)
        return later

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        size = self.sizes[cell[1]]
        pairs = {pair: self._pair(size, pair) for pair in {refit // 2 for refit in refits}}
        counts, draws = np.zeros((len(refits), self.units.n_rows), np.int64), []
        for refit, own_counts in zip(refits, counts, strict=True):
            halves, held_out, n_redeals = pairs[refit // 2]
            rows = halves[refit % 2]
            own_counts[rows] = 1
            key = Half(size=size, refit=refit, n_redeals=n_redeals, held_out=held_out)
            draws.append(Draw(refit, rows, own_counts, key))
        return Stacked(draws, counts)

    def _pair(self, size: int, pair: int) -> tuple[list[Array], Array, int]:
        """The rows of both halves, a mask of those in neither, and the deals discarded."""
        random = pair_stream(self.seed, size, pair)
        for n_redeals in range(_MOST_DEALS):
            halves = _deal(self.units, size, random)
            if not any(map(self.units.has_one_class, halves)):
                held_out = np.ones(self.units.n_rows, bool)
                held_out[np.concatenate(halves)] = False
                return halves, held_out, n_redeals
        raise RefitError(f"none of {_MOST_DEALS} deals gave both halves two classes")
