"""Compiled code that calls into other files of this package."""

import zlib
from pathlib import Path
from typing import Any, cast

import numba

from dask_stability.jit import F, compiled
from dask_stability.resampling import twister

_SOURCES = *sorted(Path(__file__).parent.glob("*.py")), Path(twister.__file__)
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
_FAST = {"reassoc", "contract"}


def linked(function: F) -> F:
    """As ``vectorised``, and cached under a name that changes with any file that it may call.

    Numba keeps a copy of every callee with its caller, but watches only the caller's file.
    """
    function.__qualname__ += f"_{_VERSION:08x}"
    return compiled(function, fastmath=_FAST, no_cfunc_wrapper=True)


def helper(function: F, **options: Any) -> F:
    """A function that only compiled code calls. Without a wrapper, it compiles in half the time."""
    options = {"fastmath": _FAST, "no_cpython_wrapper": True, "no_cfunc_wrapper": True} | options
    return cast(F, numba.njit(error_model="numpy", **options)(function))


def inlined(function: F) -> F:
    return helper(function, forceinline=True)
