"""Reading pages into dense keys and values, for PyTorch's fused attention."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.triton.arguments import PAGE
from kvquant.kernels.triton.codec import (
    code_scale,
    load_key_codes,
    load_key_scales,
    load_order,
    load_value_codes,
    load_value_scales,
    rotate,
    to_channels,
)
from kvquant.kernels.triton.numerics import nan_unless, narrow

WARPS = tl.constexpr(4)


@triton.jit(
    do_not_specialize=["first", "entries", "num_pages", "out_tokens"], do_not_specialize_on_alignment=["ids_ptr"]
)
def widen(
    pages_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first: tl.tensor,
    entries: tl.tensor,
    num_pages: tl.tensor,
    out_tokens: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (pages, KV heads). The output is [2, KV heads, out_tokens, head_dim], and NaN for a missing page."""
    RECORD: tl.constexpr = SPEC.record
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    index, head = tl.program_id(0), tl.program_id(1)
    page = tl.load(ids_ptr + first + index, mask=first + index < entries, other=-1)
    valid = page.to(tl.uint32) < num_pages.to(tl.uint32)
    ptr = pages_ptr + (tl.where(valid, page, 0).to(tl.int64) * SPEC.kv_heads + head) * RECORD.size
    token = index * PAGE + tl.arange(0, PAGE)[:, None]
    keys_ptr = out_ptr + (head.to(tl.int64) * out_tokens + token) * RECORD.head_dim
    values_ptr = keys_ptr + out_tokens.to(tl.int64) * (SPEC.kv_heads * RECORD.head_dim)

    zero, gain, step = load_key_scales(ptr, WARPS, RECORD)
    code = load_key_codes(ptr, RECORD).to(tl.float32) * code_scale(False, RECORD)[:, None] - RECORD.keys.mid
    k = tl.fma(rotate(code * step.to(tl.float32)[None, :]), gain.to(tl.float32)[None, :], zero.to(tl.float32)[None, :])
    channel, real = load_order(RECORD)
    tl.store(keys_ptr + channel, to_channels(narrow(k, DTYPE)), mask=real)

    zero, step = load_value_scales(ptr, RECORD)
    step = nan_unless(valid, step.to(tl.float32) * code_scale(True, RECORD))
    v = tl.fma(load_value_codes(ptr, RECORD).to(tl.float32), step[None, :], zero.to(tl.float32)[None, :])
    channel = tl.arange(0, RECORD.width)[None, :]
    tl.store(values_ptr + channel, narrow(rotate(tl.trans(v)), DTYPE), mask=channel < RECORD.head_dim)
