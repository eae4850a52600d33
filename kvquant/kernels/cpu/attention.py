"""Attention for a tile of queries, over a stretch of a sequence's pages and exact tokens."""

from __future__ import annotations

from numba import float32, uint8

from kvquant.format.layout import HEADER, PAGE, PARTIAL_EXTRA, Task
from kvquant.kernels.cpu.arguments import Call, Queries
from kvquant.kernels.cpu.exact import attend_exact
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, full, load, store
from kvquant.kernels.cpu.noise import start_segment
from kvquant.kernels.cpu.numerics import FP32_MAX
from kvquant.kernels.cpu.pages import attend_pages
from kvquant.kernels.cpu.pointers import Address, copy_bytes, is_set, opaque, view
from kvquant.kernels.cpu.shuffles import hadamard
from kvquant.kernels.cpu.softmax import tokens_seen_at, write_output
from kvquant.kernels.cpu.tokens import place, widen
from kvquant.kernels.cpu.work import EXACT_TOKENS, Column, Work, clear, column_of


@inline
def _token_and_head(call: Call, queries: Queries, column: int) -> tuple[int, int]:
    group, pair = call.q_heads // call.kv_heads, queries.first_pair + column % queries.pairs
    return pair // group, (queries.first_head + column // queries.pairs) * group + pair % group


@inline
def _begin(call: Call, column: Column, task: Task, token: int, q_head: int) -> None:
    """Load the query, and start its softmax."""
    element = (task.row + token) * call.q_token_stride + q_head * call.q_head_stride
    widen(call, column.query, call.q + element * call.element_bytes, call.q_channel_stride)
    place(column.placed, column.query, call.head_dim)
    for block in range(0, call.head_dim, LANES):
        store(column.rotated + block, hadamard(load(opaque(column.placed + block))))
    # A query that appends nothing stands at the last token.
    column.position = task.length - 1 + call.plan[HEADER.append] * (task.offset + token + 1)
    column.slope = call.slopes[q_head] / call.scale if is_set(call.slopes) else 0
    column.peak = -FP32_MAX  # finite, so that a query with nothing to see never computes inf - inf
    column.total = 0
    start_segment(column)
    clear(column.acc, call.head_dim)
    store(column.offset, full(0, float32))


@inline
def partial_of(call: Call, part: int, token: int, head: int) -> Address:
    """Share s leaves its result for task t in part s + t, which no other pair has."""
    return call.partials + ((part * call.task_tokens + token) * call.q_heads + head) * (call.head_dim + PARTIAL_EXTRA)


@jit
def attend_tile(call: Call, work: Work, task: Task, queries: Queries, first: int, last: int, part: int) -> None:
    """The queries over the sequence's pages [first, last). The tokens after its last page go with that page.

    The results go to `part` of the partial results, or for -1 to the output.
    """
    dim, columns = call.head_dim, queries.heads * queries.pairs
    for index in range(columns):
        token, q_head = _token_and_head(call, queries, index)
        _begin(call, column_of(work, index), task, token, q_head)
    earliest, latest = column_of(work, 0).position, column_of(work, queries.pairs - 1).position
    seen_from = max(0, earliest - tokens_seen_at(call, earliest) + 1) if call.window else 0
    if max(first, seen_from // PAGE) < last:
        attend_pages(call, work, task, queries, max(first, seen_from // PAGE), last)
    start = max((first if call.exact else last) * PAGE, seen_from // EXACT_TOKENS * EXACT_TOKENS)
    if call.exact or last == task.paged:
        attend_exact(call, work, task, queries, start, last * PAGE if last < task.paged else latest + 1)

    for index in range(columns):
        (token, q_head), column = _token_and_head(call, queries, index), column_of(work, index)
        if part < 0:
            write_output(call, task.row + token, q_head, column.acc, column.peak, column.total)
        else:
            partial = partial_of(call, part, token, q_head)
            copy_bytes(view(partial, uint8), view(column.acc, uint8), 4 * dim)
            partial[dim], partial[dim + 1] = column.peak, column.total
