"""The operations that move numbers between lanes. Each is written as the pattern that LLVM has instructions for."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvquant.kernels.cpu.lanes import FLOATS, INTEGERS, LANES, Lanes, join, shuffle
from kvquant.kernels.cpu.pointers import call_llvm, hide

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


def _interleave(builder: Any, a: Any, b: Any, size: int, first: int) -> Any:
    """Within each piece of `size` lanes, half of a's and b's in turns, from lane `first` on."""
    lanes = [piece + first + lane for piece in range(0, LANES, size) for lane in range(size // 2)]
    return shuffle(builder, a, b, [lane + source for lane in lanes for source in (0, LANES)])


def _gather_pieces(builder: Any, source: Any, stride: Any, element: Any) -> list[Any]:
    """One piece of each of 16 rows, in vectors that `_transpose_pieces` turns into columns."""
    size = PIECE_BITS // element.width
    # Four registers and multiples of the stride reach all rows. LLVM's own choice would not fit the registers.
    starts = [hide(builder, builder.gep(source, [builder.mul(stride, stride.type(row))])) for row in range(0, LANES, 4)]
    rows = [builder.gep(start, [builder.mul(stride, stride.type(row))]) for start in starts for row in range(4)]
    pieces = [builder.load(builder.bitcast(row, ir.VectorType(element, size).as_pointer()), align=1) for row in rows]
    return [join(builder, pieces[index::size]) for index in range(size)]


def _transpose_pieces(builder: Any, vectors: list[Any]) -> list[Any]:
    size = len(vectors)
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
        vectors = [_interleave(builder, a, b, size, first) for a, b in pairs for first in (0, size // 2)]
    return vectors


@intrinsic
def transposed(_: Any, source: Any, stride: Any) -> Any:
    """The columns of one piece of each of 16 rows of integers, as a tuple."""
    result = types.UniTuple(Lanes(source.dtype), PIECE_BITS // source.dtype.bitwidth)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _gather_pieces(builder, args[0], args[1], context.get_value_type(source.dtype))
        return context.make_tuple(builder, result, _transpose_pieces(builder, vectors))

    return result(source, types.intp), build


@intrinsic
def transposed_bytes(_: Any, source: Any, stride: Any) -> Any:
    """The same for 8 cells of 16 bits, with 4 bytes a lane: the low ones of 4 cells, their high ones, and so again."""
    result = types.UniTuple(INTEGERS, 4)
    order = [start + byte + 2 * cell for start in range(0, 4 * LANES, 8) for byte in (0, 1) for cell in range(4)]

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _gather_pieces(builder, args[0], args[1], ir.IntType(32))
        as_bytes = [builder.bitcast(x, ir.VectorType(ir.IntType(8), 4 * LANES)) for x in vectors]
        ordered = [builder.bitcast(shuffle(builder, x, x, order), vectors[0].type) for x in as_bytes]
        return context.make_tuple(builder, result, _transpose_pieces(builder, ordered))

    return result(source, types.intp), build
