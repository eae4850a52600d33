"""Quantizing one record. `reference.codec` does the same arithmetic in the same order, and says why."""

from __future__ import annotations

import math

from numba import float32, int16, int32

from kvquant.format.layout import (
    FIT_UNITS,
    FP16_MAX,
    FP16_TINY,
    INSET,
    MAX_GAIN,
    MAX_QUERY,
    MAX_STRETCH,
    OUTLIER,
    PAGE,
    SAMPLES,
)
from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.codes import as_fp16, clamp, half_bits, nearest_whole, pack, step_for, transpose
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import (
    LANES,
    Vector,
    any_of,
    convert,
    full,
    larger,
    load,
    magnitude,
    reinterpret,
    store,
    where,
)
from kvquant.kernels.cpu.numerics import FP32_MAX
from kvquant.kernels.cpu.pointers import Address, view
from kvquant.kernels.cpu.rounding import round_for_queries
from kvquant.kernels.cpu.shuffles import NORMALIZER, hadamard
from kvquant.kernels.cpu.work import Work


@inline
def _rotate(x: Vector) -> Vector:
    return hadamard(x) * NORMALIZER


@jit
def _extremes(x: Address, rows: int, stride: int) -> tuple[Vector, Vector]:
    """Each lane's least and greatest number."""
    low, high = load(x), load(x)
    for row in range(1, rows):
        y = load(x + row * stride)
        low, high = where(y < low, y, low), larger(high, y)
    return low, high


@jit
def _poison(x: Address, count: int) -> float:
    """NaN if x holds what the format cannot, and otherwise zero."""
    top = full(0, int32)
    for index in range(0, count, LANES):
        bits = load(view(x, int32) + index) & 0x7FFFFFFF
        top = where(bits > top, bits, top)
    return float32(math.nan if any_of(top > 0x477FE000) else 0)  # the bits of FP16_MAX


@inline
def _codes_on(x: Vector, low: Vector, scale: Vector, top: float) -> Vector:
    return nearest_whole(clamp((x - low) * scale, 0.0, top))


