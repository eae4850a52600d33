"""Quantizing one record.

`reference.codec` does the same arithmetic in the same order. Every reduction that a scale depends on is a minimum, a
maximum or a sum of whole numbers, so scales do not depend on how threads divide a page.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.triton.arguments import BLOCK, PAGE
from kvquant.kernels.triton.codec import (
    butterflies,
    rotate,
    round_to_even,
    store_field,
    store_key_codes,
    store_value_codes,
    to_blocks,
    to_codes,
)
from kvquant.kernels.triton.numerics import FP32_MAX, all_within, clamp, nan_unless
from kvquant.kernels.triton.rounding import round_for_queries

FP16_MAX = tl.constexpr(layout.FP16_MAX)
FP16_TINY = tl.constexpr(layout.FP16_TINY)
OUTLIER = tl.constexpr(layout.OUTLIER)
MAX_GAIN = tl.constexpr(layout.MAX_GAIN)
MAX_QUERY = tl.constexpr(layout.MAX_QUERY)
INSET = tl.constexpr(layout.INSET)
MAX_STRETCH = tl.constexpr(layout.MAX_STRETCH)
FIT_UNITS = tl.constexpr(layout.FIT_UNITS)


@triton.jit
def _fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def _step(span: tl.tensor, CODES: tl.constexpr) -> tl.tensor:
    """span / CODES as an fp16 number, rounded up so that the grid never falls short."""
    exact = tl.maximum(span * (1.0 / CODES), FP16_TINY)
    near = exact.to(tl.float16)
    bits = near.to(tl.int16, bitcast=True) + (near.to(tl.float32) < exact).to(tl.int16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _inverse(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _total(x: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Each token's sum of x [16, tokens, blocks], as a column."""
    return tl.sum(tl.where(real, tl.sum(x, 0), 0.0), 1, keep_dims=True)


@triton.jit
def _fit_line(x: tl.tensor, code: tl.tensor, real: tl.tensor, RECORD: tl.constexpr) -> tuple[tl.tensor, ...]:
    """x as shift + (1 + stretch) * code, and the least squares that any line leaves."""
    error = round_to_even(clamp(x - code, -1.0, 1.0) * FIT_UNITS) * (1 / FIT_UNITS)
    centred = code - RECORD.values.mid
    codes, errors = _total(centred, real), _total(error, real)
    mean_code, mean_error = codes * (1 / RECORD.head_dim), errors * (1 / RECORD.head_dim)
    of_codes = _total(centred * centred, real) - codes * mean_code + 1
    of_errors = _total(error * error, real) - errors * mean_error
    of_both = _total(centred * error, real) - codes * mean_error
    stretch = clamp((of_both + of_errors) * _inverse(tl.maximum(of_codes + of_both, 1.0)), -MAX_STRETCH, MAX_STRETCH)
    shift = mean_error - stretch * (mean_code + RECORD.values.mid)
    return shift, stretch, of_errors - of_both * of_both * _inverse(of_codes)


