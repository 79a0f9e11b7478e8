"""Short vectors of floats for compiled code, where Numba would not find the SIMD by itself.

They have ``+ - * /``, ``< <=``, and ``&`` on comparisons. Each lane is rounded as a
scalar would be, and LLVM splits a vector to fit the processor, so results never depend on that.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types

#: A cell of a histogram holds a gradient, a Hessian, a count and padding: one addition updates it.
CELL = 4
WIDTH = 8  # cuts that are judged at once


class _Vector(types.Type):
    def __init__(self, element: ir.Type, width: int) -> None:
        self.layout = ir.VectorType(element, width)
        super().__init__(name=f"Vector{self.layout}")


@extending.register_model(_Vector)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, kind.layout)


_CELL, _LANES = _Vector(ir.DoubleType(), CELL), _Vector(ir.DoubleType(), WIDTH)
_MASK = _Vector(ir.IntType(1), WIDTH)


def _define(function: Any, instruction: str, *options: str, result: _Vector | None = None) -> None:
    def typer(a: Any, b: Any) -> Any:
        return (result or a) if isinstance(a, _Vector) and a == b else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*options, *arguments)

    extending.type_callable(function)(lambda context: typer)
    extending.lower_builtin(function, _Vector, _Vector)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
_define(operator.and_, "and_")
_define(operator.lt, "fcmp_ordered", "<", result=_MASK)
_define(operator.le, "fcmp_ordered", "<=", result=_MASK)


def _intrinsic(function: Any) -> Any:
    return extending.intrinsic(function)


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    start = context.make_helper(builder, kind, array).data
    return builder.bitcast(builder.gep(start, [at]), _CELL.layout.as_pointer())


def _joined(builder: Any, kind: _Vector, values: Any) -> Any:
    vector = kind.layout(None)
    for position, value in enumerate(values):
        vector = builder.insert_element(vector, value, ir.IntType(32)(position))
    return vector


def _shuffled(builder: Any, a: Any, b: Any, positions: Any) -> Any:
    chosen = list(positions)
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(chosen))(chosen))


@_intrinsic
def cell(context: Any, gradient: Any, hessian: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _joined(builder, _CELL, arguments)

    return _CELL(types.float64, types.float64, types.float64), generate


@_intrinsic
def load(context: Any, array: Any, at: Any) -> Any:
    """The cell that starts at ``array[at]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=8)

    return _CELL(array, types.intp), generate


@_intrinsic
def store(context: Any, array: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=8)

    return types.void(array, types.intp, _CELL), generate


@_intrinsic
def lane(context: Any, vector: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float64(vector, types.intp), generate


@_intrinsic
def spread(context: Any, value: Any) -> Any:
    """One value in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _joined(builder, _LANES, [arguments[0]] * WIDTH)

    return _LANES(types.float64), generate


@_intrinsic
def lane_numbers(context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _LANES.layout([float(position) for position in range(WIDTH)])

    return _LANES(), generate


@_intrinsic
def where(context: Any, mask: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return _LANES(_MASK, _LANES, _LANES), generate


@_intrinsic
def running_totals(context: Any, array: Any, at: Any, step: Any, total: Any) -> Any:
    """Add ``WIDTH`` cells to ``total`` in turn.

    Return the last total, and the gradients, Hessians and counts of them all.
    """
    result = types.Tuple([_CELL, _LANES, _LANES, _LANES])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cells, at, step, total = arguments
        totals = []
        for _ in range(WIDTH):
            following = builder.load(_address(context, builder, array, cells, at), align=8)
            total, at = builder.fadd(total, following), builder.add(at, step)
            totals.append(total)
        while len(totals) > 2:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [_shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        first, second = totals
        fields = [_shuffled(builder, first, second, range(k, WIDTH * CELL, CELL)) for k in range(3)]
        return context.make_tuple(builder, result, [total, *fields])

    return result(array, types.intp, types.intp, _CELL), generate