@inline
def _fit_values(x: Address, dim: int, top: float) -> tuple[Vector, Vector]:
    """Replace x [dim, LANES] by its codes on the best of four grids. Returns their line's shift and stretch."""
    mid, nothing, least = (top + 1) / 2, full(0, float32), full(FP32_MAX, float32)
    best_low, best_scale, best_shift, best_stretch = nothing, nothing, nothing, nothing
    for grid in range(4):
        low = nothing + grid % 2 * INSET
        scale = (low + grid // 2 * INSET) / (top + 1) + 1.0
        codes, errors, code_squares, products, error_squares = nothing, nothing, nothing, nothing, nothing
        for start in range(0, dim * LANES, LANES):
            code = _codes_on(load(x + start), low, scale, top)
            error = nearest_whole(clamp(load(x + start) - code, -1.0, 1.0) * FIT_UNITS) * (1 / FIT_UNITS)
            centred = code - mid
            codes += centred
            errors += error
            code_squares += centred * centred
            products += centred * error
            error_squares += error * error
        mean_code, mean_error = codes * (1 / dim), errors * (1 / dim)
        of_codes, of_errors = code_squares - codes * mean_code + 1.0, error_squares - errors * mean_error
        of_both = products - codes * mean_error
        stretch = (of_both + of_errors) * (1.0 / larger(of_codes + of_both, nothing + 1.0))
        stretch = clamp(stretch, -MAX_STRETCH, MAX_STRETCH)
        squares = of_errors - of_both * of_both * (1.0 / of_codes)
        better = squares < least
        best_low, best_scale = where(better, low, best_low), where(better, scale, best_scale)
        best_shift = where(better, mean_error - stretch * (mean_code + mid), best_shift)
        best_stretch, least = where(better, stretch, best_stretch), where(better, squares, least)
    for start in range(0, dim * LANES, LANES):
        store(x + start, _codes_on(load(x + start), best_low, best_scale, top))
    return best_shift, best_stretch


@inline
def write_values(call: Call, record: Address, v: Address, spare: Address) -> int:
    """Quantize v [PAGE, head_dim], which is overwritten. Returns the token with the smallest values."""
    dim, energies, y = call.head_dim, spare, spare + PAGE
    zeros = view(record + call.scales, int16) + 3 * dim
    for start in range(0, PAGE * dim, LANES):
        store(v + start, _rotate(load(v + start)))
    poison = _poison(v, PAGE * dim)
    for first in range(0, PAGE, LANES):  # a token in each lane
        transpose(y, v + first * dim, LANES, dim)
        low, high = _extremes(y, dim, LANES)
        peak = larger(larger(high, 0.0 - low), full(FP16_TINY, float32))
        zero = full(0, float32) if call.value_floating else as_fp16(low)
        step = step_for(peak if call.value_floating else high - zero, call.value_top)
        inverse, to_whole, energy = 1.0 / step, 1024.0 * (1.0 / peak), full(0, int32)
        for channel in range(dim):
            x = load(y + channel * LANES)
            whole = convert(clamp(x * to_whole, -2048.0, 2048.0), int32)
            energy += whole * whole
            store(y + channel * LANES, (x - zero) * inverse)
        if not call.value_floating:
            shift, stretch = _fit_values(y, dim, call.value_top)
            zero, step = clamp(zero + step * shift, -FP16_MAX, FP16_MAX), step + step * stretch
        store(zeros + first, half_bits(zero))
        store(zeros + (PAGE + first), half_bits(step + poison))
        store(energies + first, convert(energy, float32) * peak * peak)
        transpose(v + first * dim, y, dim, LANES)
    pack(y, v, dim, call.value_bits, call.value_floating, 0.0, call.value_top)
    transpose(view(record + call.value_codes, int16), view(y, int16), PAGE * call.value_bits // 16, dim)
    sink = 0
    for token in range(PAGE):
        sink = token if energies[token] < energies[sink] else sink
    return sink


@inline
def _typical_width(k: Address, dim: int, widths: Address) -> Vector:
    """It also leaves each place's width."""
    for place in range(0, dim, LANES):
        low, high = _extremes(k + place, PAGE, dim)
        store(widths + place, high - low + 1e-6)
    total = 0
    for place in range(dim):
        total += view(widths, int32)[place] >> 8
    return reinterpret(full(total // dim << 8, int32), float32)


@inline
def write_keys(call: Call, work: Work, record: Address, k: Address, sink: int, q: Address, spare: Address) -> None:
    """Quantize k [PAGE, places] for q [SAMPLES, places]. Both are overwritten."""
    dim, mid, scales = call.head_dim, call.key_mid, view(record + call.scales, int16)
    poison, typical = _poison(k, PAGE * dim), _typical_width(k, dim, spare)
    for place in range(0, dim, LANES):
        gain = as_fp16(clamp(load(spare + place) * (1.0 / (typical * OUTLIER)), 1.0, MAX_GAIN))
        shrink, anchor = 1.0 / gain, load(k + (sink * dim + place))
        for start in range(place, PAGE * dim, dim):
            store(k + start, _rotate((load(k + start) - anchor) * shrink))
        low, high = _extremes(k + place, PAGE, dim)
        step, zero = step_for(high - low, call.key_top), as_fp16(anchor)
        if not call.key_floating:
            zero = as_fp16(anchor + gain * _rotate((nearest_whole(low * (1.0 / step)) + mid) * step))
        shift = _rotate((zero - anchor) * shrink)
        if call.key_floating:
            step = step_for(larger(high - shift, shift - low), call.key_top)
        else:
            step = larger(step, larger(step_for(high - shift, mid), step_for(shift - low, mid + 1)))
        store(scales + place, half_bits(zero))
        store(scales + (dim + place), half_bits(gain))
        store(scales + (2 * dim + place), half_bits(step + poison))
        inverse = 1.0 / step
        for start in range(place, PAGE * dim, dim):
            store(k + start, (load(k + start) - shift) * inverse)
        for start in range(place, SAMPLES * dim, dim):
            query = load(q + start)
            store(q + start, step * _rotate(gain * where(magnitude(query) < MAX_QUERY, query, 0.0)))
    round_for_queries(call, work, k, q, spare)
    pack(record, k, dim, call.key_bits, call.key_floating, mid, call.key_top)
