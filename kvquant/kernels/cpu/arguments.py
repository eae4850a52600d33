"""What the compiled loop is called with, how it reads a plan, and the memory that a thread works in."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import float32, float64, int32, int64, uint8

from kvquant.format.checks import MAX_HEAD_DIM
from kvquant.format.layout import PAGE, PLAN_WIDTH, Column, Header
from kvquant.kernels.cpu.functions import inline
from kvquant.kernels.cpu.lanes import LANES
from kvquant.kernels.cpu.pointers import Address, Pointer, Struct, view

READ, FINISH, WRITE = range(3)  # a step's phases, in order
FLOAT32, BFLOAT16, FLOAT16 = range(3)

COLUMNS = 32  # (token, query head) pairs that share one pass over the pages

_BYTES, _FLOATS = Pointer(uint8), Pointer(float32)
# One layer's step. Strides count elements. An option that is off is 0, and so is an absent tensor's address.
# Without k, WRITE finds the short tasks' tokens in the ring.
CALL = Struct(
    "Call",
    q=_BYTES,
    q_token_stride=int64,
    q_head_stride=int64,
    q_channel_stride=int64,
    k=_BYTES,
    k_token_stride=int64,
    k_head_stride=int64,
    k_channel_stride=int64,
    v=_BYTES,
    v_token_stride=int64,
    v_head_stride=int64,
    v_channel_stride=int64,
    rows=int64,
    q_heads=int64,
    head_dim=int64,
    dtype=int64,
    element_bytes=int64,
    pages=_BYTES,
    num_pages=int64,
    kv_heads=int64,
    record_size=int64,
    page_stride=int64,
    recent=_BYTES,
    ring_stride=int64,
    table=Pointer(int32),
    table_width=int64,
    table_stride=int64,
    exact=int64,
    key_bits=int64,
    key_floating=int64,
    key_mid=float64,
    key_top=float64,
    value_codes=int64,  # the byte of a record at which they start
    value_bits=int64,
    value_floating=int64,
    value_top=float64,
    scales=int64,  # the same
    plan=Pointer(int32),
    workers=int64,
    task_tokens=int64,
    chunked=int64,
    counts=int64,  # whether WRITE counts the call
    work=_FLOATS,  # each thread's area
    progress=Pointer(int64),
    scale=float64,
    softcap=float64,
    window=int64,
    aligned=int64,
    sinks=_FLOATS,
    slopes=_FLOATS,
    out=_BYTES,
    lse=_FLOATS,
    partials=_FLOATS,
)
Call = Any  # a value of that type
PHASE, NEXT_ITEM = range(2)  # the entries of `progress`

TASKS, TOKENS, UNITS, APPENDS, REACH, CALLS, _ = map(int, Header)
_SLOT, _LENGTH, _COUNT, _OFFSET, _ROW, _FIRST_PAGE, _PAGED, _UNIT, _TABLE_ROW = map(int, Column)


class Span(NamedTuple):
    """A row of the plan, which `layout.Column` describes, and the units of work that it spans."""

    slot: int
    length: int
    tokens: int
    offset: int
    row: int
    first_page: int
    paged: int
    first_unit: int
    end_unit: int
    table_row: int


@inline
def load_task(call: Call, index: int) -> Span:
    """A sequence that q has too few rows for gets no tokens, so nothing reads past the inputs."""
    row = call.plan + (index + 1) * PLAN_WIDTH
    within = row[_ROW] - row[_OFFSET] + row[_COUNT] <= call.rows
    return Span(
        int64(row[_SLOT]),
        int64(row[_LENGTH]),
        int64(row[_COUNT] if within else 0),
        int64(row[_OFFSET]),
        int64(row[_ROW]),
        int64(row[_FIRST_PAGE]),
        int64(row[_PAGED]),
        int64(row[_UNIT]),
        int64(row[PLAN_WIDTH + _UNIT]),
        int64(row[_TABLE_ROW]),
    )


@inline
def count_call(call: Call) -> None:
    if call.plan[TOKENS] <= call.rows:
        call.plan[CALLS] += 1


class Work(NamedTuple):
    """A thread's buffers. All but the last three have a row for each column."""

    queries: Address  # [head_dim]
    placed: Address  # the same in the order of a key's places
    acc: Address  # [head_dim]: the weighted values so far
    operands: Address  # [head_dim]: folded queries
    whole: Address  # [head_dim]: operands or weights, as 16-bit integers
    scores: Address  # [PAGE], which turn into weights
    starts: Address  # [LANES]: their sum belongs in every score of a page
    totals: Address  # [LANES]: their sum is that of the weights so far
    offsets: Address  # [LANES]: their sum belongs in every channel of acc
    peaks: Address  # the greatest score so far
    units: Address  # what the operand's numbers are multiples of
    slopes: Address
    positions: Address  # int32
    scales: Address  # a record's
    tokens: Address  # [LANES, head_dim]: exact keys or values, or the centres of a page's codes
    matrix: Address  # the codes or keys that the columns are multiplied with


_WIDE = COLUMNS * MAX_HEAD_DIM
WORK_FLOATS = 5 * _WIDE + COLUMNS * (PAGE + 3 * LANES + 4) + (3 + 3 * LANES) * MAX_HEAD_DIM + 2 * PAGE


@inline
def carve(start: Address, head_dim: int) -> Work:
    """Divide WORK_FLOATS. A row of `whole` may also hold a page's weights, which take half of PAGE floats."""
    wide = COLUMNS * head_dim
    scores = start + 5 * wide
    totals = scores + COLUMNS * (PAGE + LANES)
    peaks = totals + 2 * COLUMNS * LANES
    scales = peaks + 4 * COLUMNS
    tokens = scales + (3 * head_dim + 2 * PAGE)
    return Work(
        start,
        start + wide,
        start + 2 * wide,
        start + 3 * wide,
        start + 4 * wide,
        scores,
        scores + COLUMNS * PAGE,
        totals,
        totals + COLUMNS * LANES,
        peaks,
        peaks + COLUMNS,
        peaks + 2 * COLUMNS,
        view(peaks + 3 * COLUMNS, int32),
        scales,
        tokens,
        tokens + LANES * head_dim,
    )
