"""Attention for prompts and chunks, over packed pages and exact tokens, without scratch.

A program has many queries, so it widens each page once, on chip, rather than folding the scales
into every query as decode does.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import PAGE, SHORT_STEP, Call, Outputs, Pointers, strided_inputs
from kvquant.kernels.triton.codec import (
    code_scale,
    load_key_codes,
    load_key_scales,
    load_value_codes,
    load_value_scales,
    rotate,
    rotate_fast,
    rotation_matrix,
)
from kvquant.kernels.triton.exact import attend_exact_pages, attend_recent
from kvquant.kernels.triton.numerics import cut, multiply_add, nan_unless, power_of_two, split_fp16
from kvquant.kernels.triton.softmax import (
    Queries,
    Softmax,
    accumulate,
    apply_options,
    empty_softmax,
    first_seen,
    load_placed_queries,
    normalize_queries,
    queries_of,
    store_outputs,
)
from kvquant.kernels.triton.tasks import Task, find_tile, load_page_id, record_ptr


@triton.jit
def _normalized(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A power of two, and fp16 x over it, below 2."""
    unit, inverse = power_of_two(tl.max(x.to(tl.float32), 0))
    return unit, (x.to(tl.float32) * inverse).to(tl.float16)


@triton.jit
def _whole_codes(unpacked: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """unpacked * scale in fp16, exactly. It takes two factors, because fp16 cannot hold 2^24."""
    return unpacked * 2.0**10 * (scale * 2.0**-10).to(tl.float16)


@triton.jit
def _page_scores(
    ptr: tl.tensor,
    q: tl.tensor,
    q_low: tl.tensor,
    matrix: tl.tensor,
    FIRST: tl.constexpr,
    FP32: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """[queries, tokens], over q's channels, which start at FIRST.

    The zeros stay out of the fp16 keys, where an offset of hundreds would drown them.
    """
    RECORD: tl.constexpr = SPEC.record
    END: tl.constexpr = FIRST + q.shape[1]
    zero, gain, step = load_key_scales(ptr, FIRST, END, SPEC.tile.warps, RECORD)
    step_unit, step = _normalized(step)
    gain_unit, gain = _normalized(gain)
    code = load_key_codes(ptr, FIRST, END, RECORD)
    code = _whole_codes(code, code_scale(False, RECORD)[:, None]) - RECORD.keys.mid
    stepped = code * step[None, :]
    rotated = rotate_fast(stepped, matrix)
    if FP32:
        rotated += rotate_fast(multiply_add(code, step[None, :], -stepped), matrix)
    k, k_low = split_fp16(rotated * gain.to(tl.float32)[None, :])

    zeros = tl.broadcast_to(zero[:, None], (q.shape[1], 16))
    offset, score = tl.dot(q, zeros), tl.dot(q, tl.trans(k))
    if FP32:  # a 16-bit model's own keys are rounded at least as much as k
        offset = tl.dot(q_low, zeros, offset)
        score = tl.dot(q_low, tl.trans(k), tl.dot(q, tl.trans(k_low), score))
    return tl.fma(score, step_unit * gain_unit, tl.max(offset, 1)[:, None])


@triton.jit
def _page_values(ptr: tl.tensor, RECORD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A power of two, and fp16 [tokens, channels] in that unit, still rotated. Small values would be subnormal."""
    zero, step = load_value_scales(ptr, RECORD)
    zero, step = zero.to(tl.float32), step.to(tl.float32)
    unit, inverse = power_of_two(tl.minimum(tl.max(tl.abs(zero) + step * RECORD.values.top, 0) * 2.0**-14, 1.0))
    zero, step = (zero * inverse).to(tl.float16), (step * inverse).to(tl.float16)
    code = _whole_codes(load_value_codes(ptr, 0, RECORD.width, RECORD), code_scale(True, RECORD)[None, :])
    return unit, tl.trans(multiply_add(code, step[None, :], zero[None, :]))


@triton.jit
def _attend_pages(
    call: Call, options: Options, task: Task, head: tl.tensor, queries: Queries, first: tl.tensor, SPEC: tl.constexpr
) -> Softmax:
    RECORD: tl.constexpr = SPEC.record
    FP32: tl.constexpr = call.q.ptr.dtype.element_ty.is_fp32()
    # A whole page of a wide head's keys would not fit every card's shared memory.
    SPANS: tl.constexpr = SPEC.spans
    q_unit, q, q_low = normalize_queries(load_placed_queries(call, queries, RECORD))
    q, q_low = cut(q, SPANS), cut(q_low, SPANS)
    matrix = rotation_matrix()
    state = empty_softmax(SPEC.tile.columns, RECORD.width, 1)
    sound = True
    ahead = load_page_id(call, task, first, first < task.paged)
    for index in tl.range(first, task.paged, num_stages=SPEC.tile.stages):
        ptr, valid = record_ptr(call, ahead, head, SPEC)
        ahead = load_page_id(call, task, index + 1, index + 1 < task.paged)
        sound &= valid
        score = _page_scores(ptr, q[0], q_low[0], matrix, 0, FP32, SPEC)
        for span in tl.static_range(1, SPANS):
            score += _page_scores(ptr, q[span], q_low[span], matrix, span * RECORD.width // SPANS, FP32, SPEC)
        score = apply_options(score * q_unit[:, None], tl.arange(0, PAGE) + index * PAGE, queries, options, 1)
        unit, values = _page_values(ptr, RECORD)
        state = accumulate(state, score, values, unit, options, 1)
    return Softmax(state.peak, nan_unless(sound, state.total), rotate(state.acc))


@triton.jit(do_not_specialize=["rows", "num_pages", "table_width", "table_stride", "longest"])
def prefill(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    strides: tl.tuple,
    plan_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    attention: Options,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    rows: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    longest: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (query tiles, KV heads). The last tiles see the most tokens, so they go first."""
    q, k, v = strided_inputs(q_ptr, k_ptr, v_ptr, strides)
    layer, outputs = Pointers(plan_ptr, pages_ptr, recent_ptr, table_ptr, rings_ptr), Outputs(out_ptr, lse_ptr)
    call = Call(q, k, v, layer, rows, num_pages, table_width, table_stride)
    COLUMNS: tl.constexpr = SPEC.tile.columns
    program, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    task, tile = find_tile(layer.plan_ptr, program, rows, SPEC.group, COLUMNS)
    if (task.count > SHORT_STEP) & (task.count <= longest) & (tile * COLUMNS < task.count * SPEC.group):
        queries = queries_of(task, head, tile * COLUMNS + tl.arange(0, COLUMNS), task.count, SPEC.group)
        TILE: tl.constexpr = SPEC.tile.tokens
        first = task.first_page
        if attention.window is not None:
            first = tl.maximum(first, first_seen(tl.min(queries.position), attention) // PAGE)
        if SPEC.record.exact:
            state = empty_softmax(COLUMNS, SPEC.record.width, 1)
            state = attend_exact_pages(state, call, attention, task, queries, first, task.paged, 0, TILE, 1, SPEC)
        else:
            # A condition around this loop would make ptxas wait for each warp-group product before it starts the next.
            state = _attend_pages(call, attention, task, head, queries, first, SPEC)
        end = tl.max(tl.where(queries.live, queries.position + 1, 0))
        state = attend_recent(state, call, attention, task, queries, task.paged * PAGE, end, 0, TILE, 1, SPEC)
        store_outputs(outputs, state, queries, tl.arange(0, SPEC.record.width), attention, SPEC)
