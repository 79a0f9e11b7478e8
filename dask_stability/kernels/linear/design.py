"""The centred data that the linear kernels share, and each draw's weighted cross-products."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dask_stability.kernels.features import Column, Features
from dask_stability.kernels.products import MOST_NARROW_COLUMNS, cross_products, rows_of
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, stacked
from dask_stability.study.sample import Sample

_CACHE_BYTES = 64 * 2**20  # of recent draws' cross-products, which a grid's next cell may want
_ENTRY_BYTES = 300  # what Python spends on a key, an array and their place in the cache
_N_FOR_TYPICAL = 250  # rows, evenly spaced


class Design:
    """Columns shifted by a typical value, so that no draw's moments lose digits to an outlier.

    ``table`` holds the training rows' columns, then y, then a column of ones. ``X`` and ``y`` are
    parts of it, and ``every_row`` is ``X`` followed by any other points.
    """

    def __init__(self, features: Features, sample: Sample) -> None:
        assert sample.target is not None
        self.sample, columns, n_rows = sample, features.columns, sample.n_rows
        outcome = sample.shared(
            "y as a column", lambda: Column(np.asarray(sample.target, np.float64))
        )
        self.shift = np.array([_typical(column, n_rows) for column in (*columns, outcome)])
        is_narrow = len(columns) + 2 <= MOST_NARROW_COLUMNS
        self._all = np.empty((len(columns[0]), len(columns) + 2), order="F" if is_narrow else "C")
        self.every_row, self.table = self._all[:, :-2], self._all[:n_rows]
        if is_narrow:
            for column, shift, out in zip(columns, self.shift[:-1], self.every_row.T, strict=True):
                np.subtract(column.values, shift, out=out)
        else:
            np.subtract(features.matrix, self.shift[:-1], out=self.every_row)
        self.X, self.y = self.table[:, :-2], self.table[:, -2]
        np.subtract(outcome.values, self.shift[-1], out=self.y)
        self._all[n_rows:, -2], self._all[:, -1] = 0.0, 1.0
        if is_narrow:  # for ``cross_products``; it is a copy only if there are other points
            self.table = np.asfortranarray(self.table)
        self._recent: OrderedDict[Any, Array] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, features: Features, sample: Sample) -> "Design":
        return features.shared("design", lambda: cls(features, sample))

    def weights(self, draws: Sequence[Draw]) -> Array:
        """What each draw makes each row weigh."""
        return self.weighted(stacked(draws, "counts"))

    def weighted(self, counts: Array) -> Array:
        weights = self.sample.weights
        return counts.astype(np.float64) if weights is None else counts * weights

    def predict(self, lines: Array, points: slice | Array) -> Array:
        """A line multiplies the columns, y and 1. Each has its own product, and so its own bits."""
        lines = lines.copy()
        lines[..., -1] += self.shift[-1]
        if isinstance(points, slice):
            return np.matvec(self._all[points], lines)
        return np.matvec(rows_of(self.table, points), lines)

    @cached_property
    def row_products(self) -> Array:
        """The inner products of the rows, for fits with fewer rows than columns."""
        return np.asarray(self.X @ self.X.T)

    def products(self, draws: Sequence[Draw], weights: Array) -> Array:
        """Of each draw's columns, the outcome and a column of ones; a grid's cells share them."""
        with self._lock:
            known = [self._recent.get(draw.key) for draw in draws]
        if all(one is not None for one in known):
            return np.array(known)
        if draws[0].columns is None:
            products = cross_products(self.table, weights)
        else:
            tables = (self.table[:, np.r_[draw.columns, -2, -1]] for draw in draws)
            products = np.concatenate(list(map(cross_products, tables, weights[:, None])))
        with self._lock:
            self._recent.update(zip((draw.key for draw in draws), products, strict=True))
            while len(self._recent) * (products[0].nbytes + _ENTRY_BYTES) > _CACHE_BYTES:
                self._recent.popitem(last=False)
        return products


def _typical(column: Column, n_rows: int) -> float:
    """About the median of the training rows. A column that draws share works it out once."""

    def middle() -> float:
        some = column.values[: n_rows : n_rows // _N_FOR_TYPICAL + 1]
        return float(np.partition(some, len(some) // 2)[len(some) // 2])

    return column.shared("design shift", middle)
