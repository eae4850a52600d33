"""Vectors of 16 numbers, with arithmetic that works lane by lane. A scalar operand stands in every lane.

Numba's own vectorizer leaves the reading loop three to four times slower, so its vectors are spelled out. They are
plain LLVM vectors, which become AVX-512, AVX2, SSE2 or NEON according to the processor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from kvquant.kernels.cpu.pointers import call_llvm

LANES = 16

Vector = Any  # a value of a `Lanes` type


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"Lanes({dtype})")
        self.dtype = dtype


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


FLOATS, INTEGERS = Lanes(types.float32), Lanes(types.int32)


def shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    """Lanes `picks` of a followed by b."""
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(picks))(picks))


def join(builder: Any, pieces: list[Any]) -> Any:
    """One vector of a power of two of pieces."""
    if len(pieces) == 1:
        return pieces[0]
    low, high = join(builder, pieces[: len(pieces) // 2]), join(builder, pieces[len(pieces) // 2 :])
    return shuffle(builder, low, high, list(range(2 * low.type.count)))


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    zeros = context.get_value_type(lanes)(None)
    first = builder.insert_element(zeros, context.cast(builder, value, kind, lanes.dtype), ir.IntType(32)(0))
    return shuffle(builder, first, zeros, [0] * LANES)


def _operands(context: Any, builder: Any, kinds: Any, values: Any, lanes: Lanes) -> list[Any]:
    return [_spread(context, builder, value, kind, lanes) for value, kind in zip(values, kinds, strict=True)]


def _lanes_among(*kinds: Any) -> Lanes | None:
    """The one type of vector among operands that are otherwise numbers."""
    vectors = {kind for kind in kinds if not isinstance(kind, types.Number)}
    lanes = vectors.pop() if len(vectors) == 1 else None
    return lanes if isinstance(lanes, Lanes) else None


def _define(function: Any, build: Callable[[Any, Any, Any, Any], Any], result: Lanes | None = None) -> None:
    """Give an operator to vectors. `build` gets the builder, the type of the elements and both operands."""

    def typer(a: Any, b: Any) -> Lanes | None:
        lanes = _lanes_among(a, b)
        return lanes and (result or lanes)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = _lanes_among(*signature.args)
        assert lanes is not None
        return build(builder, lanes.dtype, *_operands(context, builder, signature.args, args, lanes))

    type_callable(function)(lambda context: typer)
    for pair in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *pair)(lower)


def _instruction(for_integers: str, for_floats: str = "") -> Callable[[Any, Any, Any, Any], Any]:
    return lambda builder, dtype, a, b: getattr(builder, for_floats if dtype == types.float32 else for_integers)(a, b)


def _less(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
    return builder.fcmp_ordered("<", a, b) if dtype == types.float32 else builder.icmp_signed("<", a, b)


_define(operator.add, _instruction("add", "fadd"))
_define(operator.iadd, _instruction("add", "fadd"))
_define(operator.sub, _instruction("sub", "fsub"))
_define(operator.mul, _instruction("mul", "fmul"))
_define(operator.truediv, _instruction("", "fdiv"))
_define(operator.and_, _instruction("and_"))
_define(operator.or_, _instruction("or_"))
_define(operator.lshift, _instruction("shl"))
_define(operator.rshift, _instruction("ashr"))
_define(operator.lt, _less, Lanes(types.boolean))
_define(operator.gt, lambda builder, dtype, a, b: _less(builder, dtype, b, a), Lanes(types.boolean))


@intrinsic
def full(_: Any, value: Any, dtype: Any) -> Any:
    lanes = Lanes(dtype.instance_type)
    return lanes(value, dtype), lambda context, builder, _, args: _spread(context, builder, args[0], value, lanes)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return INTEGERS(), lambda context, *_: context.get_value_type(INTEGERS)(list(range(LANES)))


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    lanes = Lanes(pointer.dtype)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.bitcast(args[0], context.get_value_type(lanes).as_pointer()), align=1)

    return lanes(pointer), build


@intrinsic
def store(_: Any, pointer: Any, x: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=1)

    return types.void(pointer, Lanes(pointer.dtype)), build


@intrinsic
def convert(_: Any, x: Any, dtype: Any) -> Any:
    """Between signed integers of any width and floats, which are cut toward zero."""
    lanes = Lanes(dtype.instance_type)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if lanes == x:
            return args[0]
        if x == FLOATS:
            return builder.fptosi(args[0], context.get_value_type(lanes))
        resize = builder.sext if lanes.dtype.bitwidth > x.dtype.bitwidth else builder.trunc
        return (builder.sitofp if lanes == FLOATS else resize)(args[0], context.get_value_type(lanes))

    return lanes(x, dtype), build


@intrinsic
def reinterpret(_: Any, x: Any, dtype: Any) -> Any:
    """The same bits as another type of equal width."""
    lanes = Lanes(dtype.instance_type)
    return lanes(x, dtype), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(lanes))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor can."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _operands(context, builder, signature.args, args, FLOATS)
        return call_llvm(builder, "llvm.fmuladd.v16f32", operands[0].type, *operands)

    return FLOATS(a, b, c), build


@intrinsic
def where(_: Any, condition: Any, a: Any, b: Any) -> Any:
    lanes = _lanes_among(a, b) or FLOATS

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:], lanes))

    return lanes(condition, a, b), build


@intrinsic
def magnitude(_: Any, x: Any) -> Any:
    return FLOATS(FLOATS), lambda context, builder, _, args: call_llvm(builder, "llvm.fabs.v16f32", args[0].type, *args)


@intrinsic
def any_of(_: Any, condition: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "llvm.vector.reduce.or.v16i1", ir.IntType(1), *args)

    return types.boolean(condition), build


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """The maximum, which is a where b is NaN."""
    return FLOATS(FLOATS, FLOATS), lambda context, builder, _, args: _larger(builder, *args)


def _reduce(builder: Any, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := x.type.count // 2) > 0:
        x = combine(shuffle(builder, x, x, list(range(half))), shuffle(builder, x, x, list(range(half, 2 * half))))
    return builder.extract_element(x, ir.IntType(32)(0))


@intrinsic
def first_of(_: Any, x: Any) -> Any:
    return x.dtype(x), lambda context, builder, _, args: builder.extract_element(args[0], ir.IntType(32)(0))


@intrinsic
def sum_of(_: Any, x: Any) -> Any:
    return types.float32(FLOATS), lambda context, builder, _, args: _reduce(builder, args[0], builder.fadd)


def _add_halves(builder: Any, a: Any, b: Any, size: int) -> Any:
    """Each stretch of `size` lanes of a, and then of b, shrinks to the sum of its halves."""
    low = [lane for lane in range(2 * LANES) if lane % size < size // 2]
    return builder.fadd(shuffle(builder, a, b, low), shuffle(builder, a, b, [lane + size // 2 for lane in low]))


@intrinsic
def sums_of(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Four sums, for less than the cost of two."""
    result = types.UniTuple(types.float32, 4)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = (_add_halves(builder, args[i], args[i + 1], LANES) for i in (0, 2))
        x = _add_halves(builder, next(halves), next(halves), LANES // 2)
        for distance in 2, 1:
            x = builder.fadd(x, shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)]))
        sums = [builder.extract_element(x, ir.IntType(32)(lane)) for lane in range(0, LANES, 4)]
        return context.make_tuple(builder, result, sums)

    return result(FLOATS, FLOATS, FLOATS, FLOATS), build


@intrinsic
def largest(_: Any, x: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _reduce(builder, args[0], lambda a, b: _larger(builder, a, b))

    return types.float32(FLOATS), build
