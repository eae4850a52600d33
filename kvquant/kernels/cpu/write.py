"""Dealing the records that a step fills to threads."""

from __future__ import annotations

from kvquant.format.layout import HEADER, PAGE, SAMPLE_STRIDE, SAMPLES, SHORT_STEP, Task
from kvquant.kernels.cpu.arguments import NEXT_ITEM, Call, count_call, load_task
from kvquant.kernels.cpu.encoder import write_keys, write_values
from kvquant.kernels.cpu.fetching import Fetch
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.pointers import LINE, Address, is_set, take
from kvquant.kernels.cpu.tokens import (
    KEYS,
    QUERIES,
    VALUES,
    append,
    copy_channels,
    in_exact_record,
    load_exact,
    locate,
    page_number,
    place,
    record_of,
    widen,
)
from kvquant.kernels.cpu.work import Work, writer_area


@jit
def _load_placed(call: Call, target: Address, task: Task, head: int, which: int, position: int) -> None:
    """One key or query, in the order of a key's places. The row after `target` is overwritten."""
    channels, (source, stride) = target + call.head_dim, locate(call, task, head, which, position)
    widen(call, channels, source, stride)
    place(target, channels, call.head_dim)


@inline
def _write_record(call: Call, work: Work, task: Task, head: int, index: int, record: Address) -> None:
    dim, start, area = call.head_dim, index * PAGE, writer_area(work)
    queries, spare = area + PAGE * dim, area + (PAGE + SAMPLES) * dim
    load_exact(
        call, area, task, head, VALUES, start, start + PAGE, Fetch(locate(call, task, head, KEYS, start)[0], LINE // 4)
    )
    sink = write_values(call, record, area, spare)
    for token in range(PAGE):
        _load_placed(call, area + token * dim, task, head, KEYS, start + token)
    for sample in range(SAMPLES):
        _load_placed(call, queries + sample * dim, task, head, QUERIES, start + (sample + 1) * SAMPLE_STRIDE - 1)
    write_keys(call, work, record, area, sink, queries, spare)


@inline
def _copy_record(call: Call, task: Task, head: int, index: int, record: Address) -> None:
    for which in range(QUERIES):
        for position in range(index * PAGE, (index + 1) * PAGE):
            source, stride = locate(call, task, head, which, position)
            copy_channels(call, in_exact_record(call, record, which, position), source, stride)


@inline
def write(call: Call, work: Work) -> None:
    """An item is a KV head and a page of a sequence. Its first page may start in the ring, so that item appends."""
    item, passed, appends = take(call.progress + NEXT_ITEM, 1), 0, is_set(call.k)
    if item == 0 and call.counts:
        count_call(call)
    if not call.plan[HEADER.append]:
        return
    for number in range(call.plan[HEADER.tasks]):
        task = load_task(call, number)
        filled = (task.length % PAGE + task.tokens) // PAGE
        wanted = task.offset == 0 and (appends or task.tokens <= SHORT_STEP)
        items = max(filled, 1) * call.kv_heads if wanted else 0
        while item < passed + items:
            tile, head = (item - passed) // call.kv_heads, (item - passed) % call.kv_heads
            index = task.length // PAGE + tile
            page = page_number(call, task.table_row, index) if filled else -1
            if page >= 0 and call.exact:
                _copy_record(call, task, head, index, record_of(call, page, head))
            elif page >= 0:
                _write_record(call, work, task, head, index, record_of(call, page, head))
            if tile == 0 and appends:
                append(call, task, head)
            item = take(call.progress + NEXT_ITEM, 1)
        passed += items
