"""Pointers, loops and bits, where Numba's own are too slow or missing."""

from typing import Any

from numba import types

from dask_stability.jit.decorators import intrinsic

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
    """A pointer, some numbers further on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.intp), generate


@intrinsic
def count_bits(context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), generate
