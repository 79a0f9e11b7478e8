"""A run's data, with whatever its fits can share computed once per process."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

from dask_stability.study.follow_up import FollowUp, Horizon
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table, is_polars

T = TypeVar("T")
_LARGE_SIZE = 2**23  # values: 64 MB of floats


class Memo:
    """Called with a key and ``build``, returns ``build()``, computed once however many ask."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __call__(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._values:
            with self._lock:
                if key not in self._values:
                    self._values[key] = build()
        value: T = self._values[key]
        return value


@dataclass
class Sample:
    """Training rows, and the tables at which each fit predicts."""

    X: Table
    y: Table  # as the user gave it
    points: tuple[Table, ...]
    target: Array | None  # y as floats or class codes; None if it is neither
    classes: Array | None
    weights: Array | None = None
    horizon: Horizon | None = None  # if y is censored, when the risk of the event is wanted
    follow_up: FollowUp | None = None
    recorded: frozenset[str] = frozenset()  # the fitted attributes that a kernel must give
    shared: Memo = field(default_factory=Memo, repr=False)  # what this process's fits share

    def __reduce__(self) -> tuple[Any, ...]:
        tables = self.X, self.y, self.points
        outcomes = self.target, self.classes, self.weights, self.horizon, self.follow_up
        return Sample, (*tables, *outcomes, self.recorded)

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0])

    @property
    def predicts_at_training_rows(self) -> bool:
        """Whether they are the first table of points. Any test sets follow them."""
        return self.points[0] is self.X

    @property
    def has_polars(self) -> bool:
        """Whether any table is Polars, so that only a replay can vouch for a store's refits.

        Fingerprints are of the pandas form, which loses differences that a model may see, such as
        that between null and NaN.
        """
        return any(map(is_polars, (self.X, self.y, *self.points)))

    @property
    def is_large(self) -> bool:
        """Whether a copy of X is worth some trouble to avoid."""
        return prod(self.X.shape) > _LARGE_SIZE
