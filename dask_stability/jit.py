"""How the library's loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, **options: Any) -> F:
    """Compile without the GIL, and cache the result wherever Numba can write."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # a read-only install, and no home directory either
        return cast(F, numba.njit(**options)(function))


def vectorised(function: F) -> F:
    """As ``compiled``, and sums may be reordered so that they use SIMD."""
    return compiled(function, fastmath={"reassoc", "contract"})


def inlined(function: F) -> F:
    """A helper that is written into its compiled callers."""
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))
