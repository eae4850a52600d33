"""Split-K attention for steps of a few tokens, straight from the packed pages.

A program is one warp. The page is the tensor cores' 16-row operand and the queries are the narrow
one, so every scale folds into the queries or the weights and no multiply is left per element.

All tasks' work is laid end to end in units (a page, or 16 exact tokens), and each worker takes an
equal share of that line, whichever sequences it covers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import PAGE, Call, Partials, Pointers, strided_inputs
from kvquant.kernels.triton.codec import (
    code_scale,
    load_value_codes,
    load_value_scales,
    rotate,
)
from kvquant.kernels.triton.exact import attend_exact_pages, attend_recent
from kvquant.kernels.triton.folding import Stacked, page_scores, stack_queries
from kvquant.kernels.triton.numerics import FP32_MAX, all_within, cut, fma_now, nan_unless, power_of_two
from kvquant.kernels.triton.overlap import let_next_start, wait_for_previous
from kvquant.kernels.triton.softmax import (
    Queries,
    Softmax,
    apply_options,
    empty_softmax,
    load_placed_queries,
    normalize_queries,
    queries_of,
    weigh,
)
from kvquant.kernels.triton.tasks import (
    LANES,
    TASKS,
    Task,
    find_task,
    load_page_id,
    load_share,
    load_task,
    partial_ptr,
    pick,
    position_of,
    record_ptr,
)

UNIT_TOKENS = tl.constexpr(layout.UNIT_TOKENS)


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    """[rows, queries] to [8, queries]: adds only what one thread holds, leaving the shuffles until after the loop."""
    return tl.sum(tl.reshape(x, (x.shape[0] // 8, 8, x.shape[1])), 0)


@triton.jit
def _stack(slabs: tl.tuple) -> tl.tensor:
    """Tiles [channels, queries], one below the other."""
    if len(slabs) == 1:
        x = slabs[0]
    else:
        x = tl.permute(tl.join(_stack(slabs[: len(slabs) // 2]), _stack(slabs[len(slabs) // 2 :])), (2, 0, 1))
        x = tl.reshape(x, (2 * x.shape[1], x.shape[2]))
    return x


@triton.jit
def _attend_pages(
    call: Call,
    options: Options,
    task: Task,
    queries: Queries,
    first: tl.tensor,
    last: tl.tensor,
    first_value: tl.tensor,
    VALUES: tl.constexpr,
    SPEC: tl.constexpr,
) -> Softmax:
    """The task's pages [first, last), with acc as [VALUES channels from `first_value` on, queries].

    Each product takes one slab of channels, so that few unpacked codes are in registers at a time.
    """
    RECORD: tl.constexpr = SPEC.record
    COLUMNS: tl.constexpr = SPEC.tile.columns
    SLAB: tl.constexpr = SPEC.tile.slab
    FP32: tl.constexpr = call.q.ptr.dtype.element_ty.is_fp32()
    lane = tl.arange(0, LANES)
    ids = load_page_id(call, task, first + lane, first + lane < last)
    unit, high, low = normalize_queries(load_placed_queries(call, queries, RECORD))
    # No unit is negative. Without this line, ptxas waits for the ids before it starts to load the queries.
    ids = tl.where(tl.max(unit) < 0, -1, ids)
    high, low, q = cut(high, RECORD.width // SLAB), cut(low, RECORD.width // SLAB), ()
    for slab in tl.static_range((RECORD.head_dim + SLAB - 1) // SLAB):
        q += (stack_queries(unit, high[slab], low[slab]),)

    peak, _, empty = empty_softmax(COLUMNS, SLAB, 0)
    acc = ()
    for slab in tl.static_range(VALUES // SLAB):
        acc += (empty,)
    total, zero_total = tl.zeros((8, COLUMNS), tl.float32), tl.zeros((8, COLUMNS), tl.float32)
    acc_unit = tl.zeros((COLUMNS,), tl.float32)
    for done in tl.range(0, last - first, num_stages=SPEC.tile.stages):
        index = first + done
        # Each lane holds a page's id, so that no copy waits for one to be loaded. After the last, all are loaded anew.
        turn = (index - first) & (LANES - 1)
        ptr, valid = record_ptr(call, pick(ids, turn), queries.kv_head, SPEC)
        coming = index + 1 + (lane & turn)  # `turn` keeps the lanes' addresses from taking registers for the whole loop
        wanted = tl.where(turn == LANES - 1, coming < last, False)
        ids = load_page_id(call, task, coming, wanted, tl.where(lane == turn, -1, ids))

        score = page_scores(ptr, Stacked(*q[0]), 0, FP32, RECORD)
        for key_slab in tl.static_range(1, len(q)):
            score += page_scores(ptr, Stacked(*q[key_slab]), key_slab, FP32, RECORD)
        score = apply_options(score, tl.arange(0, PAGE) + index * PAGE, queries, options, 0)
        peak, alpha, weight = weigh(score, peak, options, 0)
        total = total * nan_unless(valid, alpha)[None, :] + _fold(weight)
        zero, value_step = load_value_scales(ptr, RECORD)
        if not RECORD.values.floating:
            zero_total = zero_total * alpha[None, :] + _fold(weight * zero.to(tl.float32)[:, None])

        # Each query keeps acc in units of its largest weight * step, so that fp16 holds the weights
        # that matter even under an attention sink. A power of two rescales without drift.
        weight *= (value_step.to(tl.float32) * code_scale(True, RECORD))[:, None]
        carried = acc_unit * alpha
        acc_unit, inverse = power_of_two(tl.maximum(carried, tl.max(weight, 0) * 2.0**-14))
        operand, updated = (weight * inverse[None, :]).to(tl.float16), ()
        for value_slab in tl.static_range(len(acc)):
            update = tl.dot(load_value_codes(ptr, first_value + value_slab * SLAB, SLAB, RECORD), operand)
            # tl.fma keeps the running sum out of the tensor core, which truncates instead of rounding.
            updated += (fma_now(acc[value_slab], (carried * inverse)[None, :], update),)
        acc = updated

    rotated = _stack(acc) * acc_unit[None, :] + tl.sum(zero_total, 0)[None, :]
    return Softmax(peak, tl.sum(total, 0), tl.trans(rotate(tl.trans(rotated))))


@triton.jit
def _attend_units(
    call: Call,
    options: Options,
    task: Task,
    first: tl.tensor,
    last: tl.tensor,
    part: tl.tensor,
    partials: Partials,
    SPEC: tl.constexpr,
) -> None:
    """Attend to the task's units [first, last): its pages, then its exact tokens."""
    COLUMNS: tl.constexpr = SPEC.tile.columns
    HEAD_DIM: tl.constexpr = SPEC.record.head_dim
    SPANS: tl.constexpr = SPEC.spans
    VALUES: tl.constexpr = SPEC.record.width // SPANS
    head, tile, span = tl.program_id(0), tl.program_id(1) // SPANS, tl.program_id(1) % SPANS
    tokens, value = tl.minimum(task.count - task.offset, partials.task_tokens), span * VALUES
    if tile * COLUMNS < tokens * SPEC.group:
        queries = queries_of(task, head, tile * COLUMNS + tl.arange(0, COLUMNS), tokens, SPEC.group)
        pages = task.paged - task.first_page
        state = empty_softmax(COLUMNS, VALUES, 0)
        if first < pages:
            page, end_page = task.first_page + first, task.first_page + tl.minimum(last, pages)
            if SPEC.record.exact:
                TILE: tl.constexpr = 32 if SPEC.record.size <= 32_768 else 16
                state = attend_exact_pages(state, call, options, task, queries, page, end_page, value, TILE, 0, SPEC)
            else:
                state = _attend_pages(call, options, task, queries, page, end_page, value, VALUES, SPEC)
        if last > pages:
            start = task.paged * PAGE + tl.maximum(first - pages, 0) * UNIT_TOKENS
            end = tl.minimum(task.paged * PAGE + (last - pages) * UNIT_TOKENS, position_of(task, tokens - 1) + 1)
            state = attend_recent(state, call, options, task, queries, start, end, value, UNIT_TOKENS, 0, SPEC)

        ptr = partial_ptr(partials, part, queries.row - task.row, queries.head, SPEC)
        channel = value + tl.arange(0, VALUES)[:, None]
        tl.store(ptr[None, :] + channel, state.acc, mask=queries.live[None, :] & (channel < HEAD_DIM))
        if span == 0:
            tl.store(ptr + HEAD_DIM, state.peak, mask=queries.live)
        # A merging program may see only some channels, but a non-finite one must make the whole row NaN.
        total = nan_unless(all_within(state.acc, FP32_MAX, 0), state.total)
        tl.store(ptr + HEAD_DIM + 1 + span, total, mask=queries.live)


