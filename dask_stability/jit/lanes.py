"""SIMD vectors for compiled code.

Numba vectorises only long loops, and cannot keep many running sums in registers. `Lanes`
take the arithmetic and comparison operators, with each other or a number. LLVM maps them to
whatever SIMD the processor has, and the order of every sum is fixed here, so results do not vary.

There are `WIDTH` lanes, unless they come from a function that `loader` or `spreader` has made.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from dask_stability.jit import intrinsic

WIDTH = 8
_INDEX = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(name=f"Lanes({dtype}, {width})")


class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        number = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(number, kind.width))


register_model(Lanes)(_Model)


def shuffled(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """For intrinsics: these lanes of two vectors, which are numbered as if they were one."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(order))(list(order)))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, wanted: Lanes) -> Any:
    """The value as a vector. A single number fills every lane."""
    if isinstance(kind, Lanes):
        return value
    empty = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    one = builder.insert_element(empty, context.cast(builder, value, kind, wanted.dtype), _INDEX(0))
    return shuffled(builder, one, empty, [0] * wanted.width)


def _common(*kinds: Any) -> Lanes | None:
    found = {kind for kind in kinds if isinstance(kind, Lanes)}
    return found.pop() if len(found) == 1 else None


def _compared(builder: Any, first: Any, second: Any, symbol: str) -> Any:
    is_integer = isinstance(first.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(symbol, first, second)


def _define(function: Any, build: Callable[..., Any], *, gives_truth: bool = False) -> None:
    def typer(first: Any, second: Any) -> Lanes | None:
        kind = _common(first, second)
        return Lanes(types.boolean, kind.width) if kind and gives_truth else kind

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = _common(*signature.args)
        assert kind is not None
        pairs = zip(arguments, signature.args, strict=True)
        return build(builder, *(_as_lanes(context, builder, *pair, kind) for pair in pairs))

    type_callable(function)(lambda context: typer)
    for kinds in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *kinds)(generate)


def _arithmetic(for_integers: str, for_floats: str) -> Callable[..., Any]:
    def build(builder: Any, first: Any, second: Any) -> Any:
        is_integer = isinstance(first.type.element, ir.IntType)
        return getattr(builder, for_integers if is_integer else for_floats)(first, second)

    return build


def _keeping(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_compared(builder, a, b, symbol), a, b)


def lesser(first: Any, second: Any) -> Any:
    """The minimum in each lane; ``second`` if either is NaN."""


def greater(first: Any, second: Any) -> Any:
    """The maximum in each lane; ``second`` if either is NaN."""


_define(lesser, _keeping("<"))
_define(greater, _keeping(">"))
_add = _arithmetic("add", "fadd")
_define(operator.add, _add)
_define(operator.iadd, _add)
_define(operator.sub, _arithmetic("sub", "fsub"))
_define(operator.mul, _arithmetic("mul", "fmul"))
_define(operator.truediv, _arithmetic("sdiv", "fdiv"))
for _name in "and_", "or_", "xor":
    _define(getattr(operator, _name), _arithmetic(_name, _name))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    _define(getattr(operator, _name), partial(_compared, symbol=_symbol), gives_truth=True)


def address(context: Any, builder: Any, source: Any, value: Any, index: Any, kind: Lanes) -> Any:
    """For intrinsics: where lanes start, in a ``source`` that is a pointer or a flattened array."""
    if isinstance(source, types.Array):
        assert source.layout == "C"
        value = context.make_helper(builder, source, value).data
    return builder.bitcast(builder.gep(value, [index]), context.get_value_type(kind).as_pointer())


def loader(width: int) -> Any:
    """Make a function that reads so many numbers, from ``source[index]`` on."""

    def load(context: Any, source: Any, index: Any) -> Any:
        kind = Lanes(source.dtype, width)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            start = address(context, builder, source, arguments[0], arguments[1], kind)
            return builder.load(start, align=1)

        return kind(source, types.intp), generate

    return intrinsic(load)


