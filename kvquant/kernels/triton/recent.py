"""A sequence's ring: its recent tokens, and the queries that its next pages will be rounded for."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.triton.arguments import PAGE, RING, SAMPLE_STRIDE, SAMPLES, Call, Strided
from kvquant.kernels.triton.tasks import Task, element_ptr

RING_ROWS = tl.constexpr(layout.RING_ROWS)


@triton.jit
def _row_ptr(call: Call, task: Task, head: tl.tensor, half: tl.tensor, row: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    slot = task.slot if call.layer.rings_ptr is None else tl.load(call.layer.rings_ptr + task.table_row)
    ring = call.layer.recent_ptr + slot.to(tl.int64) * SPEC.ring_stride
    return ring + ((head * 2 + half) * RING_ROWS + row) * SPEC.record.head_dim


@triton.jit
def _token_ptr(
    call: Call, task: Task, head: tl.tensor, position: tl.tensor, VALUES: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    return _row_ptr(call, task, head, VALUES, position & (RING - 1), SPEC)


@triton.jit
def _query_ptr(call: Call, task: Task, head: tl.tensor, position: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return _row_ptr(call, task, head, position // PAGE % 2, RING + position % PAGE // SAMPLE_STRIDE, SPEC)


@triton.jit
def _input_ptr(x: Strided, task: Task, head: tl.tensor, position: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return element_ptr(x, task.row - task.offset + position - task.length, head, channel)


@triton.jit
def sampled_head(head: tl.tensor, position: tl.tensor, group: tl.tensor) -> tl.tensor:
    """The query head whose turn it is for this KV head. The turns start again with a page, once all have had one."""
    heads = tl.maximum(group, 1)
    return head * group + position // SAMPLE_STRIDE % (tl.cdiv(heads, SAMPLES) * SAMPLES) % heads


@triton.jit
def load_exact(
    call: Call,
    task: Task,
    head: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    VALUES: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Unquantized keys or values: from the ring before the step's first position, from its inputs after."""
    recent = _token_ptr(call, task, head, position, VALUES, SPEC) + channel
    fresh = _input_ptr(call.v if VALUES else call.k, task, head, position, channel)
    return tl.load(tl.where(position < task.length, recent, fresh), mask=mask, other=0.0)


@triton.jit
def load_sampled(
    call: Call,
    task: Task,
    head: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    group: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The same for sampled queries. A `group` of 0 says that the step has none, and they count as zero."""
    recent = _query_ptr(call, task, head, position, SPEC) + channel
    fresh = _input_ptr(call.q, task, sampled_head(head, position, group), position, channel)
    known = position < task.length + tl.where(group > 0, task.count, 0)
    return tl.load(tl.where(position < task.length, recent, fresh), mask=mask & known, other=0.0)


@triton.jit
def keep_tokens(
    call: Call,
    task: Task,
    head: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Put new tokens in the ring. `position` and `wanted` are columns, and `head` may be one."""
    mask = wanted & (channel < SPEC.record.head_dim)
    k = tl.load(_input_ptr(call.k, task, head, position, channel), mask=mask)
    v = tl.load(_input_ptr(call.v, task, head, position, channel), mask=mask)
    tl.store(_token_ptr(call, task, head, position, False, SPEC) + channel, k, mask=mask)
    tl.store(_token_ptr(call, task, head, position, True, SPEC) + channel, v, mask=mask)


@triton.jit
def keep_query(
    call: Call,
    task: Task,
    head: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    group: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """The same for their queries, at those positions that give one."""
    mask = wanted & (position % SAMPLE_STRIDE == SAMPLE_STRIDE - 1) & (channel < SPEC.record.head_dim)
    q = load_sampled(call, task, head, position, channel, mask, group, SPEC)
    tl.store(_query_ptr(call, task, head, position, SPEC) + channel, q, mask=mask)
