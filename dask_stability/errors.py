"""The errors and warnings that the library raises on its own account."""

import contextlib
import inspect
import os
import traceback
import warnings
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

#: The cause of a refit that crashed. It is never masked, as a resumed run looks for it.
KILLED = "it killed its worker (a crash, or too little memory), run alone"


class StabilityError(Exception):
    """The base class of every error that this library raises on its own account.

    An error in the first fit, on all rows, is the estimator's own, and is not one of these.
    """


class InputError(StabilityError, ValueError):
    """An argument cannot be used; the message says which, and what to pass instead."""


class RecordError(InputError):
    """A model cannot give what ``record`` asks for. Skipping such refits would bias the audit."""


class RefitError(StabilityError, RuntimeError):
    """A refit raised an error, predicted NaN or crashed its worker.

    The message names the refit. In an audit, ``on_error="skip"`` leaves such refits out instead.
    """


class ClusterError(StabilityError, RuntimeError):
    """The workers cannot finish the run, or would fit another model than this process does.

    With a store, the finished refits are kept, and the same call resumes the run.
    """


class StoreError(StabilityError, OSError):
    """A store cannot be read or written.

    For example, the disk is full, another process is writing to it, or its run is unfinished.
    """


class StoreMismatchError(StoreError, ValueError):
    """A store holds a run with other inputs than this call's.

    The message names what differs. Restore that input, or pass a new store.
    """


class StoreDamagedError(StoreError):
    """A stored file is missing or fails its checksum.

    Repeat the call that made the store, which fits the damaged refits again.
    """


class Unsupported(Exception):
    """Why a kernel leaves some work to the estimator's own fit. It never reaches the user."""


class StabilityWarning(UserWarning):
    """A result stands, but with a caveat that its reader should know."""


def warn(text: str, category: type[Warning] = StabilityWarning) -> None:
    """Give a warning at the line of the user's own call, however deep in the package it arises."""
    package, level = str(PurePath(__file__).parent), 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith((package + os.sep, contextlib.__file__)):
            break
        level += 1
    warnings.warn(text, category, stacklevel=level)


def fault_of_kernel(error: Exception) -> str:
    """A warning's text. The error's own words are left out, as they may quote the user's data."""
    file = PurePath(traceback.extract_tb(error.__traceback__)[-1].filename).name
    return (
        f"A fast kernel met an unforeseen {type(error).__name__} in {file}, so the estimator's own "
        "fit took its place. The figures stand, but take longer. This is a fault in "
        "dask_stability: please report it."
    )


def check_option(name: str, value: Any, allowed: Collection[str]) -> None:
    """Refuse a value that is not one of the allowed words."""
    if not isinstance(value, str) or value not in allowed:
        got = type(value).__name__ if is_column(value) else repr(value)
        raise InputError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {got}.")


def is_column(value: Any) -> bool:
    """Whether it may be a column of the user's data, which a message should not spell out."""
    return isinstance(value, list) or bool(getattr(value, "shape", ()))


def check_count(name: str, value: Any, minimum: int, maximum: int = 10_000_000) -> int:
    """Return a whole number within its limits, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}; got {value!r}.")
    if int(value) > maximum:
        raise InputError(f"{name} may be at most {maximum:,}; got {int(value):,}.")
    return int(value)


def check_level(level: Any) -> None:
    """Refuse the level of an interval unless it is a share, strictly between 0 and 1."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")


def printable(text: Any) -> str:
    """Users' text without the control characters that could drive a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))