def spreader(width: int) -> Any:
    """Make a function that puts a number, as a float64, into so many lanes."""
    kind = Lanes(types.float64, width)

    def spread(context: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _as_lanes(context, builder, arguments[0], types.float64, kind)

        return kind(types.float64), generate

    return intrinsic(spread)


load, spread = loader(WIDTH), spreader(WIDTH)


@intrinsic
def store(context: Any, target: Any, index: Any, values: Any) -> Any:
    kind = Lanes(target.dtype, values.width if isinstance(values, Lanes) else WIDTH)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = address(context, builder, target, arguments[0], arguments[1], kind)
        builder.store(_as_lanes(context, builder, arguments[2], values, kind), start, align=1)

    return types.void(target, types.intp, values), generate


@intrinsic
def lane(context: Any, values: Any, position: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return values.dtype(values, types.intp), generate


@intrinsic
def take(context: Any, pointer: Any, places: Any, index: Any) -> Any:
    """Gather ``pointer[places[index + k]]`` into each lane ``k``."""
    kind = Lanes(pointer.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = ir.Constant(context.get_value_type(kind), ir.Undefined)
        first = builder.gep(arguments[1], [arguments[2]])
        for lane in map(_INDEX, range(WIDTH)):
            place = builder.load(builder.gep(first, [lane]))
            number = builder.load(builder.gep(arguments[0], [place]))
            lanes = builder.insert_element(lanes, number, lane)
        return lanes

    return kind(pointer, places, types.intp), generate


@intrinsic
def put(context: Any, pointer: Any, places: Any, values: Any) -> Any:
    """Scatter the values, or one number, to ``pointer[places]``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _as_lanes(context, builder, arguments[2], values, Lanes(pointer.dtype))
        for lane in map(_INDEX, range(WIDTH)):
            place = builder.gep(arguments[0], [builder.extract_element(arguments[1], lane)])
            builder.store(builder.extract_element(lanes, lane), place)

    return types.void(pointer, places, values), generate


@intrinsic
def filled(context: Any, number: Any) -> Any:
    """The number in every lane: as float64, or as int32 for an integer."""
    kind = Lanes(types.float64 if isinstance(number, types.Float) else types.int32)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_lanes(context, builder, arguments[0], number, kind)

    return kind(number), generate


@intrinsic
def numbered(context: Any) -> Any:
    """0, 1, 2 and so on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(ir.VectorType(_INDEX, WIDTH), list(range(WIDTH)))

    return Lanes(types.int32)(), generate


@intrinsic
def as_floats(context: Any, integers: Any) -> Any:
    kind = Lanes(types.float64, integers.width)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(arguments[0], context.get_value_type(kind))

    return kind(integers), generate


def _calling(name: str) -> Callable[..., Any]:
    """Generate a call to one of LLVM's own functions, on lanes of float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        kind = ir.FunctionType(vector, [vector] * len(arguments))
        symbol = f"llvm.{name}.v{vector.count}f64"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), arguments)

    return generate


@intrinsic
def magnitude(context: Any, values: Any) -> Any:
    return values(values), _calling("fabs")


@intrinsic
def multiply_add(context: Any, first: Any, second: Any, added: Any) -> Any:
    """``first * second + added``, rounded only once if the processor can do that."""
    return added(added, added, added), _calling("fmuladd")


@intrinsic
def is_any(context: Any, condition: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(condition.width))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(condition), generate


@intrinsic
def where(context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    kind = _common(if_true, if_false)
    assert kind is not None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _as_lanes(context, builder, arguments[1], if_true, kind)
        second = _as_lanes(context, builder, arguments[2], if_false, kind)
        return builder.select(arguments[0], first, second)

    return kind(condition, if_true, if_false), generate


@intrinsic
def running_sum(context: Any, values: Any) -> Any:
    assert values.width == WIDTH

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, zeros = arguments[0], ir.Constant(arguments[0].type, None)
        for step in 1, 2, 4:
            order = [WIDTH] * step + list(range(WIDTH - step))
            lanes = _add(builder, lanes, shuffled(builder, lanes, zeros, order))
        return lanes

    return values(values), generate


@intrinsic
def last(context: Any, values: Any) -> Any:
    """The last number, in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return shuffled(builder, arguments[0], arguments[0], [values.width - 1] * values.width)

    return values(values), generate


#: For each set of lanes, as bits: those lanes in order, and then the others.
_CHOSEN_FIRST = bytearray(
    lane
    for bits in range(2**WIDTH)
    for lane in sorted(range(WIDTH), key=lambda lane: not bits >> lane & 1)
)


@intrinsic
def append(context: Any, pointer: Any, index: Any, values: Any, is_chosen: Any) -> Any:
    """Store the chosen values, and after them the others; return the index past the chosen."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, at, lanes, chosen = arguments
        bits = builder.zext(builder.bitcast(chosen, ir.IntType(WIDTH)), at.type)
        table = ir.Constant(ir.ArrayType(ir.IntType(8), len(_CHOSEN_FIRST)), _CHOSEN_FIRST)
        table = context.insert_unique_const(builder.module, "chosen_first", table)
        orders = builder.bitcast(table, ir.VectorType(ir.IntType(8), WIDTH).as_pointer())
        order = builder.load(builder.gep(orders, [bits]), align=1)
        order, packed = builder.zext(order, ir.VectorType(_INDEX, WIDTH)), lanes
        for lane in map(_INDEX, range(WIDTH)):
            number = builder.extract_element(lanes, builder.extract_element(order, lane))
            packed = builder.insert_element(packed, number, lane)
        builder.store(packed, address(context, builder, pointer, array, at, values), align=1)
        return builder.add(at, builder.ctpop(bits))

    return types.intp(pointer, types.intp, values, is_chosen), generate


def _reduction(combine: Callable[..., Any]) -> Any:
    def reduce(context: Any, values: Any) -> Any:
        assert values.width == WIDTH

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            lanes = arguments[0]
            for step in 4, 2, 1:
                partners = shuffled(builder, lanes, lanes, [i ^ step for i in range(WIDTH)])
                lanes = combine(builder, lanes, partners)
            number = builder.extract_element(lanes, _INDEX(0))
            return context.cast(builder, number, values.dtype, signature.return_type)

        return (types.float64 if values.dtype == types.float64 else types.int64)(values), generate

    return intrinsic(reduce)


total, least, most = _reduction(_add), _reduction(_keeping("<")), _reduction(_keeping(">"))
