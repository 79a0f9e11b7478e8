"""The centred data that the linear kernels share, and each draw's weighted cross-products."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from dask_stability.inputs.sample import Sample
from dask_stability.kernels.features import Features
from dask_stability.kernels.products import MOST_NARROW_COLUMNS, cross_products
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw, stacked

_CACHE_BYTES = 64 * 2**20


class Design:
    """Columns shifted by a typical value, so that no draw's moments lose digits to an outlier."""

    def __init__(self, features: Features, sample: Sample) -> None:
        assert sample.target is not None
        self.sample, every_row = sample, features.matrix
        table = np.column_stack([every_row[: sample.n_rows], sample.target, np.ones(sample.n_rows)])
        self.shift = np.median(table[:: len(table) // 1000 + 1, :-1], axis=0)
        table[:, :-1] -= self.shift
        is_narrow = table.shape[1] <= MOST_NARROW_COLUMNS
        self.table = np.asarray(table, order="F" if is_narrow else "C")
        self.X, self.y = self.table[:, :-2], self.table[:, -2]
        self.every_row = np.subtract(every_row, self.shift[:-1], order="F")
        self._recent: OrderedDict[Any, Array] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, features: Features, sample: Sample) -> "Design":
        return features.shared("design", lambda: cls(features, sample))

    def weights(self, draws: Sequence[Draw]) -> Array:
        """What each draw makes each row weigh."""
        counts = stacked(draws, "counts").astype(np.float64)
        return counts if self.sample.weights is None else counts * self.sample.weights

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
            while len(self._recent) * products[0].nbytes > _CACHE_BYTES:
                self._recent.popitem(last=False)
        return products


def has_scaler(estimator: Any) -> bool:
    return isinstance(estimator, Pipeline) and len(estimator) > 1


def scaler_variances(variances: Array, second_moments: Array) -> Array:
    """What ``StandardScaler`` divides by, squared: it leaves a constant column alone."""
    return np.where(variances > 1e-10 * second_moments, variances, 1.0)
