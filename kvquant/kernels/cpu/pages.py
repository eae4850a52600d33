"""Attending to one record, with its scales folded into the queries and the weights.

q.k = q.zero + (step * rotate(gain * q)).(code - mid)
sum(weight * v) = rotate(sum(weight * zero) + (weight * step) @ code)
"""

from __future__ import annotations

from numba import float32, int16, int32

from kvquant.format.layout import PAGE
from kvquant.kernels.cpu.arguments import Call, Work
from kvquant.kernels.cpu.functions import inline, jit
from kvquant.kernels.cpu.lanes import (
    LANES,
    Vector,
    convert,
    fma,
    full,
    larger,
    largest,
    load,
    magnitude,
    reinterpret,
    store,
    sum_of,
)
from kvquant.kernels.cpu.numerics import ROUNDER, from_fp16
from kvquant.kernels.cpu.pointers import Address, view
from kvquant.kernels.cpu.products import FP8, FP8_UNIT, INTEGER, Tile, multiply, transpose
from kvquant.kernels.cpu.shuffles import rotate
from kvquant.kernels.cpu.softmax import weigh

WHOLE_MAX = 32767.0  # 256 products of it with 8-bit codes just fit 32 bits
LEAST_PEAK = 1e-33  # its inverse, times WHOLE_MAX, is finite


@inline
def _round(whole: Address, numbers: Address, count: int, top: Vector) -> tuple[float, Vector]:
    """Store `numbers`, none larger than `top`, as 16-bit multiples of a unit. Returns it, and their sums by lane."""
    peak = largest(top)
    inverse, sums = float32(WHOLE_MAX) / peak, full(0, float32)
    for i in range(0, count, LANES):
        rounded = fma(load(numbers + i), inverse, ROUNDER)
        store(whole + i, convert(reinterpret(rounded, int32), int16))
        sums += rounded - ROUNDER
    unit = peak * float32(1 / WHOLE_MAX)
    return unit, sums * unit


@inline
def _fold_queries(call: Call, work: Work, columns: int) -> None:
    """Make the operands of the key codes, and start each score with the part that no code changes."""
    dim = call.head_dim
    zero, gain, step = work.scales, work.scales + dim, work.scales + 2 * dim
    for column in range(columns):
        placed, folded = work.placed + column * dim, work.operands + column * dim
        offset, top = full(0, float32), full(LEAST_PEAK, float32)
        for place in range(0, dim, LANES):
            q = load(placed + place)
            x = rotate(q * load(gain + place)) * load(step + place)
            store(folded + place, x)
            offset, top = fma(q, load(zero + place), offset), larger(top, magnitude(x))
        if call.key_floating:
            work.units[column] = FP8_UNIT
        else:
            # The centre is removed with the rounded operand that the codes meet, so that the roundings cancel.
            work.units[column], sums = _round(view(work.whole, int16) + column * dim, folded, dim, top)
            offset = fma(sums, -call.key_mid, offset)
        start = full(sum_of(offset), float32)
        for token in range(0, PAGE, LANES):
            store(work.scores + (column * PAGE + token), start)


@inline
def _fold_weights(call: Call, work: Work, columns: int) -> None:
    """Make the operands of the value codes, and add up the part that no code changes."""
    zero = work.scales + 3 * call.head_dim
    step = zero + PAGE
    for column in range(columns):
        weights, offset = work.scores + column * PAGE, load(work.offsets + column * LANES)
        exact, top = full(0, float32), full(LEAST_PEAK, float32)
        for token in range(0, PAGE, LANES):
            weight = load(weights + token)
            x = weight * load(step + token)
            store(weights + token, x)
            offset, exact, top = fma(weight, load(zero + token), offset), exact + x, larger(top, x)
        if call.value_floating:
            work.units[column] = FP8_UNIT
        else:
            # What rounding took from the weights is given to the middle code, so that the error has no bias.
            work.units[column], sums = _round(view(work.whole, int16) + column * PAGE, weights, PAGE, top)
            offset = fma(exact - sums, call.value_top / 2, offset)
        store(work.offsets + column * LANES, offset)


@jit
def attend_page(call: Call, work: Work, columns: int, first: int, record: Address, ahead: Address) -> None:
    """Add the record of the tokens from position `first`. acc stays rotated. `ahead` is the record to be read next."""
    dim, half = call.head_dim, call.record_size // 2
    for i in range(0, 3 * dim + 2 * PAGE, LANES):
        store(work.scales + i, from_fp16(load(view(record + call.scales, int16) + i)))

    _fold_queries(call, work, columns)
    planes, rows = 16 // call.key_bits, PAGE * call.key_bits // 16
    if call.key_floating:
        tile, operands = Tile(work.matrix, FP8, call.key_bits, dim, rows, planes, 1), work.operands
    else:
        tile, operands = Tile(work.matrix, INTEGER, call.key_bits, dim // 2, rows, planes, 1), work.whole
    transpose(work.matrix, view(record, float32), tile.width, tile.depth, tile.kind)
    multiply(work.scores, operands, work.units, columns, tile, ahead, half)

    weigh(call, work, columns, first, PAGE)

    _fold_weights(call, work, columns)
    planes, rows = 16 // call.value_bits, PAGE * call.value_bits // 16
    if call.value_floating:
        tile, operands = Tile(work.matrix, FP8, call.value_bits, rows, dim, 1, planes), work.scores
    else:
        tile, operands = Tile(work.matrix, INTEGER, call.value_bits, rows // 2, dim, 1, planes), work.whole
    transpose(work.matrix, view(record + call.value_codes, float32), tile.width, tile.depth, tile.kind)
    multiply(work.acc, operands, work.units, columns, tile, ahead + half, half)
