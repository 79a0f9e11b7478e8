"""What every step of a pipeline's preparation does."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import require_defaults
from dask_stability.kernels.features import Column, Features
from dask_stability.study.plan import Array


class Step(ABC):
    """Stands in for one transformer.

    It raises `Unsupported` wherever the transformer would warn or fail, so that it does.
    """

    known: ClassVar[tuple[str, ...]] = ()  # the parameters that may be set

    def __init__(self, transformer: Any) -> None:
        require_defaults(transformer, *self.known)
        self.transformer = transformer

    @abstractmethod
    def fit(self, features: Features, counts: Array) -> Features:
        """Learn from the training rows, each taken ``counts`` times, and transform every row."""

    def refusal(self, reason: str) -> Unsupported:
        return Unsupported(f"{type(self.transformer).__name__} {reason}")

    def require_dense(self, features: Features) -> None:
        if features.is_sparse:
            raise self.refusal("is given a sparse table")

    def require_numbers(self, features: Features) -> None:
        if features.has_categories:
            raise self.refusal("is given text or categories")
        if features.is_float32:
            raise self.refusal("works in float32 on this table")


def quantiles(column: Column, totals: Array, shares: Array) -> Array:
    """NumPy's default quantiles of a draw, to the bit. ``totals`` must hold more than gaps."""
    ends = np.cumsum(totals[:-1])
    places = (ends[-1] - 1) * shares
    below = np.floor(places)
    low, high = (_at(column, ends, at) for at in (below, np.minimum(below + 1, ends[-1] - 1)))
    part = places - below
    return np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))


def median(column: Column, totals: Array) -> float:
    """It rounds otherwise than the middle quantile does."""
    ends = np.cumsum(totals[:-1])
    low, high = _at(column, ends, np.array([(ends[-1] - 1) // 2, ends[-1] // 2]))
    return float(low + high) / 2


def _at(column: Column, ends: Array, places: Array) -> Array:
    """The values at these places in the sorted draw."""
    return column.levels.values[ends.searchsorted(places, side="right")]
