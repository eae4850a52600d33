"""What the compiled loop is called with, and how it reads a plan."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import float32, float64, int32, int64, uint8

from kvquant.format.layout import COLUMN, HEADER, PLAN_WIDTH, Task
from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.pointers import Pointer, Struct, is_set

READ, FINISH, WRITE = range(3)  # a step's phases, in order
FLOAT32, BFLOAT16, FLOAT16 = range(3)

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
    rings=Pointer(int32),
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
    tolerance=float64,  # see `noise.tolerance`
    all_pages=float64,  # see `noise.all_pages`
    plan=Pointer(int32),
    workers=int64,
    task_tokens=int64,
    has_chunks=int64,
    counts=int64,  # whether WRITE counts the call
    threads=int64,
    work=_BYTES,  # each thread's buffers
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
PHASE, NEXT_ITEM, NEXT_TILE = range(3)  # the entries of `progress`


class Queries(NamedTuple):
    """The same (token, query head) pairs of some neighbouring KV heads. Each head's are `pairs` columns."""

    first_head: int
    heads: int
    first_pair: int
    pairs: int


@inline
def load_task(call: Call, index: int) -> Task:
    """A sequence that q has too few rows for gets no tokens, so nothing reads past the inputs."""
    row = call.plan + (index + 1) * PLAN_WIDTH
    within = row[COLUMN.row] - row[COLUMN.offset] + row[COLUMN.tokens] <= call.rows
    return Task(
        slot=int64(call.rings[row[COLUMN.table_row]] if is_set(call.rings) else row[COLUMN.slot]),
        length=int64(row[COLUMN.length]),
        tokens=int64(row[COLUMN.tokens] if within else 0),
        offset=int64(row[COLUMN.offset]),
        row=int64(row[COLUMN.row]),
        first_page=int64(row[COLUMN.first_page]),
        paged=int64(row[COLUMN.paged]),
        unit=int64(row[COLUMN.unit]),
        table_row=int64(row[COLUMN.table_row]),
    )


@inline
def count_call(call: Call) -> None:
    if call.plan[HEADER.tokens] <= call.rows:
        call.plan[HEADER.calls] += 1
