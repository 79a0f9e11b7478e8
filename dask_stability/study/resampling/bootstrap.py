"""The bootstrap, of rows or of whole clusters."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from dask_stability.errors import InputError
from dask_stability.study.plan import ORIGINAL, Array
from dask_stability.study.resampling.base import N_TRIALS, SEED_LIMIT, RowResampler, legacy_stream
from dask_stability.study.resampling.units import Units

_FEW_SEEDS = 500  # NumPy checks these in milliseconds, which is not worth importing Numba for
_MOST_SEEDS = 1024  # at once, so that their first rows take 2 MB
_ALL = sys.maxsize
_FIRST_ROWS = 256  # of a draw: unless a class is very rare, they show that it holds two
#: One-class draws are made again up to the larger of these, so that a hopeless run ends.
_LEAST_REDRAWS, _REDRAWS_PER_REFIT = 100, 10


class Bootstrap(RowResampler):
    """Rows, or whole clusters, drawn with replacement; the streams are stable-cart's."""

    def __init__(self, *, units: Units, count: int, seed: int) -> None:
        """A draw that holds only one class is made again."""
        self.units, self.n_rows = units, units.n_rows
        self.is_plain = not (units.are_clusters or units.strata)
        stream = np.random.default_rng(seed)
        if units.codes is None:
            self.seeds = stream.integers(SEED_LIMIT, size=max(count, N_TRIALS))
            self.rejections = np.zeros(len(self.seeds), np.int64)
        else:
            self.seeds, self.rejections = self._mixed_seeds(stream, count, units.codes)
        super().__init__(units.n_rows, n_refits=len(self.seeds), codes=units.codes_to_check)

    def rows(self, refit: int) -> Array:
        return self._draw(int(self.seeds[refit]))

    def notes(self, refit: int) -> dict[str, int]:
        n_rejected = int(self.rejections[refit])  # just before this refit's draw
        return ({"rejections": n_rejected} if n_rejected else {}) | super().notes(refit)

    def _counted(self, refits: Sequence[int]) -> tuple[Iterable[Array], Array]:
        # One draw is not worth importing Numba for.
        if not self.is_plain or len(refits) == 1 or ORIGINAL in refits:
            return super()._counted(refits)
        from dask_stability.study.resampling import twister  # on demand: Numba is slow to import

        rows = twister.integers(self.seeds[list(refits)], limit=self.n_rows, size=self.n_rows)
        return rows, twister.counts(rows, self.n_rows)

    def _draw(self, seed: int, first: int = _ALL) -> Array:
        """The rows of a resample; or only those of its ``first`` rows or clusters."""
        if self.is_plain:
            return legacy_stream(seed).randint(0, self.n_rows, min(first, self.n_rows))
        units = self.units
        if units.strata:
            return units.rows(units.strata.draw(seed)[:first])
        return units.rows(
            np.random.default_rng(seed).integers(0, units.count, min(first, units.count))
        )

    def _are_mixed(self, seeds: Array, classes: Array) -> Array:
        def holds_two(rows: Array) -> Array:
            return np.asarray(np.ptp(classes[rows], axis=-1) > 0)

        # A draw's first rows nearly always settle it, so the driver seldom makes a whole one.
        if self.is_plain and len(seeds) > _FEW_SEEDS:
            from dask_stability.study.resampling import twister

            size = min(_FIRST_ROWS, self.n_rows)
            are_mixed = holds_two(twister.integers(seeds, limit=self.n_rows, size=size))
        else:
            are_mixed = np.array([holds_two(self._draw(int(s), _FIRST_ROWS)) for s in seeds])
        for i in np.flatnonzero(~are_mixed):
            are_mixed[i] = holds_two(self._draw(int(seeds[i])))
        return are_mixed

    def _mixed_seeds(
        self, stream: np.random.Generator, count: int, classes: Array
    ) -> tuple[Array, Array]:
        """The seeds whose draws hold two classes, and how many were rejected before each."""
        limit = count + max(_LEAST_REDRAWS, _REDRAWS_PER_REFIT * count)
        seeds = stream.integers(SEED_LIMIT, size=limit)
        are_mixed, wanted = np.zeros(limit, bool), max(count, N_TRIALS)
        accepted = n_tried = 0
        while accepted < wanted and n_tried < limit:
            tried = slice(n_tried, min(n_tried + wanted - accepted, n_tried + _MOST_SEEDS, limit))
            are_mixed[tried] = self._are_mixed(seeds[tried], classes)
            accepted, n_tried = accepted + int(are_mixed[tried].sum()), tried.stop
        if accepted >= count:
            return seeds[are_mixed], np.diff(np.flatnonzero(are_mixed), prepend=-1) - 1
        raise InputError(
            f"Only {accepted} of {limit} resamples held two classes, and {count} are needed. "
            "The outcome needs more rows, or more groups, of its rarer class."
        )
