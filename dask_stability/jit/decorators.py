"""The kinds of compiled function."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numba.extending

from dask_stability.jit.cache import keep_on_disk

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
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**options)(function)
    if numba.extending.is_jitted(dispatcher):  # NUMBA_DISABLE_JIT leaves the function as it is
        keep_on_disk(dispatcher)
    return cast(F, dispatcher)


def _for_compiled_code(function: F, **options: Any) -> F:
    """Unlike ``njit``, this compiles no wrapper for Python, nor a copy for each constant given."""
    return numba.extending.register_jitable(error_model="numpy", **options)(function)
