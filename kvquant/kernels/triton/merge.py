"""A step's second launch: it turns the decode workers' partial results into rows, and keeps the short tasks' tokens."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import SHORT_STEP, Call, Outputs, Partials, Pointers, Strided
from kvquant.kernels.triton.numerics import FP32_MAX
from kvquant.kernels.triton.overlap import wait_for_previous
from kvquant.kernels.triton.recent import keep_query, keep_tokens, sampled_head
from kvquant.kernels.triton.softmax import Queries, Softmax, decay, empty_softmax, store_outputs
from kvquant.kernels.triton.tasks import TASKS, TOKENS, Task, count_call, load_share, load_task, partial_ptr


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
def _clear_padding(
    outputs: Outputs, tokens: tl.tensor, rows: tl.tensor, heads: tl.tensor, channel: tl.tensor, SPEC: tl.constexpr
) -> None:
    """Zeros, and a log-sum-exp of -inf, in this program's share of the rows from `tokens` on."""
    live = heads < SPEC.q_heads
    for row in range(tokens + tl.program_id(0), rows, tl.num_programs(0)):
        pair = (row * SPEC.q_heads + heads).to(tl.int64)
        mask = live[:, None] & (channel < SPEC.record.head_dim)[None, :]
        tl.store(outputs.out_ptr + pair[:, None] * SPEC.record.head_dim + channel[None, :], 0.0, mask=mask)
        if outputs.lse_ptr is not None:
            tl.store(outputs.lse_ptr + pair, float("-inf"), mask=live)


@triton.jit(do_not_specialize=["rows", "workers", "task_tokens"])
def merge(
    q: Strided,
    k: Strided,
    v: Strided,
    layer: Pointers,
    attention: Options,
    outputs: Outputs,
    scratch_ptr: tl.tensor,
    rows: tl.tensor,
    task_tokens: tl.tensor,
    workers: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (tasks * task_tokens, tiles of heads, tiles of channels). All but the merging itself overlaps decode."""
    call = Call(q, k, v, layer, rows, 0, 0, 0)
    index, token = tl.program_id(0) // task_tokens, tl.program_id(0) % task_tokens
    heads = tl.program_id(1) * SPEC.tile.heads + tl.arange(0, SPEC.tile.heads)
    channel = tl.program_id(2) * SPEC.tile.channels + tl.arange(0, SPEC.tile.channels)
    task, share = load_task(layer.plan_ptr, index, rows), load_share(layer.plan_ptr, workers)
    tasks, tokens = tl.load(layer.plan_ptr + TASKS), tl.load(layer.plan_ptr + TOKENS)
    live = (index < tasks) & (task.offset + token < task.count) & (task.count <= SHORT_STEP)
    first = task.first_unit // share
    end = tl.where(task.end_unit > task.first_unit, tl.cdiv(task.end_unit, share), first)
    if live & (task.append == 1):
        _keep(call, task, token, heads, channel, SPEC)
    _clear_padding(outputs, tokens, rows, heads, channel, SPEC)
    count_call(layer.plan_ptr, rows)

    wait_for_previous(SPEC)
    if live:
        partials = Partials(scratch_ptr, workers, task_tokens)
        state = _merge_parts(partials, first + index, end + index, token, heads, channel, attention, SPEC)
        queries = Queries(task.row + token, heads, 0, heads < SPEC.q_heads, 0)
        store_outputs(outputs, state, queries, channel, attention, SPEC)
