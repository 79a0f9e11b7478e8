"""How this package's loops, which call one another across files, are compiled."""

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
    """A function for compiled callers.

    It compiles sooner for having no Python wrapper, but a call from Python would crash.
    """
    options.setdefault("fastmath", _FAST)
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", **options)(function))


def inlined(function: F) -> F:
    """A ``helper`` that is written into its callers."""
    return helper(function, forceinline=True)
