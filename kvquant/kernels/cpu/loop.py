"""Dealing a step's attention to threads, and merging what they find.

As on a GPU, the short tasks' work lies end to end in units, and is cut into equal shares whose partial results are
merged in order. A share reads the segments of pages that start in it. A chunk is cut into tiles of queries instead.
The cuts follow from the plan alone, so the result does not depend on how many threads there are or on which takes what.
"""

from __future__ import annotations

import math

from numba import float32

from kvquant.format.layout import HEADER, SHORT_STEP, Task
from kvquant.kernels.cpu.arguments import NEXT_ITEM, NEXT_TILE, Call, Queries, count_call, load_task
from kvquant.kernels.cpu.attention import attend_tile, partial_of
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, fma, full, load, store
from kvquant.kernels.cpu.noise import LEAST_SEGMENT, segment_of
from kvquant.kernels.cpu.numerics import FP32_MAX
from kvquant.kernels.cpu.pointers import is_set, opaque, take
from kvquant.kernels.cpu.softmax import decay, write_output
from kvquant.kernels.cpu.tokens import append, narrow
from kvquant.kernels.cpu.work import COLUMNS, Work, clear, column_of


@inline
def _short_tokens(call: Call, task: Task) -> int:
    return min(task.tokens - task.offset, call.task_tokens) if task.tokens <= SHORT_STEP else 0


@inline
def _last_start(call: Call, task: Task) -> int:
    """The unit at which a short task's last segment starts."""
    segment = segment_of(call, task)
    return task.unit + max(task.paged - task.first_page - 1, 0) // segment * segment


@jit
def _cut(call: Call) -> tuple[int, int]:
    """A share's units, and the number of shares. No segment is longer, so none is empty in the middle of a task."""
    share, last = max(LEAST_SEGMENT, (call.plan[HEADER.units] + call.workers - 1) // call.workers), -1
    for index in range(call.plan[HEADER.tasks]):
        task = load_task(call, index)
        if _short_tokens(call, task) > 0:
            share, last = max(share, segment_of(call, task)), _last_start(call, task)
    return share, last // share + 1


@inline
def _page_at(call: Call, task: Task, unit: int) -> int:
    """The first page of the segment that starts at this unit of the step, or next after it."""
    segment = segment_of(call, task)
    return min(task.first_page + (max(unit - task.unit, 0) + segment - 1) // segment * segment, task.paged)


@inline
def _read_chunks(call: Call, work: Work) -> None:
    """An item is a KV head and a tile of queries. Items only rise, so a thread walks the plan once."""
    item, passed = take(call.progress + NEXT_TILE, 1), 0
    for index in range(call.plan[HEADER.tasks]):
        task = load_task(call, index)
        pairs = task.tokens * (call.q_heads // call.kv_heads) if task.tokens > SHORT_STEP else 0
        tiles = (pairs + COLUMNS - 1) // COLUMNS
        while item < passed + tiles * call.kv_heads:
            head, tile = (item - passed) // tiles, tiles - 1 - (item - passed) % tiles  # the longest first
            queries = Queries(head, 1, tile * COLUMNS, min(COLUMNS, pairs - tile * COLUMNS))
            attend_tile(call, work, task, queries, task.first_page, task.paged, -1)
            item = take(call.progress + NEXT_TILE, 1)
        passed += tiles * call.kv_heads


@inline
def _read_share(
    call: Call, work: Work, share: int, number: int, first_task: int, first_head: int, end_head: int
) -> int:
    """Returns the first task that this share or a later one may reach."""
    for index in range(first_task, call.plan[HEADER.tasks]):
        task = load_task(call, index)
        first_share, last_share = task.unit // share, _last_start(call, task) // share
        if first_share > number:
            break
        if last_share < number:
            first_task = index + 1
            continue
        first, last = _page_at(call, task, number * share), _page_at(call, task, (number + 1) * share)
        pairs = _short_tokens(call, task) * (call.q_heads // call.kv_heads)
        for pair in range(0, pairs, COLUMNS):
            columns = min(COLUMNS, pairs - pair)
            for head in range(first_head, end_head, COLUMNS // columns):
                queries = Queries(head, min(COLUMNS // columns, end_head - head), pair, columns)
                attend_tile(call, work, task, queries, first, last, number + index)
    return first_task


@inline
def read(call: Call, work: Work) -> None:
    """After the chunks, an item is a KV head and a share.

    A thread takes many heads of a share at first, and fewer towards the end, so that all threads finish together.
    """
    if call.has_chunks:
        _read_chunks(call, work)
    (share, shares), heads = _cut(call), call.kv_heads
    item, first_task = 0, 0
    while item < shares * heads:
        left = shares * heads - max(item, call.progress[NEXT_ITEM])
        count = max(1, min(heads, left // (2 * call.threads)))
        item = take(call.progress + NEXT_ITEM, count)
        end = min(item + count, shares * heads)
        while item < end:
            number, head = item // heads, item % heads
            first_task = _read_share(call, work, share, number, first_task, head, min(heads, head + end - item))
            item = min(end, (number + 1) * heads)


@inline
def _merge_row(call: Call, work: Work, row: int, token: int, head: int, first_part: int, end_part: int) -> None:
    dim, acc = call.head_dim, column_of(work, 0).acc
    peak, total = float32(-FP32_MAX), float32(0)
    for part in range(first_part, end_part):
        peak = max(peak, partial_of(call, part, token, head)[dim])
    clear(acc, dim)
    for part in range(first_part, end_part):
        partial = partial_of(call, part, token, head)
        weight = decay(call, partial[dim], peak)
        total += weight * partial[dim + 1]
        channel = 0
        while channel < dim:
            store(acc + channel, fma(load(partial + channel), weight, load(acc + channel)))
            channel = opaque(channel + LANES)
    write_output(call, row, head, acc, peak, total)


@inline
def finish(call: Call, work: Work) -> None:
    """Merge each short task's partial results, and keep its tokens. One more item writes the padding's zeros."""
    tasks, (share, _) = call.plan[HEADER.tasks], _cut(call)
    index = take(call.progress + NEXT_ITEM, 1)
    while index < tasks:
        task = load_task(call, index)
        first, last = task.unit // share, _last_start(call, task) // share
        for token in range(_short_tokens(call, task)):
            for head in range(call.q_heads):
                _merge_row(call, work, task.row + token, token, head, first + index, last + index + 1)
        if call.plan[HEADER.append] and task.offset == 0 and task.tokens <= SHORT_STEP:
            for head in range(call.kv_heads):
                append(call, task, head)
        index = take(call.progress + NEXT_ITEM, 1)
    if index == tasks:
        count_call(call)
        for pair in range(call.plan[HEADER.tokens] * call.q_heads, call.rows * call.q_heads):
            for channel in range(0, call.head_dim, LANES):
                narrow(call, pair * call.head_dim + channel, full(0, float32))
            if is_set(call.lse):
                call.lse[pair] = -math.inf
