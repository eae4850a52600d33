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

# What a lane of a tile holds: four codes as bytes, two codes in 16 bits each, an fp16 number or a float.
BYTES, PAIRS, HALVES, FLOATS = range(4)
FP8_UNIT = 256.0  # an e4m3 code, moved into the bits of an fp16 number, is this much smaller
_BYTE_WIDTHS = tuple(x.bits for x in FORMATS.values() if x.bits <= MAX_CODE_BITS)
_SIGN_AND_SEVEN_BITS = -0x4080


class Tile(NamedTuple):
    """A matrix [depth, width] of lanes."""

    start: Address
    kind: int
    depth: int
    width: int
    capacity: int  # the depth that a sum can take without overflow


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
def _unpack(
    kind: int, bits: int, target: Address, codes: Address, dim: int, keys: bool, fetch: Fetch
) -> tuple[Tile, Fetch]:
    """A plane of keys has other tokens, which widen the tile. A plane of values has other tokens, which deepen it."""
    cells, per_lane = PAGE * bits // 16, 4 if kind == BYTES else 2 if kind == PAIRS else 1
    rows, length, width = (cells, dim, PAGE) if keys else (dim, cells, dim)
    apart = rows if keys else length // per_lane * width
    row, lanes_per_word = 0, 2 if kind == HALVES else 1
    while row < rows:
        source, out = view(codes, int16) + row * length, target + row // lanes_per_word
        for _ in range(length // 8):
            fetch = advance(advance(fetch, 4), 4)
            _unpack_piece(kind, bits, out, source, length, width, apart)
            source, out = source + 8, opaque(out + 8 // per_lane * width // lanes_per_word)
        row = opaque(row + LANES)
    depth = (dim if keys else PAGE) // per_lane
    capacity = BYTE_CAPACITY >> bits if kind == BYTES else PAIR_CAPACITY >> bits if kind == PAIRS else depth
    return Tile(target, kind, depth, width, capacity), fetch


@inline
def unpack(
    target: Address, codes: Address, bits: int, floating: int, dim: int, keys: bool, fetch: Fetch
) -> tuple[Tile, Fetch]:
    """A record's keys as a tile of places by tokens, or its values as one of tokens by channels.

    It takes a turn of the fetch for every 32 bytes that it reads.
    """
    if floating:
        return _unpack(HALVES, 8, target, codes, dim, keys, fetch)
    for known in _BYTE_WIDTHS:  # as a constant, a width saves a tenth of a step
        if bits == known:
            return _unpack(BYTES, known, target, codes, dim, keys, fetch)
    return _unpack(PAIRS, 8, target, codes, dim, keys, fetch)
