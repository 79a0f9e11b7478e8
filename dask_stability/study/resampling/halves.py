"""Subsets of the rows, with no copies: an audit's half-samples, and a curve's disjoint pairs."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from dask_stability.errors import InputError, RefitError
from dask_stability.study.plan import ORIGINAL, Array, Cell
from dask_stability.study.resampling import scheme_name
from dask_stability.study.resampling.base import N_TRIALS, Draw, Resampler, RowResampler, Stacked
from dask_stability.study.resampling.bootstrap import Strata
from dask_stability.study.resampling.seeds import pair_stream

_MOST_DEALS = 100  # of one pair. At any size that is allowed, most deals succeed
LEAST_UNITS = 4  # so that a half-sample has two


@dataclass(frozen=True, kw_only=True)
class Half:
    """The key of a half's draw."""

    size: int
    refit: int
    n_redeals: int  # deals of its pair that were discarded
    held_out: Array = field(compare=False)  # by row, whether it is in neither half


class _Pair(NamedTuple):
    halves: list[Array]
    held_out: Array
    n_redeals: int


class Units:
    """What is dealt: the rows, or whole clusters.

    ``codes`` are the rows' classes, if any, and ``event`` is the code of one that the user named.
    """

    def __init__(
        self,
        *,
        n_rows: int,
        clusters: Array | None,
        strata: Array | None,
        codes: Array | None,
        event: int | None = None,
    ) -> None:
        self.n_rows, self.are_clusters, self.event = n_rows, clusters is not None, event
        self.of_rows = np.arange(n_rows) if clusters is None else clusters
        self.lengths = np.bincount(self.of_rows)
        self.count = len(self.lengths)
        self.strata = None if strata is None else Strata(strata, clusters).of_units
        self._members = np.argsort(self.of_rows, kind="stable")
        self._starts = np.cumsum(self.lengths) - self.lengths
        if codes is not None and codes.ndim > 1:
            codes = np.unique(codes, axis=0, return_inverse=True)[1].ravel()
        self.codes = codes

    def scheme_name(self, prefix: str) -> str:
        return scheme_name(
            prefix, has_clusters=self.are_clusters, has_strata=self.strata is not None
        )

    def rows(self, units: Array) -> Array:
        if not self.are_clusters:
            return units
        lengths = self.lengths[units]
        shifts = np.repeat(self._starts[units] - (np.cumsum(lengths) - lengths), lengths)
        return self._members[shifts + np.arange(len(shifts))]

    @property
    def effective_count(self) -> float:
        """The number of equal units whose mean over rows would be as precise."""
        shares = self.lengths / self.n_rows
        return float(1 / np.sum(shares**2))

    def n_of_rarer_class(self) -> int | None:
        """The units that hold anything but the commonest class; or the event, if that is fewer."""
        if self.codes is None:
            return None
        if self.event is None:
            return self._n_beside_commonest(self.codes)
        is_event = (self.codes == self.event).astype(np.int64)
        return self._n_beside_commonest(is_event)

    def _n_beside_commonest(self, codes: Array) -> int:
        ordered = codes[self._members]
        least = np.minimum.reduceat(ordered, self._starts)
        most = np.maximum.reduceat(ordered, self._starts)
        n_filled_by_class = np.bincount(least[least == most], minlength=1)
        return self.count - int(n_filled_by_class.max())

    def deal(self, size: int, random: np.random.Generator) -> list[Array]:
        """The rows of two disjoint halves, in a random order. Each has ``size`` on average.

        The number of clusters is set before they are drawn. Filling a half up to ``size`` rows
        would favour large clusters.
        """
        n_each, remainder = divmod(size * self.count, self.n_rows)
        if random.integers(self.n_rows) < remainder:
            n_each += 1
        n_each = min(n_each, self.count // 2)
        if self.strata is None:
            both = random.choice(self.count, 2 * n_each, replace=False)
            return [self.rows(both[:n_each]), self.rows(both[n_each:])]
        # Evenly spaced couples give each half its share of every stratum, rounded alike for both.
        couples = _couples(self.strata, random)
        steps = random.integers(len(couples)) + len(couples) * np.arange(n_each)
        dealt = random.permuted(couples[steps // n_each], axis=1)
        return [self.rows(random.permutation(half)) for half in dealt.T]

    def has_one_class(self, rows: Array) -> bool:
        return self.codes is not None and not np.ptp(self.codes[rows])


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

    def __init__(self, *, units: Units, count: int, seed: int, codes: Array | None) -> None:
        if units.count < LEAST_UNITS:
            raise InputError(
                f"Half-samples need at least {LEAST_UNITS} "
                f"{'groups' if units.are_clusters else 'rows'}; got {units.count}."
            )
        self.units, self.seed, self.name = units, seed, units.scheme_name("half-samples of ")
        may_lack_class = codes is not None and codes.max() > 1
        super().__init__(units.n_rows, max(count, N_TRIALS), codes if may_lack_class else None)

    def rows(self, refit: int) -> Array:
        return self._draw(refit)[0]

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        drawn, counts = self._counted(refits)
        draws = (
            Draw(refit, rows, own, key=refit if refit == ORIGINAL else (self.name, refit))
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
            half, _ = self.units.deal(size, random)
            if not self.units.has_one_class(half):
                return half, n_rejected
        raise RefitError(f"none of {_MOST_DEALS} half-samples held two classes")


class Halves(Resampler):
    """Refits 2i and 2i + 1 of a size are a pair. A pair with a one-class half is dealt again."""

    def __init__(self, *, units: Units, sizes: Sequence[int], seed: int) -> None:
        self.units, self.sizes, self.seed = units, sizes, seed
        self.name = units.scheme_name("halves of ")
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

    def _pair(self, size: int, pair: int) -> _Pair:
        random = pair_stream(self.seed, size, pair)
        for n_redeals in range(_MOST_DEALS):
            halves = self.units.deal(size, random)
            if not any(map(self.units.has_one_class, halves)):
                held_out = np.ones(self.units.n_rows, bool)
                held_out[np.concatenate(halves)] = False
                return _Pair(halves, held_out, n_redeals)
        raise RefitError(f"none of {_MOST_DEALS} deals gave both halves two classes")
