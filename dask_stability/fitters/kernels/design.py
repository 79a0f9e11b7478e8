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
from dask_stability.plan import Array

_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Moments:
    """Weighted means and centred cross-products of the columns, with the outcome last."""

    total: float
    mean: Array
    scatter: Array


class Design:
    """Columns shifted to mean zero, so that moments about any draw's mean lose no digits."""

    def __init__(self, sample: Sample) -> None:
        dense = sample.dense()
        assert dense is not None and sample.target is not None
        self.sample = sample
        table = np.column_stack([dense[0], sample.target])
        self.shift = table.mean(axis=0)
        self.table = table - self.shift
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
        weights = self.weights(draw)
        rows = np.flatnonzero(weights > 0)
        table, roots = self.table.take(rows, axis=0), np.sqrt(weights[rows])
        if draw.columns is not None:
            table = table.take(np.append(draw.columns, -1), axis=1)
        table *= roots[:, None]
        total = float(roots @ roots)
        mean = roots @ table / total
        return Moments(total, mean, table.T @ table - total * np.outer(mean, mean))


def scaler_variances(variances: Array, second_moments: Array) -> Array:
    """What ``StandardScaler`` divides by, squared: it leaves a constant column alone."""
    return np.where(variances > 1e-10 * second_moments, variances, 1.0)
