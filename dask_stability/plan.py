"""The frozen description of a run, and the messages that pass between its layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: The index, in place of a refit's or a block's, of the fit on all rows.
ORIGINAL = -1

#: The engine that calls the estimator's own ``fit``.
OWN_FIT = "sklearn"

#: The kernel that drives SciPy's L-BFGS-B from Python, and so holds the GIL as ``fit`` may.
LBFGS = "logistic-lbfgs"

#: What an audit compares between refits.
NUMERIC, PROBABILITIES, LABELS = "numeric_prediction", "probability_vector", "class_label"


@dataclass(frozen=True)
class Field:
    """One array that each fit yields. If it has dimensions, it is chunked along the first."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    per_refit: bool = True

    @classmethod
    def of(cls, value: Array, *dims: str, per_refit: bool = True) -> "Field":
        """Describe arrays like ``value``; names beyond its last axis are dropped."""
        return cls(dims[: value.ndim], value.shape, value.dtype.name, per_refit)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def fill(self) -> float:
        """What stands where no fit has written."""
        return {"f": np.nan, "i": -1}.get(np.dtype(self.dtype).kind, 0)


class Label(NamedTuple):
    """An array known before any fit: an index, the outcomes, the classes."""

    dims: tuple[str, ...]
    values: Array


@dataclass(frozen=True)
class Candidate:
    """One cell of the grid."""

    key: str  # finds this cell again in a store whose grid has grown
    params: dict[str, str]  # each value as Python spells it
    model: dict[str, str]  # the fingerprint of the whole estimator
    title: str


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run's numbers, apart from how many refits are wanted."""

    kind: str
    seed: int
    inputs: dict[str, dict[str, str]]  # fingerprints, by the argument's name
    candidates: tuple[Candidate, ...]
    has_grid: bool
    n_splits: int | None
    labels: dict[str, Label]
    attrs: dict[str, Any]
    user_modules: frozenset[str]  # where code lives that a fingerprint cannot see into
    #: What the caller says about the run that changes no refit. The latest word stands.
    remarks: dict[str, Any] = field(default_factory=dict)


class Block(NamedTuple):
    """Consecutive refits of one candidate on one split: a task's work and a chunk's rows."""

    candidate: int
    split: int
    number: int


@dataclass
class Record:
    """What became of the first ``count`` refits of a block. Positions count from its start."""

    count: int = 0
    notes: list[dict[str, int]] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    warnings: dict[str, list[int]] = field(default_factory=dict)
    checksums: dict[str, list[int]] = field(default_factory=dict)

    def head(self, count: int) -> "Record":
        """The same record, cut to its first ``count`` refits."""
        warned = {text: [i for i in at if i < count] for text, at in self.warnings.items()}
        return Record(
            count,
            self.notes[:count],
            {i: cause for i, cause in self.failures.items() if i < count},
            {text: at for text, at in warned.items() if at},
        )


@dataclass
class Pilot:
    """What one trial fit of a candidate shows."""

    engine: str
    own_seconds: float  # sizes tasks, and never touches a result
    fields: dict[str, Field]
    original: dict[str, Array]

    @property
    def seconds(self) -> float:
        """The time to expect of one refit."""
        return self.own_seconds / {OWN_FIT: 1, LBFGS: 4}.get(self.engine, 12)  # typical gains


class Job(Protocol):
    """The data and models of a run: all that a worker needs, sent to it once."""

    def pilot(self, candidate: int, engine: str, threads: int) -> Pilot:
        """Fit once with the estimator itself, and choose the engine for the refits."""

    def refit(self, candidate: int, split: int, index: int) -> Mapping[str, Array]:
        """Return one refit's value of every per-refit field, from the estimator's own ``fit``."""

    def refit_together(
        self, candidate: int, split: int, indices: Sequence[int], engine: str
    ) -> tuple[list[int], Mapping[str, Array]]:
        """Return the indices that the kernel accepts, and their values stacked by field."""

    def longest_run(self) -> int:
        """Return how many refits ``refit_together`` may be given."""

    def notes(self, index: int) -> dict[str, int]:
        """Return small counts about a refit's resample, known even if its fit fails."""
