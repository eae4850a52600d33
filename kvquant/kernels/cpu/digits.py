"""Rounding a row of floats to **digits**: multiples of a unit, in 8 bits for a tile of bytes and 16 for one of pairs.

Rounding to the nearest would drop every weight below half a unit, on page after page, and that error adds up where
values share a mean. So each lane rounds at a threshold of its own, which differs from page to page, and carries what
is left over to its next number. Every digit is then right on average, and the pages' errors are independent.

What a digit leaves can be rounded again, which makes the row 7 or 15 bits wider.
"""

from __future__ import annotations

from numba import float32, int8, int16, int32

from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, fma, lane_numbers, load, reinterpret, store
from kvquant.kernels.cpu.numerics import ROUNDER
from kvquant.kernels.cpu.pointers import Address, view
from kvquant.kernels.cpu.tiles import BYTES
from kvquant.kernels.cpu.work import Row

LEAST_PEAK = 1e-33  # its inverse, times the largest digit, is finite
_MARGIN = 1 - 2**-10  # so that a float's own rounding cannot push a digit past the largest
# The fractions of the golden ratio and of the root of 2, in 32 bits. Their multiples spread evenly.
_PER_LANE, _PER_PAGE = -0x61C88647, 0x6A09E667


@inline
def unit_for(peak: float, kind: int, signed: bool) -> float:
    """For numbers of magnitudes up to `peak`."""
    if kind != BYTES:
        return peak * float32(1 / (32767 * _MARGIN))
    return peak * (float32(1 / (127 * _MARGIN)) if signed else float32(1 / (255 * _MARGIN)))


@inline
def thresholds(page: int, digit: int) -> Vector:
    """From -0.5 to 0.5. They follow from the page's place in its sequence, so a rerun gives the same bits."""
    return convert(lane_numbers() * _PER_LANE + (page + 1) * _PER_PAGE * (1 + 1000 * digit), float32) * 2.0**-32


@inline
def round_next(digits: Address, kind: int, index: int, running: Vector, before: Vector) -> Vector:
    """Store the digits from `index` on. `running` is the lanes' sum so far in units, starting from the thresholds.

    `before` is what the last call returned, or at first ROUNDER: that plus the lanes' sum of digits.
    """
    rounded = running + ROUNDER
    digit = reinterpret(rounded, int32) - reinterpret(before, int32)
    if kind == BYTES:
        store(view(digits, int8) + index, convert(digit, int8))
    else:
        store(view(digits, int16) + index, convert(digit, int16))
    return rounded


@inline
def subtract_digits(row: Row, kind: int, signed: bool, count: int) -> None:
    """Leave the part of the factors that the digits have missed."""
    for i in range(0, count, LANES):
        if kind == BYTES:
            digit = convert(load(view(row.digits, int8) + i), int32) & (-1 if signed else 255)
        else:
            digit = convert(load(view(row.digits, int16) + i), int32)
        store(row.factors + i, fma(convert(digit, float32), -row.unit, load(row.factors + i)))
    row.top = max(row.unit, float32(LEAST_PEAK))
