"""Multiplying a few rows by a tile of keys or values: nearly all of a step's time.

A tile is transposed first, so that the lanes run over the results and no sum crosses them. Integer codes stay packed,
and meet rows of 16-bit integers, two products a lane. FP8 codes become fp16 and meet floats, as exact tokens do.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import float32, int16, int32

from kvquant.kernels.cpu.functions import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, fma, full, load, store
from kvquant.kernels.cpu.numerics import from_fp16
from kvquant.kernels.cpu.pointers import Address, prefetch, view
from kvquant.kernels.cpu.shuffles import pair_products, transposed
from kvquant.kernels.cpu.target import WIDE_REGISTERS

INTEGER, HALF, FLOAT = range(3)  # what a tile holds: pairs of cells, fp16 numbers or floats
FP8_UNIT = 256.0  # an e4m3 code, moved into the bits of an fp16 number, is this much smaller
_SIGN_AND_SEVEN_BITS = -0x4080
ROWS = 4  # rows that share each unpacked vector. Their sums fill half of AVX2's registers

Sums = tuple[Vector, Vector, Vector, Vector]  # one for each row


class Tile(NamedTuple):
    """A matrix [depth, width] of cells. Their planes either lie side by side, or continue the depth."""

    start: Address
    kind: int
    bits: int
    depth: int
    width: int
    planes_across: int
    planes_along: int


@jit
def transpose(target: Address, source: Address, rows: int, length: int) -> None:
    """32-bit elements [rows, length] to [length, rows]."""
    for row in range(0, rows, LANES):
        for column in range(0, length, 4):
            piece = transposed(view(source, int32) + (row * length + column), length)
            for i in range(4):
                store(view(target, int32) + ((column + i) * rows + row), piece[i])


@jit
def transpose_fp8(target: Address, source: Address, rows: int, length: int, across: bool) -> None:
    """Cells [rows, length] to fp16 [length, 2 * rows] with the planes side by side, or else [2 * length, rows]."""
    stride, second_plane = (2 * rows, rows) if across else (rows, length * rows)
    for row in range(0, rows, LANES):
        for column in range(0, length, 8):
            piece = transposed(view(source, int16) + (row * length + column), length)
            for i in range(8):
                halves = view(target, int16) + ((column + i) * stride + row)
                store(halves, ((piece[i] << 8) >> 1) & _SIGN_AND_SEVEN_BITS)
                store(halves + second_plane, (piece[i] >> 1) & _SIGN_AND_SEVEN_BITS)


@inline
def _add_pairs(rows: int, sums: Sums, codes: Vector, pairs: Address, stride: int) -> Sums:
    a, b, c, d = sums
    a += pair_products(codes, full(pairs[0], int32))
    if rows > 1:
        b += pair_products(codes, full(pairs[stride], int32))
    if rows > 2:
        c += pair_products(codes, full(pairs[2 * stride], int32))
    if rows > 3:
        d += pair_products(codes, full(pairs[3 * stride], int32))
    return a, b, c, d


@inline
def _add_floats(rows: int, sums: Sums, numbers: Vector, factors: Address, stride: int) -> Sums:
    a, b, c, d = sums
    a = fma(numbers, factors[0], a)
    if rows > 1:
        b = fma(numbers, factors[stride], b)
    if rows > 2:
        c = fma(numbers, factors[2 * stride], c)
    if rows > 3:
        d = fma(numbers, factors[3 * stride], d)
    return a, b, c, d


@inline
def _add_to_output(rows: int, out: Address, stride: int, units: Address, even: Sums, odd: Sums) -> None:
    for row in range(rows):
        total = even[row] + odd[row] if WIDE_REGISTERS else even[row]
        store(out + row * stride, fma(convert(total, float32), units[row], load(out + row * stride)))


@inline
def _multiply_integers(
    rows: int, out: Address, operand: Address, units: Address, tile: Tile, ahead: Address, pace: int
) -> None:
    stride, mask, zero = tile.depth * tile.planes_along, ((1 << tile.bits) - 1) * 0x10001, full(0, int32)
    for across in range(tile.planes_across):
        for strip in range(0, tile.width, LANES):
            even = odd = zero, zero, zero, zero
            pairs = view(operand, int32)
            for plane in range(across, across + tile.planes_along):
                cells, shift = view(tile.start, int32) + strip, plane * tile.bits
                for _ in range(tile.depth // 2):
                    prefetch(ahead)
                    even = _add_pairs(rows, even, (load(cells) >> shift) & mask, pairs, stride)
                    codes = (load(cells + tile.width) >> shift) & mask
                    if WIDE_REGISTERS:
                        odd = _add_pairs(rows, odd, codes, pairs + 1, stride)
                    else:
                        even = _add_pairs(rows, even, codes, pairs + 1, stride)
                    cells, pairs, ahead = cells + 2 * tile.width, pairs + 2, ahead + pace
            _add_to_output(rows, out + (across * tile.width + strip), tile.width * tile.planes_across, units, even, odd)


@inline
def _load_numbers(tile: Tile, halves: bool, index: int) -> Vector:
    return from_fp16(load(view(tile.start, int16) + index)) if halves else load(tile.start + index)


@inline
def _multiply_floats(
    rows: int, halves: bool, out: Address, operand: Address, units: Address, tile: Tile, ahead: Address, pace: int
) -> None:
    zero = full(0, float32)
    for strip in range(0, tile.width, LANES):
        even = odd = zero, zero, zero, zero
        for k in range(0, tile.depth, 2):
            prefetch(ahead)
            even = _add_floats(rows, even, _load_numbers(tile, halves, k * tile.width + strip), operand + k, tile.depth)
            numbers = _load_numbers(tile, halves, (k + 1) * tile.width + strip)
            if WIDE_REGISTERS:
                odd = _add_floats(rows, odd, numbers, operand + (k + 1), tile.depth)
            else:
                even = _add_floats(rows, even, numbers, operand + (k + 1), tile.depth)
            ahead = ahead + pace
        _add_to_output(rows, out + strip, tile.width, units, even, odd)


@inline
def _multiply_rows(
    rows: int, out: Address, operand: Address, units: Address, tile: Tile, ahead: Address, pace: int
) -> None:
    """`rows` is a constant at each call, so the branches on it are compiled out."""
    if tile.kind == INTEGER:
        _multiply_integers(rows, out, operand, units, tile, ahead, pace)
    elif tile.kind == HALF:
        _multiply_floats(rows, True, out, operand, units, tile, ahead, pace)
    else:
        _multiply_floats(rows, False, out, operand, units, tile, ahead, pace)


@jit
def multiply(out: Address, operands: Address, units: Address, rows: int, tile: Tile, ahead: Address, pace: int) -> None:
    """out[row] += units[row] * operands[row] @ tile.

    Meanwhile it fetches the memory that is needed next: `pace` bytes from `ahead` for every 32 cells that it reads.
    """
    for row in range(0, rows, ROWS):
        sums, operand = out + row * tile.width * tile.planes_across, operands + row * tile.depth * tile.planes_along
        if rows - row == 1:
            _multiply_rows(1, sums, operand, units + row, tile, ahead, pace)
        elif rows - row == 2:
            _multiply_rows(2, sums, operand, units + row, tile, ahead, pace)
        elif rows - row == 3:
            _multiply_rows(3, sums, operand, units + row, tile, ahead, pace)
        else:
            _multiply_rows(4, sums, operand, units + row, tile, ahead, pace)
        pace = 0
