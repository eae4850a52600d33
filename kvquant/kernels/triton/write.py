"""The kernels that write pages: `write` for one layer's whole step, and `write_pages` for all layers' short tasks."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.triton.arguments import (
    PAGE,
    RING,
    SAMPLE_STRIDE,
    SAMPLES,
    SHORT_STEP,
    Call,
    Pointers,
    Strided,
    strided_inputs,
)
from kvquant.kernels.triton.codec import exact_ptr, load_order, to_places
from kvquant.kernels.triton.encoder import write_keys, write_values
from kvquant.kernels.triton.recent import keep_query, keep_tokens, load_exact, load_sampled
from kvquant.kernels.triton.tasks import (
    ANY_ROWS,
    APPEND,
    COUNT,
    LENGTH,
    OFFSET,
    TASKS,
    WIDTH,
    Task,
    after_step,
    count_call,
    find_tile,
    load_page_id,
    load_task,
    record_ptr,
)

RING_TILE = tl.constexpr(32)
SCANNED = tl.constexpr(256)  # rows of the plan that are looked at together


@triton.jit
def _write_page(
    call: Call, task: Task, head: tl.tensor, index: tl.tensor, group: tl.tensor, SPEC: tl.constexpr
) -> None:
    """Quantize the sequence's page number `index`, if the table keeps it."""
    RECORD: tl.constexpr = SPEC.record
    ptr, kept = record_ptr(call, load_page_id(call, task, index, True), head, SPEC)
    if kept:
        position, channel = index * PAGE + tl.arange(0, PAGE)[:, None], tl.arange(0, RECORD.width)[None, :]
        v = load_exact(call, task, head, position, channel, channel < RECORD.head_dim, True, SPEC)
        if RECORD.exact:
            real, token = channel < RECORD.head_dim, tl.arange(0, PAGE)[:, None]
            k = load_exact(call, task, head, position, channel, real, False, SPEC)
            tl.store(exact_ptr(ptr, token, 0, k.dtype, RECORD.head_dim) + channel, k, mask=real)
            tl.store(exact_ptr(ptr, token, 1, v.dtype, RECORD.head_dim) + channel, v, mask=real)
        else:
            sink = write_values(ptr, v.to(tl.float32), RECORD)
            channel, real = load_order(RECORD)
            sampled = index * PAGE + tl.arange(0, SAMPLES)[:, None] * SAMPLE_STRIDE + (SAMPLE_STRIDE - 1)
            q = load_sampled(call, task, head, sampled, channel, real, group, SPEC)
            k = load_exact(call, task, head, position, channel, real, False, SPEC)
            anchor = load_exact(call, task, head, index * PAGE + sink, channel, real, False, SPEC)
            write_keys(ptr, to_places(k), to_places(anchor), to_places(q), RECORD)


@triton.jit
def _keep_recent(call: Call, task: Task, head: tl.tensor, group: tl.tensor, SPEC: tl.constexpr) -> None:
    end, channel = task.length + task.count, tl.arange(0, SPEC.record.width)[None, :]
    for start in range(tl.maximum(task.length, end - RING), end, RING_TILE):
        position = tl.arange(0, RING_TILE)[:, None] + start
        keep_tokens(call, task, head, position, channel, position < end, SPEC)
        keep_query(call, task, head, position, channel, position < end, group, SPEC)


@triton.jit(do_not_specialize=["rows", "num_pages", "table_width", "table_stride", "group", "counts"])
def write(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    strides: tl.tuple,
    plan_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    table_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    rows: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    group: tl.tensor,
    counts: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (rows / PAGE + tasks, KV heads). A `group` of 0 says that q is not to be read."""
    q, k, v = strided_inputs(q_ptr, k_ptr, v_ptr, strides)
    layer = Pointers(plan_ptr, pages_ptr, recent_ptr, table_ptr, rings_ptr)
    call, head = Call(q, k, v, layer, rows, num_pages, table_width, table_stride), tl.program_id(1)
    if counts != 0:
        count_call(layer.plan_ptr, rows)
    task, tile = find_tile(layer.plan_ptr, tl.program_id(0), rows, 1, PAGE)
    if (tl.load(layer.plan_ptr + TASKS) > 0) & (task.offset == 0) & (task.append == 1):
        index = task.length // PAGE + tile
        if (index + 1) * PAGE <= task.length + task.count:
            _write_page(call, task, head, index, group, SPEC)
        # Only the first page has tokens in the ring, so its program is the one that may overwrite them.
        if tile == 0:
            tl.debug_barrier()
            _keep_recent(call, task, head, group, SPEC)


@triton.jit
def _select(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    ptr = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        ptr = tl.where(index == other, pointers[other], ptr)
    return ptr


@triton.jit
def _fills_page(plan_ptr: tl.tensor, index: tl.tensor, tasks: tl.tensor) -> tl.tensor:
    """Which of these tasks are the first of a sequence whose short step fills a page."""
    ptr, mask = plan_ptr + (index + 1) * WIDTH, index < tasks
    length, count = tl.load(ptr + LENGTH, mask=mask, other=0), tl.load(ptr + COUNT, mask=mask, other=0)
    return (tl.load(ptr + OFFSET, mask=mask, other=0) == 0) & (count <= SHORT_STEP) & (length % PAGE + count >= PAGE)


@triton.jit(do_not_specialize=["num_pages", "table_width", "table_stride"])
def write_pages(
    pages: tl.tuple,
    recent: tl.tuple,
    rings: tl.tuple,
    plan_ptr: tl.tensor,
    table_ptr: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    table_stride: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: (KV heads, layers, any number). The programs along the last axis take the filled pages in turns."""
    own = tl.program_id(1)
    layer = Pointers(
        plan_ptr, _select(pages, own), _select(recent, own), table_ptr, None if rings is None else _select(rings, own)
    )
    unread = Strided(layer.recent_ptr, 0, 0, 1)
    call = Call(unread, unread, unread, layer, 0, num_pages, table_width, table_stride)
    tasks, passed = tl.load(plan_ptr + TASKS) * tl.load(plan_ptr + APPEND), 0
    for start in range(0, tasks, SCANNED):
        index = start + tl.arange(0, SCANNED)
        fills = _fills_page(plan_ptr, index, tasks).to(tl.int32)
        mine = (fills == 1) & ((passed + tl.cumsum(fills, 0) - 1) % tl.num_programs(2) == tl.program_id(2))
        passed += tl.sum(fills)
        found = tl.min(tl.where(mine, index, tasks))
        while found < tasks:
            task = load_task(plan_ptr, found, ANY_ROWS)
            _write_page(call, after_step(task), tl.program_id(0), task.length // PAGE, 0, SPEC)
            found = tl.min(tl.where(mine & (index > found), index, tasks))