@triton.jit(do_not_specialize=["rows", "num_pages", "table_width", "table_stride", "task_tokens"])
def decode(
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
    scratch_ptr: tl.tensor,
    rows: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    task_tokens: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (KV heads, column tiles * spans of value channels, workers)."""
    q, k, v = strided_inputs(q_ptr, k_ptr, v_ptr, strides)
    layer = Pointers(plan_ptr, pages_ptr, recent_ptr, table_ptr, rings_ptr)
    call = Call(q, k, v, layer, rows, num_pages, table_width, table_stride)
    worker, partials = tl.program_id(2), Partials(scratch_ptr, tl.num_programs(2), task_tokens)
    wait_for_previous(SPEC)
    let_next_start(SPEC.overlap.own)
    share, tasks = load_share(layer.plan_ptr, partials.workers), tl.load(layer.plan_ptr + TASKS)
    unit, end = worker * share, (worker + 1) * share
    index = find_task(layer.plan_ptr, unit, None, None)
    while (index < tasks) & (unit < end):
        task = load_task(layer.plan_ptr, index, rows)
        last = tl.minimum(end, task.end_unit)
        if unit < last:
            first_unit = task.first_unit
            _attend_units(call, attention, task, unit - first_unit, last - first_unit, worker + index, partials, SPEC)
            unit = last
        index += 1
