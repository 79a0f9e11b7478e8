"""How the loops that grow trees are compiled."""

import zlib
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic as _intrinsic

from dask_stability import jit
from dask_stability.jit import F

#: In compiled code, the address of a number in an array, indexed like the array from there on.
Pointer = Any

_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def compiled(function: F) -> F:
    """An entry point from Python.

    Numba's cache notices changes only in a function's own file. It is filed by name, so a name
    that ends in this package's checksum makes it notice the others.
    """
    function.__qualname__ += f"_{_SOURCES:08x}"
    return jit.compiled(function, no_cfunc_wrapper=True)


def inlined(function: F) -> F:
    """As `jit.internal`, but not compiled again for each constant that it is called with."""
    options: dict[str, Any] = {"forceinline": True, "error_model": "numpy"}
    return numba.extending.register_jitable(**options)(function)


def intrinsic(function: Any) -> Any:
    return _intrinsic(function)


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
    """A pointer, some numbers further on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.intp), generate


@intrinsic
def count_bits(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate
