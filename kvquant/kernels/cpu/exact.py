"""Attending to unquantized tokens, a block at a time and in floats."""

from __future__ import annotations

from numba import float32, int32

from kvquant.format.layout import Task
from kvquant.kernels.cpu.arguments import Call, Queries
from kvquant.kernels.cpu.fetching import Fetch, spread
from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.lanes import LANES, full, store, sum_of
from kvquant.kernels.cpu.pointers import view
from kvquant.kernels.cpu.products import Rows, multiply, passes
from kvquant.kernels.cpu.softmax import score, weigh
from kvquant.kernels.cpu.tiles import FLOATS, Tile, transpose
from kvquant.kernels.cpu.tokens import KEYS, VALUES, load_exact, locate
from kvquant.kernels.cpu.work import EXACT_TOKENS, Columns, Work, clear, column_of, row_of


@inline
def _attend_keys(call: Call, work: Work, columns: Columns, first: int, count: int, fetch: Fetch) -> None:
    """The block has `count` keys from position `first` on. It is padded with keys that come after every query."""
    dim, first_row = call.head_dim, row_of(work, 0)
    clear(work.tokens + count * dim, (EXACT_TOKENS - count) * dim)
    fetch = transpose(work.tile, work.tokens, EXACT_TOKENS, dim, fetch)
    for index in range(columns.size):
        row = row_of(work, index)
        row.unit = 1
        store(row.start, full(0, float32))
        clear(row.products, EXACT_TOKENS)
    rows = Rows(view(columns.first.query, int32), first_row, first_row.products)
    multiply(rows, columns.size, True, Tile(work.tile, FLOATS, dim, EXACT_TOKENS, dim), fetch)
    for index in range(columns.size):
        score(call, row_of(work, index), column_of(columns.first, index), first, EXACT_TOKENS, True)
    for index in range(columns.size):
        column = column_of(columns.first, index)
        column.total += sum_of(weigh(call, row_of(work, index), column, EXACT_TOKENS))


@inline
def _attend_values(call: Call, work: Work, columns: Columns, count: int, fetch: Fetch) -> None:
    rows = Rows(view(row_of(work, 0).scores, int32), row_of(work, 0), columns.first.acc)
    multiply(rows, columns.size, True, Tile(view(work.tokens, int32), FLOATS, count, call.head_dim, count), fetch)


@inline
def attend_exact(call: Call, work: Work, task: Task, queries: Queries, start: int, end: int) -> None:
    """Add the tokens at positions [start, end), causally. Each block fetches the next."""
    per_token, visits = call.head_dim // LANES, 1 + passes(queries.pairs)  # a vector is transposed, then multiplied
    for head in range(queries.first_head, queries.first_head + queries.heads):
        columns = Columns(column_of(work, (head - queries.first_head) * queries.pairs), queries.pairs)
        for first in range(start, end, EXACT_TOKENS):
            count = min(EXACT_TOKENS, end - first)
            next_head, next_first = (head, first + count) if first + count < end else (head + 1, start)
            size = min(EXACT_TOKENS, end - next_first) * call.head_dim * call.element_bytes

            ahead, _ = locate(call, task, next_head, KEYS, next_first)
            fetch = spread(ahead, size, (count + EXACT_TOKENS * visits) * per_token)
            fetch = load_exact(call, work.tokens, task, head, KEYS, first, first + count, fetch)
            _attend_keys(call, work, columns, first, count, fetch)

            ahead, _ = locate(call, task, next_head, VALUES, next_first)
            fetch = spread(ahead, size, count * visits * per_token)
            fetch = load_exact(call, work.tokens, task, head, VALUES, first, first + count, fetch)
            _attend_values(call, work, columns, count, fetch)