@triton.jit
def _codes_on(grid: tl.tensor, x: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    low, high = (grid & 1) * INSET, (grid >> 1) * INSET
    return round_to_even(clamp((x - low) * (1 + (low + high) * (1 / (TOP + 1))), 0.0, TOP))


@triton.jit
def _fit_values(
    x: tl.tensor, zero: tl.tensor, step: tl.tensor, real: tl.tensor, RECORD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Codes, zero and step, by the best of four grids near the one through each token's extremes. x is in its steps."""
    shift, stretch = tl.zeros(zero.shape, tl.float32), tl.zeros(zero.shape, tl.float32)
    best, least = tl.zeros(zero.shape, tl.int32), tl.full(zero.shape, FP32_MAX, tl.float32)
    for grid in range(4):
        new_shift, new_stretch, squares = _fit_line(x, _codes_on(grid, x, RECORD.values.top), real, RECORD)
        better = squares < least
        shift, stretch = tl.where(better, new_shift, shift), tl.where(better, new_stretch, stretch)
        best, least = tl.where(better, grid, best), tl.where(better, squares, least)
    code = _codes_on(best[None, :, :], x, RECORD.values.top)
    return code, _fp16(clamp(zero + step * shift, -FP16_MAX, FP16_MAX)), _fp16(step + step * stretch)


@triton.jit
def write_values(ptr: tl.tensor, v: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """Quantize v [tokens, channels]. Returns the token with the smallest values, the likely attention sink."""
    FORMAT: tl.constexpr = RECORD.values
    real = tl.arange(0, RECORD.width // BLOCK)[None, :] < RECORD.head_dim // BLOCK
    y = butterflies(to_blocks(v))
    low = tl.min(tl.where(real, tl.min(y, 0), FP32_MAX), 1, keep_dims=True)
    high = tl.max(tl.where(real, tl.max(y, 0), -FP32_MAX), 1, keep_dims=True)
    peak = tl.maximum(tl.maximum(high, -low), FP16_TINY)
    zero = tl.zeros(low.shape, tl.float32) if FORMAT.floating else _fp16(low)
    step = _step(peak if FORMAT.floating else high - zero, FORMAT.top)
    x = (y - zero[None, :, :]) * _inverse(step)[None, :, :]
    if not FORMAT.floating:
        x, zero, step = _fit_values(x, zero, step, real, RECORD)
    store_value_codes(ptr, to_codes(x, 0.0, FORMAT), RECORD)
    store_field(ptr + RECORD.value_zero, zero, PAGE)
    store_field(ptr + RECORD.value_step, nan_unless(all_within(y, FP16_MAX), step), PAGE)

    whole = (y * (1024.0 * _inverse(peak))[None, :, :]).to(tl.int32)
    energy = tl.sum(tl.sum(whole * whole, 0), 1, keep_dims=True).to(tl.float32) * peak * peak
    return tl.min(tl.where(energy == tl.min(energy), tl.arange(0, PAGE)[:, None], PAGE - 1))


@triton.jit
def _gain(k: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """How much to shrink each channel. A float's bits stand in for its logarithm in the geometric mean."""
    real = tl.arange(0, RECORD.width)[None, :] < RECORD.head_dim
    width = tl.max(k, 0, keep_dims=True) - tl.min(k, 0, keep_dims=True) + 1e-6
    total = tl.sum(tl.where(real, width.to(tl.uint32, bitcast=True) >> 8, 0), 1, keep_dims=True)
    typical = (total // RECORD.head_dim << 8).to(tl.float32, bitcast=True)
    return _fp16(clamp(width * _inverse(typical * OUTLIER), 1.0, MAX_GAIN))


@triton.jit
def write_keys(ptr: tl.tensor, k: tl.tensor, anchor: tl.tensor, q: tl.tensor, RECORD: tl.constexpr) -> None:
    """Quantize k [tokens, places] for q [samples, places], on a grid that passes through `anchor` [1, places]."""
    FORMAT: tl.constexpr = RECORD.keys
    gain = _gain(k, RECORD)
    shrink = _inverse(gain)
    fits = all_within(k, FP16_MAX)
    y = rotate((k - anchor) * shrink)
    low, high = tl.min(y, 0, keep_dims=True), tl.max(y, 0, keep_dims=True)
    if FORMAT.floating:
        zero = _fp16(anchor)
        shift = rotate((zero - anchor) * shrink)
        step = _step(tl.maximum(high - shift, shift - low), FORMAT.top)
    else:
        step = _step(high - low, FORMAT.top)
        zero = _fp16(anchor + gain * rotate((round_to_even(low * _inverse(step)) + FORMAT.mid) * step))
        shift = rotate((zero - anchor) * shrink)
        # Rounding a large zero to fp16 moves the grid. Widen it where it would clip more than a step.
        step = tl.maximum(step, tl.maximum(_step(high - shift, FORMAT.mid), _step(shift - low, FORMAT.mid + 1)))
    store_field(ptr + RECORD.key_zero, zero, RECORD.head_dim)
    store_field(ptr + RECORD.key_gain, gain, RECORD.head_dim)
    store_field(ptr + RECORD.key_step, nan_unless(fits, step), RECORD.head_dim)
    folded = step * rotate(gain * tl.where(tl.abs(q) < MAX_QUERY, q, 0.0))
    rounded = round_for_queries((y - shift) * _inverse(step), folded, RECORD)
    store_key_codes(ptr, to_codes(rounded, FORMAT.mid, FORMAT), RECORD)
