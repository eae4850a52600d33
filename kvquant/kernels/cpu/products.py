"""Multiplying a few rows by a tile of keys or values: nearly all of a step's time.

A tile is transposed first, so that the lanes run over the results and no sum crosses them. Integer codes stay packed,
and meet rows of 16-bit integers, two products a lane. FP8 codes and exact tokens meet rows of floats.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import float32, int16, int32

from kvquant.kernels.cpu.functions import inline, jit
from kvquant.kernels.cpu.lanes import LANES, convert, fma, full, load, store
from kvquant.kernels.cpu.numerics import from_fp16
from kvquant.kernels.cpu.pointers import Address, prefetch, view
from kvquant.kernels.cpu.shuffles import pair_products, transpose_piece

INTEGER, FP8, EXACT = range(3)  # what a tile holds: pairs of cells, single cells, or floats
FP8_UNIT = 256.0  # an e4m3 code, moved into the bits of an fp16 number, is this much smaller
ROWS = 4  # rows that share each unpacked vector. Their sums fill half of AVX2's registers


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
def transpose(target: Address, source: Address, rows: int, length: int, kind: int) -> None:
    """[rows, length] to [length, rows], in elements of 16 bits for FP8 and else of 32."""
    for row in range(0, rows, LANES):
        if kind == FP8:
            to_cells, from_cells = view(target, int16) + row, view(source, int16) + row * length
            for column in range(0, length, 8):
                transpose_piece(to_cells + column * rows, rows, from_cells + column, length)
        else:
            to_words, from_words = view(target, int32) + row, view(source, int32) + row * length
            for column in range(0, length, 4):
                transpose_piece(to_words + column * rows, rows, from_words + column, length)


@inline
def _multiply_rows(
    rows: int, kind: int, out: Address, operand: Address, units: Address, tile: Tile, ahead: Address, pace: int
) -> None:
    """`rows` and `kind` are constants at each call, so the branches on them are compiled out."""
    stride, out_stride = tile.depth * tile.planes_along, tile.width * tile.planes_across
    mask = ((1 << tile.bits) - 1) * 0x10001
    for across in range(tile.planes_across):
        for strip in range(0, tile.width, LANES):
            a = b = c = d = full(0, int32)
            w = x = y = z = full(0, float32)
            for along in range(tile.planes_along):
                shift = (across + along) * tile.bits
                for k in range(tile.depth):
                    prefetch(ahead)
                    ahead = ahead + pace
                    cell, factors = k * tile.width + strip, operand + (along * tile.depth + k)
                    if kind == INTEGER:
                        codes, pairs = (load(view(tile.start, int32) + cell) >> shift) & mask, view(factors, int32)
                        a += pair_products(codes, full(pairs[0], int32))
                        if rows > 1:
                            b += pair_products(codes, full(pairs[stride], int32))
                        if rows > 2:
                            c += pair_products(codes, full(pairs[2 * stride], int32))
                        if rows > 3:
                            d += pair_products(codes, full(pairs[3 * stride], int32))
                        continue
                    if kind == FP8:
                        numbers = from_fp16(((load(view(tile.start, int16) + cell) << (8 - shift)) >> 1) & -0x4080)
                    else:
                        numbers = load(tile.start + cell)
                    w = fma(numbers, factors[0], w)
                    if rows > 1:
                        x = fma(numbers, factors[stride], x)
                    if rows > 2:
                        y = fma(numbers, factors[2 * stride], y)
                    if rows > 3:
                        z = fma(numbers, factors[3 * stride], z)
            if kind == INTEGER:
                w, x, y, z = convert(a, float32), convert(b, float32), convert(c, float32), convert(d, float32)
            sums = out + (across * tile.width + strip)
            store(sums, fma(w, units[0], load(sums)))
            if rows > 1:
                store(sums + out_stride, fma(x, units[1], load(sums + out_stride)))
            if rows > 2:
                store(sums + 2 * out_stride, fma(y, units[2], load(sums + 2 * out_stride)))
            if rows > 3:
                store(sums + 3 * out_stride, fma(z, units[3], load(sums + 3 * out_stride)))


@inline
def _multiply_some(
    rows: int, kind: int, out: Address, operand: Address, units: Address, tile: Tile, ahead: Address, pace: int
) -> None:
    if rows == 1:
        _multiply_rows(1, kind, out, operand, units, tile, ahead, pace)
    elif rows == 2:
        _multiply_rows(2, kind, out, operand, units, tile, ahead, pace)
    elif rows == 3:
        _multiply_rows(3, kind, out, operand, units, tile, ahead, pace)
    else:
        _multiply_rows(4, kind, out, operand, units, tile, ahead, pace)


@jit
def multiply(
    out: Address, operands: Address, units: Address, rows: int, tile: Tile, ahead: Address, ahead_bytes: int
) -> None:
    """out[row] += units[row] * operands[row] @ tile. The bytes at `ahead` are fetched evenly meanwhile."""
    stride, out_stride = tile.depth * tile.planes_along, tile.width * tile.planes_across
    pace = ahead_bytes * LANES // (stride * out_stride) + 1
    for row in range(0, rows, ROWS):
        sums, operand, unit = out + row * out_stride, operands + row * stride, units + row
        if tile.kind == INTEGER:
            _multiply_some(rows - row, INTEGER, sums, operand, unit, tile, ahead, pace)
        elif tile.kind == FP8:
            _multiply_some(rows - row, FP8, sums, operand, unit, tile, ahead, pace)
        else:
            _multiply_some(rows - row, EXACT, sums, operand, unit, tile, ahead, pace)
        pace = 0
