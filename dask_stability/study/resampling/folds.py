"""Folds: fits that each leave some rows out, on which the whole model is then scored."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import Array, Cell
from dask_stability.study.resampling.base import Draw, RowResampler
from dask_stability.study.resampling.units import Units

UNTESTED = -1  # in place of a row's fold
_N_LEVELS = 4  # into which a quantity is cut, so that every fold gets its share of each
_STREAM = 0, 0, 0  # longer than the key of a refit or of a pair, so that their streams never meet


def into_repeats(tested: Iterable[Array], n_rows: int) -> Array:
    """By repeat and row, the fold that tests it. ``tested`` are the rows of each fold.

    A repeat lasts until a fold tests a row again.
    """
    repeats = list[Array]()
    for fold, rows in enumerate(tested):
        if not repeats or (repeats[-1][rows] != UNTESTED).any():
            repeats.append(np.full(n_rows, UNTESTED, np.int16))
        repeats[-1][rows] = fold
    return np.array(repeats)


class Folds(RowResampler):
    """``fold_of`` is as `into_repeats` gives it.

    A fold is fitted to all the rows that it does not test, unless it has its own in ``training``.
    """

    def __init__(self, fold_of: Array, training: Sequence[Array] = ()) -> None:
        self.fold_of, self.training, self.count = fold_of, training, int(fold_of.max()) + 1
        super().__init__(fold_of.shape[1], n_refits=self.count, codes=None)

    @classmethod
    def dealt(
        cls, units: Units, balanced_by: Array | None, *, n_folds: int, n_repeats: int, seed: int
    ) -> Self:
        """Deal whole units in turn, so that the folds are alike in outcomes and in strata.

        The folds' models then agree in level. Otherwise their pooled predictions would rank the
        rows worse than any of the models does.
        """
        keys = [] if units.strata is None else [units.strata.of_units]
        keys += [] if balanced_by is None else [_levels(units, balanced_by)]
        random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=_STREAM))
        fold_of = np.empty((n_repeats, units.count), np.int16)
        for repeat in range(n_repeats):
            order = np.lexsort([random.permutation(units.count), *keys])
            fold_of[repeat, order] = repeat * n_folds + np.arange(units.count) % n_folds
        return cls(fold_of[:, units.of_rows])

    def imbalance(self, values: Array) -> float:
        """How far the other folds' mean goes against a row's own value: a share of its variance.

        Scoring the folds together costs about this much of the variance that a model explains.
        """
        if values.dtype.kind != "f":
            values = values != np.bincount(values).argmax()
        centred, folds = values - values.mean(), self.fold_of[0]
        of_others = -np.bincount(folds, centred) / (len(folds) - np.bincount(folds))
        return float(-(centred @ of_others[folds]) / (centred @ centred or 1))

    @property
    def key(self) -> str:
        """Equal only for the same folds."""
        return digest(
            [digest(rows.astype("<i8", order="C")) for rows in (self.fold_of, *self.training)]
        )

    def is_tested(self, fold: int) -> Array:
        return np.asarray((self.fold_of == fold).any(axis=0))

    def rows(self, refit: int) -> Array:
        return self.training[refit] if self.training else np.flatnonzero(~self.is_tested(refit))

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        draws = super().draws(cell, refits)
        return [draw._replace(stands_for=self.n_rows / len(draw.rows)) for draw in draws]


def _levels(units: Units, values: Array) -> Array:
    """Each unit's class, if ``values`` are its rows' classes; or else its quantile's."""
    if values.dtype.kind != "f":
        if not units.are_clusters:
            return values
        values = values != np.bincount(values).argmax()
    means = np.bincount(units.of_rows, values) / units.lengths
    # The least is an edge too, so that units without a rare event are a level of their own.
    edges = np.quantile(means, np.arange(_N_LEVELS) / _N_LEVELS)
    return np.asarray(edges.searchsorted(means))
