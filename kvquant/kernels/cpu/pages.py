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
    where,
)
from kvquant.kernels.cpu.numerics import ROUNDER, from_fp16
from kvquant.kernels.cpu.pointers import Address, view
from kvquant.kernels.cpu.products import FP8_UNIT, HALF, INTEGER, Tile, multiply, transpose, transpose_fp8
from kvquant.kernels.cpu.shuffles import NORMALIZER, hadamard
from kvquant.kernels.cpu.softmax import weigh

WHOLE_MAX = 32767.0  # 256 products of it with 8-bit codes just fit 32 bits
LEAST_PEAK = 1e-33  # its inverse, times WHOLE_MAX, is finite


@inline
def _round(
    work: Work, columns: int, numbers: Address, count: int, sums: Address, centres: Address, stride: int
) -> None:
    """Store `numbers` [columns, count] as 16-bit multiples of each column's unit.

    Their products with the codes' `centres` are taken from `sums`, so that the roundings cancel at those codes.
    """
    for column in range(columns):
        unit = work.units[column]
        inverse, total = float32(1) / unit, full(0, float32)
        for i in range(0, count, LANES):
            rounded = fma(load(numbers + (column * count + i)), inverse, ROUNDER)
            store(view(work.whole, int16) + (column * count + i), convert(reinterpret(rounded, int32), int16))
            total = fma(rounded - ROUNDER, load(centres + i * stride), total)
        store(sums + column * LANES, fma(total, -unit, load(sums + column * LANES)))


@inline
def _fold_queries(call: Call, work: Work, columns: int) -> None:
    """Make the operands of the key codes, and start each score with the part that no code changes."""
    dim = call.head_dim
    zero, gain, step = work.scales, work.scales + dim, work.scales + 2 * dim
    per_peak = float32((2 if dim * call.key_bits > 256 * 8 else 1) / WHOLE_MAX)
    for column in range(columns):
        placed, folded = work.placed + column * dim, work.operands + column * dim
        offset, top = full(0, float32), full(LEAST_PEAK, float32)
        for place in range(0, dim, LANES):
            q = load(placed + place)
            x = hadamard(q * load(gain + place)) * load(step + place)
            store(folded + place, x)
            offset, top = fma(q, load(zero + place), offset), larger(top, magnitude(x))
        store(work.starts + column * LANES, offset)
        work.units[column] = float32(FP8_UNIT) if call.key_floating else largest(top) * per_peak
    if not call.key_floating:
        store(work.tokens, full(call.key_mid * NORMALIZER, float32))
        _round(work, columns, work.operands, dim, work.starts, work.tokens, 0)
    for column in range(columns):
        work.units[column] *= float32(NORMALIZER)
        start = full(sum_of(load(work.starts + column * LANES)), float32)
        for token in range(0, PAGE, LANES):
            store(work.scores + (column * PAGE + token), start)


@inline
def _fold_weights(call: Call, work: Work, columns: int) -> None:
    """Make the operands of the value codes, and add up the part that no code changes."""
    zero = work.scales + 3 * call.head_dim
    step, centres = zero + PAGE, work.tokens
    # A token's centre is the code that comes closest to zero. Rounding a weight then errs in proportion to its value.
    for token in range(0, PAGE, LANES):
        centre = larger(full(0, float32), (0.0 - load(zero + token)) / load(step + token))
        store(centres + token, where(centre < call.value_top, centre, call.value_top))
    for column in range(columns):
        weights, offset = work.scores + column * PAGE, load(work.offsets + column * LANES)
        top = full(LEAST_PEAK, float32)
        for token in range(0, PAGE, LANES):
            weight = load(weights + token)
            x = weight * load(step + token)
            store(weights + token, x)
            offset, top = fma(x, load(centres + token), fma(weight, load(zero + token), offset)), larger(top, x)
        store(work.offsets + column * LANES, offset)
        work.units[column] = float32(FP8_UNIT) if call.value_floating else largest(top) * float32(1 / WHOLE_MAX)
    if not call.value_floating:
        _round(work, columns, work.scores, PAGE, work.offsets, centres, 1)


@inline
def _multiply_codes(
    work: Work, columns: int, codes: Address, bits: int, floating: bool, dim: int, keys: bool, ahead: Address, pace: int
) -> None:
    """The folded queries times the key codes onto the scores, or the folded weights times the value codes onto acc."""
    planes, cells = 16 // bits, PAGE * bits // 16
    rows, length = (cells, dim) if keys else (dim, cells)
    across, along = (planes, 1) if keys else (1, planes)
    out, floats = (work.scores, work.operands) if keys else (work.acc, work.scores)
    if floating:
        transpose_fp8(work.matrix, codes, rows, length, keys)
        tile = Tile(work.matrix, HALF, 16, length * along, rows * across, 1, 1)
        multiply(out, floats, work.units, columns, tile, ahead, (pace + 1) // 2)
    else:
        transpose(work.matrix, codes, rows, length // 2)
        tile = Tile(work.matrix, INTEGER, bits, length // 2, rows, across, along)
        multiply(out, work.whole, work.units, columns, tile, ahead, pace)


@jit
def attend_page(call: Call, work: Work, columns: int, first: int, record: Address, ahead: Address) -> None:
    """Add the record of the tokens from position `first`. acc stays rotated. `ahead` is the record to be read next."""
    dim, values, half = call.head_dim, call.value_codes, call.record_size // 2
    pace = half // dim + 1
    for i in range(0, 3 * dim + 2 * PAGE, LANES):
        store(work.scales + i, from_fp16(load(view(record + call.scales, int16) + i)))
    _fold_queries(call, work, columns)
    _multiply_codes(work, columns, record, call.key_bits, call.key_floating, dim, True, ahead, pace)
    weigh(call, work, columns, first, PAGE)
    _fold_weights(call, work, columns)
    _multiply_codes(
        work, columns, record + values, call.value_bits, call.value_floating, dim, False, ahead + half, pace
    )
