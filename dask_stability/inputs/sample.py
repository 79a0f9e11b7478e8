"""A run's data, with whatever its fits can share computed once per process."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from dask_stability.inputs.tables import Table
from dask_stability.plan import Array

T = TypeVar("T")
_LARGE_SIZE = 2**23  # values: 64 MB of floats


@dataclass
class Sample:
    """Training rows, and the tables at which each fit predicts."""

    X: Table
    y: Table  # as the user gave it
    points: tuple[Table, ...]
    target: Array | None  # y as floats or class codes; None if it is neither
    classes: Array | None
    weights: Array | None = None
    _shared: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    _lock: Any = field(default_factory=threading.RLock, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sample, (self.X, self.y, self.points, self.target, self.classes, self.weights)

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0])

    @property
    def predicts_at_training_rows(self) -> bool:
        return len(self.points) == 1 and self.points[0] is self.X

    @property
    def is_large(self) -> bool:
        """Whether a copy of X is worth some trouble to avoid."""
        return prod(self.X.shape) > _LARGE_SIZE

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """Return ``build()``, computed once in this process however many threads ask."""
        if key not in self._shared:
            with self._lock:
                if key not in self._shared:
                    self._shared[key] = build()
        value: T = self._shared[key]
        return value

    def dense(self) -> tuple[Array, Array] | None:
        """The training rows and all points as finite float matrices, or None if they are not."""
        return self.shared("dense", self._dense)

    def _dense(self) -> tuple[Array, Array] | None:
        X = _finite_matrix(self.X)
        points = [X if table is self.X else _finite_matrix(table) for table in self.points]
        found = [matrix for matrix in points if matrix is not None]
        if X is None or len(found) < len(points):
            return None
        return X, found[0] if len(found) == 1 else np.vstack(found)


def _finite_matrix(table: Table) -> Array | None:
    if sparse.issparse(table) or table.ndim != 2:
        return None
    dtypes = table.dtypes if isinstance(table, pd.DataFrame) else [table.dtype]
    if not all(dtype.kind in "biuf" for dtype in dtypes):
        return None
    if isinstance(table, pd.DataFrame):
        table = table.to_numpy(np.float64, na_value=np.nan)
    matrix = np.ascontiguousarray(table, np.float64)
    return matrix if np.isfinite(matrix).all() else None
