"""Multiplying a few rows by a tile of keys or values. Digits meet integer codes, and floats meet the rest."""

from __future__ import annotations

from typing import NamedTuple

from numba import float32, int16, int32

from kvquant.kernels.cpu.dots import add_byte_products, byte_sums, pair_products
from kvquant.kernels.cpu.fetching import Fetch, advance
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, fma, full, load, reinterpret, store
from kvquant.kernels.cpu.numerics import from_fp16
from kvquant.kernels.cpu.pointers import Address, opaque, view
from kvquant.kernels.cpu.target import WIDE_REGISTERS
from kvquant.kernels.cpu.tiles import BYTES, FLOATS, HALVES, PAIRS, Codes, Tile, tile_of, unpack, words_in
from kvquant.kernels.cpu.work import SLOT, Row, row_of

ROWS = 4  # that share each vector of a tile
_APART = SLOT.size // 4  # a row's factors, unit and results from the next row's

Sums = tuple[Vector, Vector, Vector, Vector]  # one for each row. Those of floats are carried as their bits


class Rows(NamedTuple):
    """The left side of a product, and where the product goes, for the first of some neighbouring slots."""

    factors: Address
    first: Row  # which has the unit
    out: Address


class _Block(NamedTuple):
    """Constants at each call, so that the branches on them are compiled out."""

    kind: int
    signed: bool
    rows: int
    strips: int  # of 16 results each


@inline
def _add(block: _Block, total: Vector, lanes: Vector, factor: int) -> Vector:
    if block.kind == BYTES:
        return add_byte_products(total, lanes, full(factor, int32), block.signed)
    if block.kind == PAIRS:
        return total + pair_products(lanes, full(factor, int32))
    numbers, factors = reinterpret(lanes, float32), reinterpret(full(factor, int32), float32)
    return reinterpret(fma(numbers, factors, reinterpret(total, float32)), int32)


@inline
def _add_strip(block: _Block, sums: Sums, cells: Address, strip: int, factors: Address) -> Sums:
    if strip >= block.strips:
        return sums
    if block.kind == HALVES:
        lanes = reinterpret(from_fp16(load(view(cells, int16) + strip * LANES)), int32)
    else:
        lanes = load(cells + strip * LANES)
    a, b, c, d = sums
    a = _add(block, a, lanes, factors[0])
    if block.rows > 1:
        b = _add(block, b, lanes, factors[_APART])
    if block.rows > 2:
        c = _add(block, c, lanes, factors[2 * _APART])
    if block.rows > 3:
        d = _add(block, d, lanes, factors[3 * _APART])
    return a, b, c, d


@inline
def _store_strip(block: _Block, sums: Sums, out: Address, strip: int, first: Row) -> None:
    for row in range(block.rows if strip < block.strips else 0):
        total = byte_sums(sums[row], block.signed) if block.kind == BYTES else sums[row]
        product = convert(total, float32) if block.kind < HALVES else reinterpret(total, float32)
        target = out + (row * _APART + strip * LANES)
        store(target, fma(product, row_of(first, row).unit, load(target)))


