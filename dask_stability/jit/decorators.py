"""The kinds of compiled function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending

from dask_stability.jit.sources import checksum

F = TypeVar("F", bound=Callable[..., Any])

_FUSED = {"contract"}  # a product and a sum may be rounded once
_REORDERED = {"reassoc", *_FUSED}


def compiled(function: F) -> F:
    """Compile without the GIL, and cache the result wherever Numba can write."""
    return _for_python(function)


def vectorised(function: F) -> F:
    """As `compiled`, and sums may be reordered so that they use SIMD, in its helpers too."""
    return _for_python(function, fastmath=_REORDERED)


def inlined(function: F) -> F:
    """A helper that is written into its compiled callers."""
    return _for_compiled_code(function, forceinline=True)


def inlined_in_order(function: F) -> F:
    """As `inlined`, for `vectorised` callers whose leave to reorder sums must not extend to it."""
    return _for_compiled_code(function, forceinline=True, fastmath=_FUSED)


def subroutine(function: F) -> F:
    """A helper of `vectorised` code that is too long to be written into each caller."""
    return _for_compiled_code(function, fastmath=_REORDERED)


def intrinsic(function: Any) -> Any:
    """A helper that writes its own LLVM instructions."""
    return numba.extending.intrinsic(function)


def _for_python(function: F, **options: Any) -> F:
    """Numba caches a copy of each helper and constant, but watches only the function's own file.

    It files the cache by name, so a name that ends in a checksum makes it notice the other files.
    """
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        function.__qualname__ += f"_{checksum(Path(function.__code__.co_filename))}"
        return cast(F, numba.njit(cache=True, **options)(function))
    except (OSError, RuntimeError):  # no source to read, or nowhere to write
        return cast(F, numba.njit(**options)(function))


def _for_compiled_code(function: F, **options: Any) -> F:
    """Unlike ``njit``, this compiles no wrapper for Python, nor a copy for each constant given."""
    return numba.extending.register_jitable(error_model="numpy", **options)(function)
