"""Quantizing full pages and keeping the recent tokens.

`reference.codec` does the same arithmetic in the same order. Every reduction is a minimum, a
maximum or an integer sum, so a page's bytes do not depend on how threads divide it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.triton.arguments import BLOCK, PAGE, RING, Call
from kvquant.kernels.triton.codec import (
    butterflies,
    key_channels,
    rotate,
    round_to_even,
    store_field,
    store_key_codes,
    store_value_codes,
    to_blocks,
    to_codes,
)
from kvquant.kernels.triton.numerics import FP32_MAX, all_within, nan_unless
from kvquant.kernels.triton.tasks import Task, input_ptr, load_exact, load_page_id, record_ptr, ring_ptr

FP16_MAX = tl.constexpr(layout.FP16_MAX)
FP16_TINY = tl.constexpr(layout.FP16_TINY)
OUTLIER = tl.constexpr(layout.OUTLIER)
MAX_GAIN = tl.constexpr(layout.MAX_GAIN)
RING_TILE = tl.constexpr(16)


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
def _write_values(ptr: tl.tensor, v: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """Quantize v [tokens, channels]. Returns the token with the smallest values, the likely attention sink."""
    FORMAT: tl.constexpr = RECORD.values
    real = tl.arange(0, RECORD.width // BLOCK)[None, :] < RECORD.head_dim // BLOCK
    y = butterflies(to_blocks(v))
    low = tl.min(tl.where(real, tl.min(y, 0), FP32_MAX), 1, keep_dims=True)
    high = tl.max(tl.where(real, tl.max(y, 0), -FP32_MAX), 1, keep_dims=True)
    peak = tl.maximum(tl.maximum(high, -low), FP16_TINY)
    zero = tl.zeros(low.shape, tl.float32) if FORMAT.floating else _fp16(low)
    step = _step(peak if FORMAT.floating else high - zero, FORMAT.top)
    store_value_codes(ptr, to_codes((y - zero[None, :, :]) * _inverse(step)[None, :, :], 0.0, FORMAT), RECORD)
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
    total = tl.sum(tl.where(real, width.to(tl.int32, bitcast=True) >> 8, 0), 1, keep_dims=True)
    typical = (total // RECORD.head_dim << 8).to(tl.float32, bitcast=True)
    return _fp16(tl.minimum(tl.maximum(width * _inverse(typical * OUTLIER), 1.0), MAX_GAIN))


@triton.jit
def _write_keys(ptr: tl.tensor, k: tl.tensor, anchor: tl.tensor, RECORD: tl.constexpr) -> None:
    """Quantize k [tokens, channels] on a grid that passes through `anchor` [1, channels]."""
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
    scaled = (y - shift) * _inverse(step)
    store_key_codes(ptr, to_codes(scaled, FORMAT.mid, FORMAT), RECORD)
    store_field(ptr + RECORD.key_zero, zero, RECORD.head_dim)
    store_field(ptr + RECORD.key_gain, gain, RECORD.head_dim)
    store_field(ptr + RECORD.key_step, nan_unless(fits, step), RECORD.head_dim)


@triton.jit
def _load_keys(call: Call, task: Task, head: tl.tensor, position: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Keys at `position` [tokens], in the order of `codec.key_channels` but with loads along the channels."""
    BLOCKS: tl.constexpr = SPEC.record.head_dim // BLOCK
    PADDED: tl.constexpr = SPEC.record.width // BLOCK
    place = tl.arange(0, SPEC.record.width)[None, :]
    channel = place if BLOCKS == PADDED else place // PADDED * BLOCKS + place % PADDED
    k = load_exact(call, task, head, position[:, None], channel, place % PADDED < BLOCKS, False, SPEC)
    return tl.reshape(tl.permute(tl.reshape(k, (k.shape[0], BLOCK, PADDED)), (0, 2, 1)), k.shape).to(tl.float32)


@triton.jit
def _quantize(call: Call, task: Task, head: tl.tensor, index: tl.tensor, ptr: tl.tensor, SPEC: tl.constexpr) -> None:
    RECORD: tl.constexpr = SPEC.record
    position, channel = index * PAGE + tl.arange(0, PAGE), tl.arange(0, RECORD.width)[None, :]
    v = load_exact(call, task, head, position[:, None], channel, channel < RECORD.head_dim, True, SPEC)
    sink = _write_values(ptr, v.to(tl.float32), RECORD)
    anchor = load_exact(
        call, task, head, index * PAGE + sink, key_channels(RECORD)[None, :], channel < RECORD.head_dim, False, SPEC
    )
    _write_keys(ptr, _load_keys(call, task, head, position, SPEC), anchor.to(tl.float32), RECORD)


@triton.jit
def copy_to_ring(
    call: Call, task: Task, head: tl.tensor, position: tl.tensor, wanted: tl.tensor, SPEC: tl.constexpr
) -> None:
    """Keep new tokens. `head` or `position` is a column, and so is `wanted`."""
    channel = tl.arange(0, SPEC.record.width)[None, :]
    mask = wanted & (channel < SPEC.record.head_dim)
    k = tl.load(input_ptr(call, task, head, position, channel, False), mask=mask)
    v = tl.load(input_ptr(call, task, head, position, channel, True), mask=mask)
    tl.store(ring_ptr(call, task, head, position, False, SPEC) + channel, k, mask=mask)
    tl.store(ring_ptr(call, task, head, position, True, SPEC) + channel, v, mask=mask)


@triton.jit
def write_page(call: Call, task: Task, head: tl.tensor, tile: tl.tensor, SPEC: tl.constexpr) -> None:
    """Quantize the task's page number `tile`, if the step fills it and the table keeps it."""
    index = task.length // PAGE + tile
    if (index + 1) * PAGE <= task.length + task.count:
        ptr, kept = record_ptr(call, load_page_id(call, task, index, True), head, SPEC)
        if kept:
            _quantize(call, task, head, index, ptr, SPEC)


@triton.jit
def write_recent(call: Call, task: Task, head: tl.tensor, SPEC: tl.constexpr) -> None:
    end = task.length + task.count
    for start in range(tl.maximum(task.length, end - RING), end, RING_TILE):
        position = tl.arange(0, RING_TILE)[:, None] + start
        copy_to_ring(call, task, head, position, position < end, SPEC)
