"""A run's data, with whatever its fits can share computed once per process."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy import sparse

from dask_stability.errors import RefitError
from dask_stability.plan import Array
from dask_stability.tables import Table

T = TypeVar("T")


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

    def class_codes(self, labels: Any) -> Array:
        """Return the position of each label among the training classes."""
        assert self.classes is not None
        labels = np.asarray(labels)
        if self.classes.dtype == bool and np.isin(labels, [0, 1]).all():  # as XGBoost returns them
            labels = labels.astype(bool)
        codes = pd.Index(self.classes).get_indexer(pd.Index(labels.ravel()))
        if codes.min() < 0:
            stranger = labels.ravel()[codes.argmin()]
            raise RefitError(
                f"it predicted {stranger!r}, which is not a class of the training data"
            )
        return np.asarray(codes).reshape(labels.shape)

    def aligned_probabilities(self, model: Any, probabilities: Any) -> Array:
        """Give every training class its column; one that the model never saw gets 0."""
        assert self.classes is not None
        given = np.asarray(probabilities, np.float64)
        seen = getattr(model, "classes_", self.classes)
        if given.ndim != 2 or given.shape[1] != len(seen):
            raise RefitError(
                f"predict_proba gave shape {given.shape} for {len(seen)} classes, and the model's "
                "classes_ does not say which column is which"
            )
        aligned = np.zeros((len(given), len(self.classes)))
        aligned[:, self.class_codes(seen)] = given
        return aligned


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


def finite_numbers(predictions: Any) -> Array:
    """Return predictions as floats, one row per point; a single column becomes a vector."""
    try:
        values = np.asarray(predictions, np.float64)
    except (TypeError, ValueError):
        raise RefitError(
            "its predictions are not an array of numbers; for class labels pass task='categorical'"
        ) from None
    check_finite(values)
    return values[:, 0] if values.shape[1:] == (1,) else values


def check_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise RefitError(f"it predicted NaN or infinity ({np.sum(~np.isfinite(values))} values)")
