"""The frozen description of a run, and the messages that pass between its layers."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: The index, in place of a refit's or a block's, of the fit on all rows.
ORIGINAL = -1

#: Starts the name of what is recorded of the fit on all rows.
OF_ORIGINAL = "original_"

#: Asks for the best engine that fits the very same model.
ANY_ENGINE = "auto"
#: The engine that calls the estimator's own ``fit``.
OWN_FIT = "sklearn"
#: The engine that does so for a pipeline's last step only.
PREPARED = f"prepared+{OWN_FIT}"

#: Values whose names differ from fit to fit, such as tuned parameters, fit no `Field`. They are
#: kept as text in the block's `Record`: by variable, then by name.
Named = dict[str, dict[str, str]]
#: The key, beside those of the fields, under which some fits' values hold a `Named` for each.
NAMED = "<named>"

#: A position along each of a plan's axes, the candidate's first.
Cell = tuple[int, ...]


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
        """The value that marks a place where no fit has written."""
        return {"f": np.nan, "i": -1}.get(np.dtype(self.dtype).kind, 0)


class KnownArray(NamedTuple):
    """An array known before any fit: an index, the outcomes, the classes."""

    dims: tuple[str, ...]
    values: Array


@dataclass(frozen=True)
class Candidate:
    """One cell of the grid."""

    key: str  # finds this cell again in a store whose grid has grown
    params: dict[str, str]  # each value as it may be shown
    model: dict[str, str]  # the fingerprint of the whole estimator
    title: str


#: The key under which a `Code`'s digests hold the version of Python that compiled it.
PYTHON = "the version of Python"


@dataclass(frozen=True)
class Code:
    """The user's own code that a candidate's fits run, and the libraries that they use."""

    digests: dict[str, str]  # of each function, class and variable, by what a message calls it
    #: The keys that only an edit can change. A variable that the code assigns to is not one.
    edits: frozenset[str]
    settings: frozenset[str]  # those of ``edits`` that are numbers in variables, such as a cut-off
    libraries: frozenset[str]  # as they are imported

    def changes(self, stored: dict[str, str]) -> list[str]:
        """The keys whose digests are not the stored ones."""
        return [n for n in self.digests | stored if self.digests.get(n) != stored.get(n)]


class Block(NamedTuple):
    """Consecutive refits of one cell: a task's work and a chunk's rows."""

    cell: Cell  # an original's has only the candidate
    number: int

    @property
    def candidate(self) -> int:
        return self.cell[0]


class CaughtWarning(NamedTuple):
    """A warning that a fit gave. Tasks and records hold it as its ``text``."""

    module: str  # of its category
    category: str
    message: str

    @classmethod
    def parse(cls, text: str) -> "CaughtWarning":
        return cls(*text.split(":", 2))

    @property
    def text(self) -> str:
        return ":".join(self)


@dataclass
class Record:
    """What became of the first ``count`` refits of a block. Positions count from its start."""

    count: int = 0
    notes: list[dict[str, int]] = field(default_factory=list)  # the resampler's, on each draw
    failures: dict[int, str] = field(default_factory=dict)  # the cause, by position
    warnings: dict[str, list[int]] = field(default_factory=dict)  # the positions that gave each
    named: dict[int, Named] = field(default_factory=dict)  # by position
    left_to_fit: list[int] = field(default_factory=list)  # the positions that no kernel made
    checksums: dict[str, list[int]] = field(default_factory=dict)  # by field, one for each chunk
    processor: str = ""  # the kind that made all these refits; empty if none is known to have

    def head(self, count: int) -> "Record":
        """The same record, cut to its first ``count`` refits. The checksums no longer apply."""
        warned = {text: [i for i in at if i < count] for text, at in self.warnings.items()}
        return Record(
            count=count,
            notes=self.notes[:count],
            failures={i: cause for i, cause in self.failures.items() if i < count},
            warnings={text: at for text, at in warned.items() if at},
            named={i: values for i, values in self.named.items() if i < count},
            left_to_fit=[i for i in self.left_to_fit if i < count],
        )

    def warn(self, text: str, position: int) -> None:
        warned = self.warnings.setdefault(text, [])
        if position not in warned:  # as it is if the refit failed before
            warned.append(position)


@dataclass(frozen=True)
class Pilot:
    """What a candidate's first fit shows."""

    engine: str
    reason: str  # why the model is fitted by its own ``fit``, if it is
    fields: dict[str, dict[str, Field]]  # by the name of each stored set, then by their own
    values: dict[str, Array]  # the original's fields and NAMED, each as a stack of one
    # These three size and place tasks, and never touch a result.
    own_seconds: float  # of the estimator's own fit
    seconds: float  # to expect of one refit
    holds_gil: bool
    warnings: frozenset[str] = frozenset()  # of this fit, and not of those that check it
    fault: str = ""  # of a kernel that raised an error where the estimator did not
    processor: str = ""
