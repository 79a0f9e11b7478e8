"""How the library's loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numba.extending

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
    return cast(F, numba.njit(forceinline=True, error_model="numpy")(function))


def internal(function: F) -> F:
    """As ``inlined``, and quicker to compile, but Python must never call it."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(forceinline=True, error_model="numpy", **options)(function))


def _intrinsic(function: Any) -> Any:
    return numba.extending.intrinsic(function)


@_intrinsic
def lowest_bit(context: Any, word: Any) -> Any:
    """The position of the lowest set bit of an integer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, False))

    return word(word), generate


@_intrinsic
def borrowed(context: Any, arrays: Any) -> Any:
    """A tuple whose arrays are not reference-counted, valid while the caller holds the original.

    Numba otherwise updates atomic counts around each helper call, which doubles a tree's time.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        for position, kind in enumerate(arrays):
            if isinstance(kind, numba.types.Array):
                view = context.make_helper(builder, kind, builder.extract_value(result, position))
                result = builder.insert_value(result, view.meminfo.type(None), [position, 0])
        return result

    return arrays(arrays), generate
