"""The centred data that the linear kernels share, and each draw's weighted moments."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dask_stability.fitters.kernels.base import Draw, only_sets
from dask_stability.fitters.sample import Sample
from dask_stability.jit import compiled
from dask_stability.plan import Array

_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Moments:
    """Weighted means and centred cross-products of the columns, with the outcome last."""

    total: float
    mean: Array
    scatter: Array


class Design:
    """Columns shifted by a typical value, so that no draw's moments lose digits to an outlier."""

    def __init__(self, sample: Sample) -> None:
        dense = sample.dense()
        assert dense is not None and sample.target is not None
        self.sample = sample
        table = np.column_stack([dense[0], sample.target])
        self.shift = np.median(table[:: len(table) // 1000 + 1], axis=0)
        self.table = np.ascontiguousarray(table - self.shift)
        self.X, self.y = self.table[:, :-1], self.table[:, -1]
        self.points = np.asfortranarray(dense[1] - self.shift[:-1])
        self._recent: OrderedDict[Any, Moments] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, sample: Sample, scaler: Any) -> "Design | None":
        """None where scikit-learn would work in float32, or weigh rows otherwise in the scaler."""
        dtypes = sample.X.dtypes if isinstance(sample.X, pd.DataFrame) else [sample.X.dtype]
        if all(dtype.itemsize < 8 for dtype in dtypes) and any(d.kind == "f" for d in dtypes):
            return None
        if scaler is not None and (sample.weights is not None or not only_sets(scaler, "copy")):
            return None
        return sample.shared("design", lambda: cls(sample))

    def weights(self, draw: Draw) -> Array:
        counts = draw.counts.astype(np.float64)
        return counts if self.sample.weights is None else counts * self.sample.weights

    @cached_property
    def row_products(self) -> Array:
        """The inner products of the rows, for fits with fewer rows than columns."""
        return np.asarray(self.X @ self.X.T)

    def moments(self, draw: Draw) -> Moments:
        """Return a draw's moments; candidates that differ only in their penalty share them."""
        with self._lock:
            found = self._recent.get(draw.key)
        if found is None:
            found = self._moments(draw)
            with self._lock:
                self._recent[draw.key] = found
                if len(self._recent) * found.scatter.nbytes > _CACHE_BYTES:
                    self._recent.popitem(last=False)
        return found

    def _moments(self, draw: Draw) -> Moments:
        columns = None if draw.columns is None else np.append(draw.columns, self.X.shape[1])
        table = _weighted_rows(self.table, draw.counts, self.sample.weights, columns)
        products = table.T @ table
        total, sums = products[-1, -1], products[-1, :-1]
        return Moments(total, sums / total, products[:-1, :-1] - sums[:, None] * (sums / total))


@compiled
def _weighted_rows(
    table: Array, counts: Array, weights: Array | None, columns: Array | None
) -> Array:
    """The drawn rows, each followed by a 1, times the root of its weight."""
    rows, n_drawn = np.empty(len(counts) + 1, np.uint64), 0
    for row in range(len(counts)):
        rows[n_drawn] = row
        n_drawn += counts[row] > 0
    width = table.shape[1] if columns is None else len(columns)
    out = np.empty((n_drawn, width + 1))
    for i in range(n_drawn):
        root = np.sqrt(counts[rows[i]] * (1.0 if weights is None else weights[rows[i]]))
        source, target = table[rows[i]], out[i]
        for j in range(width):
            target[j] = root * (source[j] if columns is None else source[columns[j]])
        target[width] = root
    return out


def scaler_variances(variances: Array, second_moments: Array) -> Array:
    """What ``StandardScaler`` divides by, squared: it leaves a constant column alone."""
    return np.where(variances > 1e-10 * second_moments, variances, 1.0)
