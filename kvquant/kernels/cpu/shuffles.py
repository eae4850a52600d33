"""The operations that move numbers between lanes. Each is written as the pattern that LLVM has instructions for."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvquant.kernels.cpu.lanes import FLOATS, INTEGERS, LANES, Lanes, shuffle
from kvquant.kernels.cpu.pointers import call_llvm

NORMALIZER = 0.25
PIECE_BITS = 128  # shuffles are cheap within a piece of this size, on every processor


@intrinsic
def hadamard(_: Any, x: Any) -> Any:
    """The Hadamard transform of the 16 lanes. NORMALIZER times it is the format's `rotate`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        y, kind = args[0], args[0].type
        for distance in 1, 2, 4, 8:
            signs = kind([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            partners = shuffle(builder, y, y, [lane ^ distance for lane in range(LANES)])
            y = call_llvm(builder, "llvm.fmuladd.v16f32", kind, y, signs, partners)
        return y

    return FLOATS(FLOATS), build


@intrinsic
def pair_products(_: Any, a: Any, b: Any) -> Any:
    """Each lane holds two 16-bit integers. The result is a.low * b.low + a.high * b.high."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        products = builder.mul(*(builder.sext(builder.bitcast(x, narrow), wide) for x in args))
        low, high = (shuffle(builder, products, products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
        return builder.add(low, high)

    return INTEGERS(INTEGERS, INTEGERS), build


def _interleave(builder: Any, a: Any, b: Any, size: int, first: int) -> Any:
    """Within each piece of `size` lanes, half of a's and b's in turns, from lane `first` on."""
    lanes = [piece + first + lane for piece in range(0, LANES, size) for lane in range(size // 2)]
    return shuffle(builder, a, b, [lane + source for lane in lanes for source in (0, LANES)])


def _join(builder: Any, pieces: list[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    low, high = _join(builder, pieces[: len(pieces) // 2]), _join(builder, pieces[len(pieces) // 2 :])
    return shuffle(builder, low, high, list(range(2 * low.type.count)))


@intrinsic
def transposed(_: Any, source: Any, stride: Any) -> Any:
    """The columns of one piece of each of 16 rows, as a tuple."""
    size = PIECE_BITS // source.dtype.bitwidth
    result = types.UniTuple(Lanes(source.dtype), size)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(context.get_value_type(source.dtype), size).as_pointer()
        rows = [builder.gep(args[0], [builder.mul(args[1], cgutils.intp_t(row))]) for row in range(LANES)]
        pieces = [builder.load(builder.bitcast(row, kind), align=1) for row in rows]
        vectors = [_join(builder, pieces[index::size]) for index in range(size)]
        for _ in range(size.bit_length() - 1):
            pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
            vectors = [_interleave(builder, a, b, size, first) for a, b in pairs for first in (0, size // 2)]
        return context.make_tuple(builder, result, vectors)

    return result(source, types.intp), build
