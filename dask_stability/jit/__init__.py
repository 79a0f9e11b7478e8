"""How the library's loops are compiled. Importing this imports Numba, which is slow.

Python calls a `compiled` or `vectorised` function. That may call an `inlined` function or a
`subroutine` from any file, as its cache is kept under a checksum of all that its module imports.
The intrinsics here give pointers, loops and bits, where Numba's own are too slow or missing.
"""

from collections.abc import Callable
from math import prod
from typing import Any, TypeVar, cast

import numba
import numba.extending
import numpy as np
from numba import types
from numpy.typing import NDArray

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
    """As `inlined`, but its sums keep their order even in a `vectorised` caller."""
    return _for_compiled_code(function, forceinline=True, fastmath=_FUSED)


def subroutine(function: F) -> F:
    """A helper of `vectorised` code that is too long to be written into each caller."""
    return _for_compiled_code(function, fastmath=_REORDERED)


#: Marks a helper that writes its own LLVM instructions.
intrinsic: Callable[[Any], Any] = numba.extending.intrinsic


def _for_python(function: F, **options: Any) -> F:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher = numba.njit(**options)(function)
    if numba.extending.is_jitted(dispatcher):  # NUMBA_DISABLE_JIT leaves the function as it is
        keep_on_disk(dispatcher)
    return cast(F, dispatcher)


def _for_compiled_code(function: F, **options: Any) -> F:
    """Unlike ``njit``, this compiles no wrapper for Python, nor a copy for each constant given."""
    return numba.extending.register_jitable(error_model="numpy", **options)(function)


#: In compiled code, the address of a number in an array, indexed like the array from there on.
Pointer = Any


@intrinsic
def borrowed(context: Any, arrays: Any) -> Any:
    """A tuple whose arrays are not reference-counted, valid while the caller holds the original.

    Numba otherwise updates atomic counts around each helper call, which doubles a tree's time.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = arguments[0]
        for position, kind in enumerate(arrays):
            if isinstance(kind, types.Array):
                view = context.make_helper(builder, kind, builder.extract_value(result, position))
                result = builder.insert_value(result, view.meminfo.type(None), [position, 0])
        return result

    return arrays(arrays), generate


@intrinsic
def as_pointers(context: Any, held: Any) -> Any:
    """A named tuple with a `Pointer` for each array, valid while the caller holds the original.

    Arrays would cost a reference count at each call, and a test for a negative index at each use.
    """
    kinds = [types.CPointer(k.dtype) if isinstance(k, types.Array) else k for k in held]
    result = types.BaseTuple.from_types(kinds, held.instance_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = [builder.extract_value(arguments[0], i) for i in range(len(held))]
        for i, kind in enumerate(held):
            if isinstance(kind, types.Array):
                assert kind.layout == "C"
                fields[i] = context.make_helper(builder, kind, fields[i]).data
        return context.make_tuple(builder, result, fields)

    return result(held), generate


@intrinsic
def counting(context: Any, stop: Any, step: Any) -> Any:
    """``range(0, stop, step)``, in a function whose loops are not to be unrolled.

    Most loops over a node run once or twice, and unrolling them only lengthens the compile.
    """
    signature = types.range_state64_type(types.int64, types.int64, types.int64)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.function.attributes.add("optsize")
        zero = context.get_constant(types.int64, 0)
        return context.get_function(range, signature)(builder, [zero, *arguments])

    return signature.return_type(types.int64, types.int64), generate


@intrinsic
def moved(context: Any, pointer: Any, steps: Any) -> Any:
    """``pointer + steps``, as in C."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.intp), generate


@intrinsic
def count_bits(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate


CACHE_LINE = 64  # bytes


def aligned(
    shape: tuple[int, ...], dtype: Any = np.float64, *, zeroed: bool = False
) -> NDArray[Any]:
    """An empty array that starts on a cache line, as SIMD is slow across two lines."""
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    room = (np.zeros if zeroed else np.empty)(n_bytes + CACHE_LINE, np.uint8)
    start = -room.ctypes.data % CACHE_LINE
    return np.ndarray(shape, dtype, buffer=room, offset=start)
