"""Dealing a step's attention to threads, and merging what they find.

As on a GPU, the short tasks' work lies end to end in units, and is cut into equal shares whose partial results are
merged in order. A chunk is cut into tiles of queries instead. The cuts follow from the plan alone, so the result does
not depend on how many threads there are or on which takes what.
"""

from __future__ import annotations

import math

from numba import float32

from kvquant.format.layout import SHORT_STEP
from kvquant.kernels.cpu.arguments import (
    APPENDS,
    COLUMNS,
    NEXT_ITEM,
    TASKS,
    TOKENS,
    UNITS,
    Call,
    Work,
    count_call,
    load_task,
)
from kvquant.kernels.cpu.attention import attend_tile, clear, partial_of
from kvquant.kernels.cpu.functions import inline
from kvquant.kernels.cpu.lanes import LANES, fma, full, load, store
from kvquant.kernels.cpu.numerics import FP32_MAX
from kvquant.kernels.cpu.pointers import is_set, take_next
from kvquant.kernels.cpu.softmax import decay, write_output
from kvquant.kernels.cpu.tokens import append, narrow

LEAST_SHARE = 32  # units. Starting and merging a share costs about as much as one or two


@inline
def _share(call: Call) -> int:
    return max(LEAST_SHARE, (call.plan[UNITS] + call.workers - 1) // call.workers)


@inline
def read(call: Call, work: Work) -> None:
    """Take items until none is left. An item is a KV head and a share, or a KV head and a tile of a chunk."""
    tasks, share, group = call.plan[TASKS], _share(call), call.q_heads // call.kv_heads
    item = take_next(call.progress + NEXT_ITEM)

    # Items only rise, so a thread walks the plan once for the chunks and once for the shares.
    passed = 0
    for index in range(tasks):
        task = load_task(call, index)
        tiles = (task.tokens * group + COLUMNS - 1) // COLUMNS if task.tokens > SHORT_STEP and call.chunked else 0
        while item < passed + tiles * call.kv_heads:
            head, tile = (item - passed) // tiles, tiles - 1 - (item - passed) % tiles  # the longest first
            attend_tile(call, work, task, head, tile * COLUMNS, 0, task.length + task.tokens, -1)
            item = take_next(call.progress + NEXT_ITEM)
        passed += tiles * call.kv_heads

    first_task = 0
    while first_task < tasks:
        number, head = (item - passed) // call.kv_heads, (item - passed) % call.kv_heads
        start, end = number * share, (number + 1) * share
        for index in range(first_task, tasks):
            task = load_task(call, index)
            if task.end_unit <= start:
                first_task = index + 1
            elif task.first_unit >= end:
                break
            elif task.first_unit < task.end_unit:
                first, last = max(start - task.first_unit, 0), min(end, task.end_unit) - task.first_unit
                for pair in range(0, min(task.tokens - task.offset, call.task_tokens) * group, COLUMNS):
                    attend_tile(call, work, task, head, pair, first, last, number + index)
        item = take_next(call.progress + NEXT_ITEM)


@inline
def _merge_row(call: Call, work: Work, row: int, token: int, first_part: int, end_part: int) -> None:
    dim = call.head_dim
    for head in range(call.q_heads):
        peak, total = float32(-FP32_MAX), float32(0)
        for part in range(first_part, end_part):
            peak = max(peak, partial_of(call, part, token, head)[dim])
        clear(work.acc, dim)
        for part in range(first_part, end_part):
            partial = partial_of(call, part, token, head)
            weight = decay(call, partial[dim], peak)
            total += weight * partial[dim + 1]
            for channel in range(0, dim, LANES):
                store(work.acc + channel, fma(load(partial + channel), weight, load(work.acc + channel)))
        write_output(call, row, head, work.acc, peak, total)


@inline
def finish(call: Call, work: Work) -> None:
    """Merge each short task's partial results, and keep its tokens. One more item writes the padding's zeros."""
    tasks, share = call.plan[TASKS], _share(call)
    index = take_next(call.progress + NEXT_ITEM)
    while index < tasks:
        task = load_task(call, index)
        if task.tokens <= SHORT_STEP:
            first = task.first_unit // share
            end = (task.end_unit + share - 1) // share if task.end_unit > task.first_unit else first
            for token in range(min(task.tokens - task.offset, call.task_tokens)):
                _merge_row(call, work, task.row + token, token, first + index, end + index)
            if call.plan[APPENDS] and task.offset == 0:
                for head in range(call.kv_heads):
                    append(call, task, head)
        index = take_next(call.progress + NEXT_ITEM)
    if index == tasks:
        count_call(call)
        for pair in range(call.plan[TOKENS] * call.q_heads, call.rows * call.q_heads):
            for channel in range(0, call.head_dim, LANES):
                narrow(call, pair * call.head_dim + channel, full(0, float32))
            if is_set(call.lse):
                call.lse[pair] = -math.inf