@inline
def _multiply_block(block: _Block, rows: Rows, tile: Tile, lane: int, fetch: Fetch) -> Fetch:
    """The results from `lane` on."""
    per_word = 2 if block.kind == HALVES else 1
    cells, factors, out = tile.start + lane // per_word, rows.factors, opaque(rows.out + lane)
    zero, left = full(0, int32), tile.depth
    while left > 0:
        a = b = c = d = zero, zero, zero, zero
        steps = min(left, tile.capacity)
        left -= steps
        while steps:
            a, b = _add_strip(block, a, cells, 0, factors), _add_strip(block, b, cells, 1, factors)
            c, d = _add_strip(block, c, cells, 2, factors), _add_strip(block, d, cells, 3, factors)
            cells, factors = opaque(cells + tile.width // per_word), opaque(factors + 1)
            fetch, steps = advance(fetch, block.strips), opaque(steps) - 1
        _store_strip(block, a, out, 0, rows.first)
        _store_strip(block, b, out, 1, rows.first)
        _store_strip(block, c, out, 2, rows.first)
        _store_strip(block, d, out, 3, rows.first)
    return fetch


@inline
def _multiply_rows(kind: int, signed: bool, count: int, rows: Rows, tile: Tile, fetch: Fetch) -> Fetch:
    """The sums fill half of the registers. The last block may reach one strip past the tile's edge."""
    strips, lane = 2 if WIDE_REGISTERS or count <= 2 else 1, 0
    while WIDE_REGISTERS and tile.width - lane > 2 * LANES:
        fetch = _multiply_block(_Block(kind, signed, count, 4), rows, tile, lane, fetch)
        lane = opaque(lane + 4 * LANES)
    while lane < tile.width:
        fetch = _multiply_block(_Block(kind, signed, count, strips), rows, tile, lane, fetch)
        lane = opaque(lane + strips * LANES)
    return fetch


@inline
def _multiply_kind(kind: int, signed: bool, count: int, rows: Rows, tile: Tile, fetch: Fetch) -> Fetch:
    if count == 1:
        return _multiply_rows(kind, signed, 1, rows, tile, fetch)
    if count == 2:
        return _multiply_rows(kind, signed, 2, rows, tile, fetch)
    if count == 3:
        return _multiply_rows(kind, signed, 3, rows, tile, fetch)
    return _multiply_rows(kind, signed, ROWS, rows, tile, fetch)


@jit
def _multiply_some(rows: Rows, count: int, signed: bool, tile: Tile, fetch: Fetch) -> Fetch:
    if tile.kind == BYTES and signed:
        return _multiply_kind(BYTES, True, count, rows, tile, fetch)
    if tile.kind == BYTES:
        return _multiply_kind(BYTES, False, count, rows, tile, fetch)
    if tile.kind == PAIRS:
        return _multiply_kind(PAIRS, True, count, rows, tile, fetch)
    if tile.kind == HALVES:
        return _multiply_kind(HALVES, True, count, rows, tile, fetch)
    return _multiply_kind(FLOATS, True, count, rows, tile, fetch)


@inline
def multiply(rows: Rows, count: int, signed: bool, tile: Tile, fetch: Fetch) -> Fetch:
    """out += unit * factors @ tile, for `count` rows. Only bytes can be unsigned.

    Each ROWS rows take a turn of the fetch for each vector of the tile.
    """
    for first in range(0, count, ROWS):
        some = Rows(rows.factors + first * _APART, row_of(rows.first, first), rows.out + first * _APART)
        fetch = _multiply_some(some, count - first, signed, tile, fetch)
    return fetch


@inline
def multiply_codes(first: Row, count: int, signed: bool, codes: Codes, out: Address, fetch: Fetch) -> Fetch:
    """Multiply `count` rows with a record's codes, after `unpack_whole`. `out` is the first row's."""
    factors, start = view(first.factors, int32) if codes.kind == HALVES else first.digits, 0
    while start < codes.dim:
        channels = min(codes.slab, codes.dim - start)
        if codes.slab < codes.dim:
            fetch = unpack(codes, start, channels, fetch)
        rows = Rows(factors + words_in(codes, start), first, out) if codes.keys else Rows(factors, first, out + start)
        fetch, start = multiply(rows, count, signed, tile_of(codes, channels), fetch), start + channels
    return fetch


@inline
def multiply_wanted(first: Row, count: int, codes: Codes, out: Address) -> None:
    """Multiply the signed digits of the rows that wanted one more. Neighbours share a pass."""
    start, nothing = 0, Fetch(codes.start, 0)
    for end in range(count + 1):
        if end == count or not row_of(first, end).wants_digit:
            if start < end:
                multiply_codes(row_of(first, start), end - start, True, codes, out + start * _APART, nothing)
            start = end + 1


@inline
def passes(count: int) -> int:
    """Over a tile, for this many rows."""
    return (count + ROWS - 1) // ROWS
