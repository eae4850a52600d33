"""A step's second launch: it turns the decode workers' partial results into rows, and keeps the short tasks' tokens."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import SHORT_STEP, Call, Outputs, Partials, Pointers, Spec, strided_inputs
from kvquant.kernels.triton.numerics import FP32_MAX
from kvquant.kernels.triton.overlap import let_next_start, wait_for_previous
from kvquant.kernels.triton.recent import keep_query, keep_tokens, sampled_head
from kvquant.kernels.triton.softmax import Queries, Softmax, decay, empty_softmax, store_outputs
from kvquant.kernels.triton.tasks import TASKS, TOKENS, Task, count_call, load_share, load_task, partial_ptr

WARPS = tl.constexpr(4)


class Tiles(NamedTuple):
    """The kernel's settings, as a Spec for each."""

    few: Spec
    many: Spec


@triton.jit
def _merge_parts(
    partials: Partials,
    first: tl.tensor,
    end: tl.tensor,
    token: tl.tensor,
    heads: tl.tensor,
    channel: tl.tensor,
    options: Options,
    SPEC: tl.constexpr,
) -> Softmax:
    """Parts [first, end) of one token, with acc as [heads, channels]."""
    HEAD_DIM: tl.constexpr = SPEC.record.head_dim
    peak, total, acc = empty_softmax(SPEC.tile.heads, SPEC.tile.channels, 1)
    for start in range(first, end, SPEC.tile.parts):
        part = start + tl.arange(0, SPEC.tile.parts)[:, None]
        ptr = partial_ptr(partials, part, token, heads[None, :], SPEC)
        mask = (part < end) & (heads < SPEC.q_heads)[None, :]
        part_peak = tl.load(ptr + HEAD_DIM, mask=mask, other=-FP32_MAX)
        part_total = tl.load(ptr + HEAD_DIM + 1, mask=mask, other=0.0)
        if SPEC.spans > 1:  # the second program's sum is the same, unless only its channels were spoiled
            part_total += 0 * tl.load(ptr + HEAD_DIM + 2, mask=mask, other=0.0)
        part_mask = mask[:, :, None] & (channel < HEAD_DIM)[None, None, :]
        part_acc = tl.load(ptr[:, :, None] + channel[None, None, :], mask=part_mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(part_peak, 0))
        alpha, weight = decay(peak, new_peak, options), decay(part_peak, new_peak[None, :], options)
        total = total * alpha + tl.sum(part_total * weight, 0)
        acc = acc * alpha[:, None] + tl.sum(part_acc * weight[:, :, None], 0)
        peak = new_peak
    return Softmax(peak, total, acc)


@triton.jit
def _keep(call: Call, task: Task, token: tl.tensor, heads: tl.tensor, channel: tl.tensor, SPEC: tl.constexpr) -> None:
    """The slots lie further back than any read of the step, so the decode kernel may still be running."""
    head, live = (heads // SPEC.group)[:, None], (heads < SPEC.q_heads)[:, None]
    position = tl.zeros_like(head) + (task.length + task.offset + token)
    keep_tokens(call, task, head, position, channel[None, :], live & (heads[:, None] == head * SPEC.group), SPEC)
    sampled = live & (heads[:, None] == sampled_head(head, position, SPEC.group))
    keep_query(call, task, head, position, channel[None, :], sampled, SPEC.group, SPEC)


@triton.jit
def _clear_padding(outputs: Outputs, tokens: tl.tensor, rows: tl.tensor, SPEC: tl.constexpr) -> None:
    """Zeros, and a log-sum-exp of -inf, in this program's share of the rows from `tokens` on."""
    HEAD_DIM: tl.constexpr = SPEC.record.head_dim
    end, channel = rows * SPEC.q_heads, tl.arange(0, SPEC.record.width)[None, :]
    for first in range(tokens * SPEC.q_heads + tl.program_id(0) * WARPS, end, tl.num_programs(0) * WARPS):
        pair = (first + tl.arange(0, WARPS)).to(tl.int64)
        mask = (pair < end)[:, None] & (channel < HEAD_DIM)
        tl.store(outputs.out_ptr + pair[:, None] * HEAD_DIM + channel, 0.0, mask=mask)
        if outputs.lse_ptr is not None:
            tl.store(outputs.lse_ptr + pair, float("-inf"), mask=pair < end)


@triton.jit
def _merge_tile(
    call: Call,
    options: Options,
    outputs: Outputs,
    partials: Partials,
    tasks: tl.tensor,
    share: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """The programs count through the tasks, their tokens, and the tiles of heads and of channels."""
    HEAD_TILES: tl.constexpr = (SPEC.q_heads + SPEC.tile.heads - 1) // SPEC.tile.heads
    CHANNEL_TILES: tl.constexpr = (SPEC.record.head_dim + SPEC.tile.channels - 1) // SPEC.tile.channels
    row, tile = tl.program_id(0) // CHANNEL_TILES // HEAD_TILES, tl.program_id(0) // CHANNEL_TILES
    index, token = row // partials.task_tokens, row % partials.task_tokens
    if index < tasks:
        heads = tile % HEAD_TILES * SPEC.tile.heads + tl.arange(0, SPEC.tile.heads)
        channel = tl.program_id(0) % CHANNEL_TILES * SPEC.tile.channels + tl.arange(0, SPEC.tile.channels)
        task = load_task(call.layer.plan_ptr, index, call.rows)
        if (task.offset + token < task.count) & (task.count <= SHORT_STEP):
            if task.append == 1:
                _keep(call, task, token, heads, channel, SPEC)
            first, end = task.first_unit // share + index, tl.cdiv(task.end_unit, share) + index
            wait_for_previous(SPEC)
            state = _merge_parts(partials, first, end, token, heads, channel, options, SPEC)
            queries = Queries(task.row + token, heads, 0, heads < SPEC.q_heads, 0)
            store_outputs(outputs, state, queries, channel, options, SPEC)


@triton.jit(do_not_specialize=["rows", "task_tokens", "workers", "few_tasks"])
def merge(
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
    scratch_ptr: tl.tensor,
    rows: tl.tensor,
    task_tokens: tl.tensor,
    workers: tl.tensor,
    few_tasks: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """It chooses its tile by the plan's tasks, since a graph's rows do not tell how many sequences are live.

    The grid has programs enough for either tile. All but the merging itself overlaps decode.
    """
    q, k, v = strided_inputs(q_ptr, k_ptr, v_ptr, strides)
    layer, outputs = Pointers(plan_ptr, pages_ptr, recent_ptr, table_ptr, rings_ptr), Outputs(out_ptr, lse_ptr)
    call, partials = Call(q, k, v, layer, rows, 0, 0, 0), Partials(scratch_ptr, workers, task_tokens)
    let_next_start(SPEC.overlap.following)
    tasks, tokens, share = tl.load(plan_ptr + TASKS), tl.load(plan_ptr + TOKENS), load_share(plan_ptr, workers)
    FEW: tl.constexpr = SPEC.tile.few
    MANY: tl.constexpr = SPEC.tile.many
    if tasks <= few_tasks:
        _merge_tile(call, attention, outputs, partials, tasks, share, FEW)
    else:
        _merge_tile(call, attention, outputs, partials, tasks, share, MANY)
    _clear_padding(outputs, tokens, rows, SPEC)
    count_call(plan_ptr, rows)
    if tl.program_id(0) == 0:  # even with nothing to merge, this launch must not end before decode does
        wait_for_previous(SPEC)
