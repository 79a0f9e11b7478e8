"""The cells of a histogram, as lanes in compiled code."""

from typing import Any

from numba import types

from dask_stability.jit import intrinsic
from dask_stability.jit.lanes import WIDTH, Lanes, address, loader, shuffled

#: A cell holds a gradient, a Hessian, a count and padding: one addition updates it.
CELL = 4
_CELL, _FIELD = Lanes(types.float64, CELL), Lanes(types.float64)

load = loader(CELL)


@intrinsic
def cell(context: Any, gradient: Any, hessian: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.get_value_type(_CELL)(None)
        for position, value in enumerate(arguments):
            place = context.get_constant(types.int32, position)
            fields = builder.insert_element(fields, value, place)
        return fields

    return _CELL(types.float64, types.float64, types.float64), generate


@intrinsic
def running_totals(context: Any, array: Any, at: Any, step: Any, total: Any) -> Any:
    """Add ``WIDTH`` cells to ``total`` in turn.

    Return the last total, and the gradients, Hessians and counts of them all.
    """
    result = types.Tuple([_CELL, _FIELD, _FIELD, _FIELD])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cells, at, step, total = arguments
        totals = []
        for _ in range(WIDTH):
            following = builder.load(address(context, builder, array, cells, at, _CELL), align=8)
            total, at = builder.fadd(total, following), builder.add(at, step)
            totals.append(total)
        while len(totals) > 2:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        first, second = totals
        fields = [shuffled(builder, first, second, range(k, WIDTH * CELL, CELL)) for k in range(3)]
        return context.make_tuple(builder, result, [total, *fields])

    return result(array, types.intp, types.intp, _CELL), generate
