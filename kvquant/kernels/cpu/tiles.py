"""Turning keys and values into tiles, which are transposed so that lanes run over the results and no sum crosses them.

Only this file knows how codes are packed.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import int16, int32

from kvquant.format.layout import FORMATS, PAGE
from kvquant.kernels.cpu.dots import BYTE_CAPACITY, MAX_CODE_BITS, PAIR_CAPACITY
from kvquant.kernels.cpu.fetching import Fetch, advance
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, store
from kvquant.kernels.cpu.pointers import Address, opaque, view
from kvquant.kernels.cpu.shuffles import transposed, transposed_bytes
from kvquant.kernels.cpu.work import Work

# What a lane of a tile holds: four codes as bytes, two codes in 16 bits each, an fp16 number or a float.
BYTES, PAIRS, HALVES, FLOATS = range(4)
FP8_UNIT = 256.0  # an e4m3 code, moved into the bits of an fp16 number, is this much smaller
_BYTE_WIDTHS = tuple(x.bits for x in FORMATS.values() if x.bits <= MAX_CODE_BITS)
_SLAB = 64  # at 16 bits a code. A larger tile pushes the records out of the nearest cache, which halves the speed
_SIGN_AND_SEVEN_BITS = -0x4080


class Tile(NamedTuple):
    """A matrix [depth, width] of lanes."""

    start: Address
    kind: int
    depth: int
    width: int
    capacity: int  # the depth that a sum can take without overflow


class Codes(NamedTuple):
    """A record's keys or values, and the memory of their tile."""

    start: Address
    bits: int
    kind: int
    keys: bool
    dim: int
    slab: int  # channels that are unpacked at a time
    tile: Address


@jit
def transpose(target: Address, source: Address, rows: int, length: int, fetch: Fetch) -> Fetch:
    """32-bit elements [rows, length] to [length, rows], with a turn of the fetch for each vector."""
    for row in range(0, rows, LANES):
        column = 0
        while column < length:
            piece = transposed(view(source, int32) + (row * length + column), length)
            out = target + (column * rows + row)
            for i in range(4):
                store(out + i * rows, piece[i])
            column, fetch = opaque(column + 4), advance(fetch, 4)
    return fetch


@inline
def _unpack_piece(kind: int, bits: int, target: Address, source: Address, length: int, width: int, apart: int) -> None:
    """Eight cells of each of 16 rows. Their planes go `apart` lanes from each other."""
    if kind == BYTES:
        quads, planes = transposed_bytes(view(source, int32), length // 2), 8 // bits
        mask = 0x01010101 * ((1 << bits) - 1)
        for plane in range(planes):
            for i in range(4):
                place = i // 2 * width + (i % 2 * planes + plane) * apart
                store(target + place, (quads[i] >> (plane * bits)) & mask)
    elif kind == PAIRS:
        pairs, mask = transposed(view(source, int32), length // 2), 0x10001 * ((1 << bits) - 1)
        for plane in range(16 // bits):
            for i in range(4):
                store(target + (i * width + plane * apart), (pairs[i] >> (plane * bits)) & mask)
    else:
        cells = transposed(source, length)
        for i in range(8):
            store(view(target, int16) + i * width, ((cells[i] << 8) >> 1) & _SIGN_AND_SEVEN_BITS)
            store(view(target, int16) + (i * width + apart), (cells[i] >> 1) & _SIGN_AND_SEVEN_BITS)


@inline
def codes_at(start: Address, bits: int, floating: int, dim: int, keys: bool, work: Work) -> Codes:
    kind = HALVES if floating else BYTES if bits <= MAX_CODE_BITS and work.in_bytes else PAIRS
    return Codes(start, bits, kind, keys, dim, dim if kind == BYTES else min(dim, _SLAB), work.tile)


@inline
def tile_of(codes: Codes, channels: int) -> Tile:
    """Keys are a tile of places by tokens, and values one of tokens by channels."""
    depth = words_in(codes, channels if codes.keys else PAGE)
    capacity = BYTE_CAPACITY if codes.kind == BYTES else PAIR_CAPACITY
    width = PAGE if codes.keys else channels
    return Tile(codes.tile, codes.kind, depth, width, depth if codes.kind == HALVES else capacity >> codes.bits)


@inline
def words_in(codes: Codes, factors: int) -> int:
    """The 32-bit words that this many of a row's factors take."""
    return factors // 4 if codes.kind == BYTES else factors // 2 if codes.kind == PAIRS else factors


@inline
def _unpack(kind: int, bits: int, keys: bool, codes: Codes, first: int, channels: int, fetch: Fetch) -> Fetch:
    """A plane of keys has other tokens, which widen the tile. A plane of values has other tokens, which deepen it."""
    cells, per_lane = PAGE * bits // 16, 4 if kind == BYTES else 2 if kind == PAIRS else 1
    lanes_per_word = 2 if kind == HALVES else 1
    rows, columns, length, width = (cells, channels, codes.dim, PAGE) if keys else (channels, cells, cells, channels)
    start = view(codes.start, int16) + (first if keys else first * cells)
    row, apart = 0, rows if keys else cells // per_lane * width
    while row < rows:
        source, out = start + row * length, codes.tile + row // lanes_per_word
        for _ in range(columns // 8):
            fetch = advance(advance(fetch, 4), 4)
            _unpack_piece(kind, bits, out, source, length, width, apart)
            source, out = source + 8, opaque(out + 8 // per_lane * width // lanes_per_word)
        row = opaque(row + LANES)
    return fetch


@inline
def _unpack_side(keys: bool, codes: Codes, first: int, channels: int, fetch: Fetch) -> Fetch:
    if codes.kind == HALVES:
        return _unpack(HALVES, 8, keys, codes, first, channels, fetch)
    for known in _BYTE_WIDTHS:  # as a constant, a width saves a tenth of a step
        if codes.bits == known and codes.kind == BYTES:
            return _unpack(BYTES, known, keys, codes, first, channels, fetch)
        if codes.bits == known:
            return _unpack(PAIRS, known, keys, codes, first, channels, fetch)
    return _unpack(PAIRS, 8, keys, codes, first, channels, fetch)


@jit
def unpack(codes: Codes, first: int, channels: int, fetch: Fetch) -> Fetch:
    """Fill the tile with the channels, or places, from `first` on. It takes a turn of the fetch for every 32 bytes."""
    if codes.keys:
        return _unpack_side(True, codes, first, channels, fetch)
    return _unpack_side(False, codes, first, channels, fetch)


@inline
def unpack_whole(codes: Codes, fetch: Fetch) -> Fetch:
    """Codes that are one slab are unpacked once, for all their products."""
    return unpack(codes, 0, codes.dim, fetch) if codes.slab == codes.dim else fetch
