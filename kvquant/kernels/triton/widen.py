"""Reading what a sequence has cached into dense keys and values, for PyTorch's fused attention."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.triton.arguments import PAGE, Call, Pointers, Strided
from kvquant.kernels.triton.codec import (
    code_scale,
    exact_ptr,
    load_key_codes,
    load_key_scales,
    load_order,
    load_value_codes,
    load_value_scales,
    rotate,
    to_channels,
)
from kvquant.kernels.triton.numerics import FP32_MAX, all_within, nan_unless, narrow
from kvquant.kernels.triton.recent import load_exact
from kvquant.kernels.triton.tasks import ANY_ROWS, TASKS, load_page_id, load_task, record_ptr

WARPS = tl.constexpr(4)


@triton.jit
def _dequantize(
    ptr: tl.tensor, valid: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, RECORD: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = keys_ptr.dtype.element_ty
    zero, gain, step = load_key_scales(ptr, 0, RECORD.width, WARPS, RECORD)
    code = load_key_codes(ptr, 0, RECORD.width, RECORD).to(tl.float32)
    code = code * code_scale(False, RECORD)[:, None] - RECORD.keys.mid
    k = tl.fma(rotate(code * step.to(tl.float32)[None, :]), gain.to(tl.float32)[None, :], zero.to(tl.float32)[None, :])
    channel, real = load_order(RECORD)
    tl.store(keys_ptr + channel, to_channels(narrow(k, DTYPE)), mask=real)

    zero, step = load_value_scales(ptr, RECORD)
    step = nan_unless(valid, step.to(tl.float32) * code_scale(True, RECORD))
    code = load_value_codes(ptr, 0, RECORD.width, RECORD).to(tl.float32)
    v = tl.fma(code, step[None, :], zero.to(tl.float32)[None, :])
    channel = tl.arange(0, RECORD.width)[None, :]
    tl.store(values_ptr + channel, narrow(rotate(tl.trans(v)), DTYPE), mask=channel < RECORD.head_dim)


@triton.jit
def _store_exact(ptr: tl.tensor, x: tl.tensor, valid: tl.tensor, real: tl.tensor) -> None:
    sound = valid & all_within(x.to(tl.float32), FP32_MAX, 1)
    tl.store(ptr, narrow(nan_unless(sound[:, None], x.to(tl.float32)), x.dtype), mask=real)


@triton.jit(do_not_specialize=["number", "first", "num_pages", "table_width", "table_stride", "out_tokens"])
def widen(
    plan_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    out_ptr: tl.tensor,
    number: tl.tensor,
    first: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    out_tokens: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (pages, KV heads). The output is [2, KV heads, out_tokens, head_dim], and NaN for a missing page."""
    RECORD: tl.constexpr = SPEC.record
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    layer = Pointers(plan_ptr, pages_ptr, recent_ptr, table_ptr, rings_ptr)
    unread = Strided(layer.recent_ptr, 0, 0, 1)
    call = Call(unread, unread, unread, layer, 0, num_pages, table_width, table_stride)
    task = load_task(layer.plan_ptr, tl.minimum(number, tl.load(layer.plan_ptr + TASKS)), ANY_ROWS)
    index, head = first + tl.program_id(0), tl.program_id(1)
    token, channel = tl.arange(0, PAGE)[:, None], tl.arange(0, RECORD.width)[None, :]
    keys_ptr = out_ptr + (head.to(tl.int64) * out_tokens + tl.program_id(0) * PAGE + token) * RECORD.head_dim
    values_ptr = keys_ptr + out_tokens.to(tl.int64) * (SPEC.kv_heads * RECORD.head_dim)
    real = channel < RECORD.head_dim
    if index < task.paged:
        ptr, valid = record_ptr(call, load_page_id(call, task, index, True), head, SPEC)
        if RECORD.exact:
            for which in tl.static_range(2):
                x = tl.load(exact_ptr(ptr, token, which, DTYPE, RECORD.head_dim) + channel, mask=real, other=0.0)
                _store_exact((values_ptr if which else keys_ptr) + channel, x, valid, real)
        else:
            _dequantize(ptr, valid, keys_ptr, values_ptr, RECORD)
    else:
        position = index * PAGE + token
        for half in tl.static_range(2):
            y = load_exact(call, task, head, position, channel, real & (position < task.length), half, SPEC)
            _store_exact((values_ptr if half else keys_ptr) + channel, y, True, real)
