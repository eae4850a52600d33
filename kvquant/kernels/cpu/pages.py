"""Attending to a stretch of a sequence's quantized pages."""

from __future__ import annotations

import math

from kvquant.format.layout import PAGE, Task
from kvquant.kernels.cpu.arguments import Call, Queries
from kvquant.kernels.cpu.fetching import reach_for, spread
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.keys import attend_keys, load_key_scales
from kvquant.kernels.cpu.lanes import LANES, load, store
from kvquant.kernels.cpu.noise import bytes_pay, segment_of, start_segment
from kvquant.kernels.cpu.pointers import Address, opaque
from kvquant.kernels.cpu.products import passes
from kvquant.kernels.cpu.shuffles import NORMALIZER, hadamard
from kvquant.kernels.cpu.tokens import KEYS, locate, page_number, record_of
from kvquant.kernels.cpu.values import attend_values, load_value_scales, settle_offset
from kvquant.kernels.cpu.work import Columns, Work, column_of


@jit
def _attend_record(call: Call, work: Work, columns: Columns, page: int, record: Address, ahead: Address) -> None:
    """`page` is its number in the sequence, and `ahead` is the record to be read next. acc stays rotated."""
    reach_for(ahead + call.record_size, call.record_size)
    load_key_scales(call, work, record, ahead)
    load_value_scales(call, work, record, ahead)
    # `unpack` and each pass of the products take a turn for about every 32 bytes of codes.
    fetch = spread(ahead, call.scales, call.scales // 32 * (1 + passes(columns.size)))
    fetch = attend_keys(call, work, columns, page, record, fetch)
    attend_values(call, work, columns, page, record, fetch)


@inline
def attend_pages(call: Call, work: Work, task: Task, queries: Queries, first: int, last: int) -> None:
    """The heads take turns on each page, because their records lie side by side and memory is fastest in that order.

    Exact pages are only checked here. Their tokens are read with the ring's.
    """
    count, segment = queries.heads * queries.pairs, segment_of(call, task)
    work.in_bytes = bytes_pay(call, task)
    for index in range(first, last):
        work.pages_before = (index - task.first_page) % segment
        if work.pages_before == 0 and index > first:
            for number in range(count):
                settle_offset(call, column_of(work, number))
                start_segment(column_of(work, number))
        page = page_number(call, task.table_row, index)
        if index + 1 < task.paged:
            following = record_of(call, page_number(call, task.table_row, index + 1), queries.first_head)
        else:
            following, _ = locate(call, task, queries.first_head, KEYS, task.paged * PAGE)
        if page < 0:
            for number in range(count):
                column_of(work, number).total = math.nan
        elif not call.exact:
            for head in range(queries.heads):
                columns = Columns(column_of(work, head * queries.pairs), queries.pairs)
                record = record_of(call, page, queries.first_head + head)
                ahead = record + call.record_size if head + 1 < queries.heads else following
                _attend_record(call, work, columns, index, record, ahead)
    for number in range(count):
        column = column_of(work, number)
        settle_offset(call, column)
        for channel in range(0, call.head_dim, LANES):
            acc = opaque(column.acc + channel)
            store(acc, hadamard(load(acc)) * NORMALIZER)
