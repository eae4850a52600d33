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
from kvquant.kernels.triton.arguments import PAGE, Call, Partials, Pointers, Strided
from kvquant.kernels.triton.codec import (
    code_scale,
    load_value_codes,
    load_value_scales,
    rotate,
)
from kvquant.kernels.triton.folding import page_scores, stack_queries
from kvquant.kernels.triton.numerics import FP32_MAX, all_within, nan_unless, power_of_two
from kvquant.kernels.triton.overlap import let_next_start, wait_for_previous
from kvquant.kernels.triton.softmax import (
    Queries,
    Softmax,
    apply_options,
    attend_exact,
    empty_softmax,
    load_placed_queries,
    queries_of,
    weigh,
)
from kvquant.kernels.triton.tasks import (
    TASKS,
    Task,
    find_task,
    load_page_id,
    load_share,
    load_task,
    partial_ptr,
    position_of,
    record_ptr,
)

UNIT_TOKENS = tl.constexpr(layout.UNIT_TOKENS)


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    """[rows, queries] to [8, queries]: adds only what one thread holds, leaving the shuffles until after the loop."""
    return tl.sum(tl.reshape(x, (x.shape[0] // 8, 8, x.shape[1])), 0)


@triton.jit
def _attend_pages(
    call: Call,
    options: Options,
    task: Task,
    head: tl.tensor,
    queries: Queries,
    first: tl.tensor,
    last: tl.tensor,
    SPEC: tl.constexpr,
) -> Softmax:
    """The task's pages [first, last), with acc as [channels, queries]."""
    RECORD: tl.constexpr = SPEC.record
    COLUMNS: tl.constexpr = SPEC.tile.columns
    ahead = load_page_id(call, task, first, True)
    q = stack_queries(load_placed_queries(call, queries, RECORD))

    peak, _, acc = empty_softmax(COLUMNS, RECORD.width, 0)
    total, zero_total = tl.zeros((8, COLUMNS), tl.float32), tl.zeros((8, COLUMNS), tl.float32)
    acc_unit = tl.zeros((COLUMNS,), tl.float32)
    sound = True
    for index in tl.range(first, last, num_stages=SPEC.tile.stages):
        # The page id is read one iteration early. Read in place, it would use up a pipeline stage.
        ptr, valid = record_ptr(call, ahead, head, SPEC)
        ahead = load_page_id(call, task, index + 1, index + 1 < last)
        sound &= valid

        score = page_scores(ptr, q, call.q.ptr.dtype.element_ty.is_fp32(), RECORD)
        score = apply_options(score, tl.arange(0, PAGE) + index * PAGE, queries, options, 0)
        peak, alpha, weight = weigh(score, peak, options, 0)
        total = total * alpha[None, :] + _fold(weight)
        zero, value_step = load_value_scales(ptr, RECORD)
        if not RECORD.values.floating:
            zero_total = zero_total * alpha[None, :] + _fold(weight * zero.to(tl.float32)[:, None])

        # Each query keeps acc in units of its largest weight * step, so that fp16 holds the weights
        # that matter even under an attention sink. A power of two rescales without drift.
        weight *= (value_step.to(tl.float32) * code_scale(True, RECORD))[:, None]
        carried = acc_unit * alpha
        acc_unit, inverse = power_of_two(tl.maximum(carried, tl.max(weight, 0) * 2.0**-14))
        update = tl.dot(load_value_codes(ptr, RECORD), (weight * inverse[None, :]).to(tl.float16))
        # tl.fma keeps the running sum out of the tensor core, which truncates instead of rounding.
        acc = tl.fma(acc, (carried * inverse)[None, :], update)

    acc = acc * acc_unit[None, :] + tl.sum(zero_total, 0)[None, :]
    return Softmax(peak, nan_unless(sound, tl.sum(total, 0)), tl.trans(rotate(tl.trans(acc))))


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
    head, tile = tl.program_id(0), tl.program_id(1)
    tokens = tl.minimum(task.count - task.offset, partials.task_tokens)
    if tile * COLUMNS < tokens * SPEC.group:
        queries = queries_of(task, head, tile * COLUMNS + tl.arange(0, COLUMNS), tokens, SPEC.group)
        pages = task.paged - task.first_page
        state = empty_softmax(COLUMNS, SPEC.record.width, 0)
        if first < pages:
            last_page = task.first_page + tl.minimum(last, pages)
            state = _attend_pages(call, options, task, head, queries, task.first_page + first, last_page, SPEC)
        if last > pages:
            start = task.paged * PAGE + tl.maximum(first - pages, 0) * UNIT_TOKENS
            end = tl.minimum(task.paged * PAGE + (last - pages) * UNIT_TOKENS, position_of(task, tokens - 1) + 1)
            state = attend_exact(state, call, options, task, head, queries, start, end, UNIT_TOKENS, 0, SPEC)

        ptr = partial_ptr(partials, part, queries.row - task.row, queries.head, SPEC)
        channel = tl.arange(0, SPEC.record.width)[:, None]
        tl.store(ptr[None, :] + channel, state.acc, mask=queries.live[None, :] & (channel < HEAD_DIM))
        tl.store(ptr + HEAD_DIM, state.peak, mask=queries.live)
        # A merging program may see only some channels, but a non-finite one must make the whole row NaN.
        tl.store(ptr + HEAD_DIM + 1, nan_unless(all_within(state.acc, FP32_MAX, 0), state.total), mask=queries.live)


@triton.jit(do_not_specialize=["rows", "num_pages", "table_width", "task_tokens"])
def decode(
    q: Strided,
    k: Strided,
    v: Strided,
    layer: Pointers,
    attention: Options,
    scratch_ptr: tl.tensor,
    rows: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    task_tokens: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (KV heads, column tiles, workers)."""
    call = Call(q, k, v, layer, rows, num_pages, table_width)
    worker, partials = tl.program_id(2), Partials(scratch_ptr, tl.num_programs(2), task_tokens)
    wait_for_previous(SPEC)
    let_next_start(SPEC)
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
