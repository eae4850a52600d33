"""One KV head's attention for a tile of queries, over a stretch of a sequence's pages and exact tokens."""

from __future__ import annotations

import math

from numba import float32, uint8

from kvquant.format.layout import BLOCK, PAGE, PARTIAL_EXTRA, UNIT_TOKENS
from kvquant.kernels.cpu.arguments import (
    APPENDS,
    COLUMNS,
    Call,
    Span,
    Work,
)
from kvquant.kernels.cpu.functions import inline, jit
from kvquant.kernels.cpu.lanes import LANES, full, load, store, sum_of
from kvquant.kernels.cpu.numerics import FP32_MAX
from kvquant.kernels.cpu.pages import attend_page
from kvquant.kernels.cpu.pointers import Address, copy_bytes, is_set, view
from kvquant.kernels.cpu.products import FLOAT, Tile, multiply, transpose
from kvquant.kernels.cpu.shuffles import NORMALIZER, hadamard
from kvquant.kernels.cpu.softmax import reach_of, weigh, write_output
from kvquant.kernels.cpu.tokens import load_exact, locate, page_number, record_of, widen


@jit
def clear(start: Address, count: int) -> None:
    for i in range(0, count, LANES):
        store(start + i, full(0, float32))


@inline
def _begin(call: Call, work: Work, task: Span, head: int, first_pair: int, columns: int) -> None:
    """Load the task's (token, query head) pairs from `first_pair` on, and start their softmax."""
    dim, group = call.head_dim, call.q_heads // call.kv_heads
    for column in range(columns):
        token, q_head = (first_pair + column) // group, head * group + (first_pair + column) % group
        element = (task.row + token) * call.q_token_stride + q_head * call.q_head_stride
        query, placed = work.queries + column * dim, work.placed + column * dim
        widen(call, query, call.q + element * call.element_bytes, call.q_channel_stride)
        for block in range(dim // BLOCK):
            for i in range(BLOCK):
                placed[block * BLOCK + i] = query[i * (dim // BLOCK) + block]
        # A query that appends nothing stands at the last token.
        work.positions[column] = task.length - 1 + call.plan[APPENDS] * (task.offset + token + 1)
        work.slopes[column] = call.slopes[q_head] / call.scale if is_set(call.slopes) else 0
        work.peaks[column] = -FP32_MAX  # finite, so that a query with nothing to see never computes inf - inf
    clear(work.acc, columns * dim)
    clear(work.totals, columns * LANES)
    clear(work.offsets, columns * LANES)


@inline
def _attend_pages(call: Call, work: Work, task: Span, head: int, columns: int, first: int, last: int) -> None:
    """Exact pages are only checked here. Their tokens are read with the ring's."""
    for index in range(first, last):
        page = page_number(call, task.table_row, index)
        following = page_number(call, task.table_row, min(index + 1, last - 1))
        if page >= 0:
            if not call.exact:
                ahead = record_of(call, following, head)
                attend_page(call, work, columns, index * PAGE, record_of(call, page, head), ahead)
        else:
            for column in range(columns):
                work.totals[column * LANES] = math.nan
    for column in range(columns):
        offset = sum_of(load(work.offsets + column * LANES))
        for channel in range(column * call.head_dim, (column + 1) * call.head_dim, LANES):
            store(work.acc + channel, hadamard(load(work.acc + channel) + offset) * NORMALIZER)


@inline
def _attend_exact(call: Call, work: Work, task: Span, head: int, columns: int, start: int, end: int) -> None:
    """Add the unquantized tokens at positions [start, end), causally."""
    dim, pace = call.head_dim, 32 * call.element_bytes
    keys, values = Tile(work.matrix, FLOAT, 32, dim, LANES, 1, 1), Tile(work.tokens, FLOAT, 32, LANES, dim, 1, 1)
    for column in range(columns):
        work.units[column] = 1
    for first in range(start, end, LANES):
        count = min(LANES, end - first)
        load_exact(call, work.tokens, task, head, 0, first, first + count)
        clear(work.tokens + count * dim, (LANES - count) * dim)
        transpose(work.matrix, work.tokens, LANES, dim)
        clear(work.scores, columns * LANES)
        ahead, _ = locate(call, task, head, 1, first)
        multiply(work.scores, work.queries, work.units, columns, keys, ahead, pace)
        weigh(call, work, columns, first, LANES)
        load_exact(call, work.tokens, task, head, 1, first, first + count)
        ahead, _ = locate(call, task, head, 0, first + LANES)
        multiply(work.acc, work.scores, work.units, columns, values, ahead, pace)


@inline
def _position_of_unit(task: Span, unit: int) -> int:
    pages = task.paged - task.first_page
    return (task.first_page + min(unit, pages)) * PAGE + max(unit - pages, 0) * UNIT_TOKENS


@inline
def partial_of(call: Call, part: int, token: int, head: int) -> Address:
    """Share s leaves its result for task t in part s + t, which no other pair has."""
    return call.partials + ((part * call.task_tokens + token) * call.q_heads + head) * (call.head_dim + PARTIAL_EXTRA)


@jit
def attend_tile(
    call: Call, work: Work, task: Span, head: int, first_pair: int, first: int, last: int, part: int
) -> None:
    """One tile of queries over the task's units [first, last): its pages, then its exact tokens.

    The results go to `part` of the partial results, or for -1 to the output.
    """
    dim, group = call.head_dim, call.q_heads // call.kv_heads
    tokens = task.tokens if part < 0 else min(task.tokens - task.offset, call.task_tokens)
    columns = min(COLUMNS, tokens * group - first_pair)
    _begin(call, work, task, head, first_pair, columns)
    seen_from = max(0, work.positions[0] - reach_of(call, work.positions[0]) + 1) if call.window else 0
    first_page, last_page = max(task.first_page + first, seen_from // PAGE), min(task.first_page + last, task.paged)
    if first_page < last_page:
        _attend_pages(call, work, task, head, columns, first_page, last_page)
    pages = task.paged - task.first_page
    start = _position_of_unit(task, first if call.exact else max(first, pages))
    start = max(start, seen_from // LANES * LANES)
    end = min(_position_of_unit(task, last), work.positions[columns - 1] + 1)
    _attend_exact(call, work, task, head, columns, start, end)

    for column in range(columns):
        token, q_head = (first_pair + column) // group, head * group + (first_pair + column) % group
        acc, total = work.acc + column * dim, sum_of(load(work.totals + column * LANES))
        if part < 0:
            write_output(call, task.row + token, q_head, acc, work.peaks[column], total)
        else:
            partial = partial_of(call, part, token, q_head)
            copy_bytes(view(partial, uint8), view(acc, uint8), 4 * dim)
            partial[dim], partial[dim + 1] = work.peaks[column], total
