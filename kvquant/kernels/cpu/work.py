"""The memory that a thread works in.

A **column** is a (token, query head) pair whose attention is under way. Those of one KV head are multiplied together,
and while they are, each has a **row**. All heads use the same rows in turn, which keeps them in the nearest cache.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import float32, int32

from kvquant.format.checks import MAX_HEAD_DIM
from kvquant.format.layout import PAGE
from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.lanes import LANES, full, store
from kvquant.kernels.cpu.pointers import Address, Buffers, indexer, opaque

COLUMNS = 32  # that share one pass over the pages
EXACT_TOKENS = 32  # unquantized tokens that are multiplied at once
WRITER_ROWS = 4  # keys that are rounded together

# A column and a row share a slot, so that all that a product reads and writes lies one constant apart.
SLOT = Buffers(
    "Slot",
    query=(float32, MAX_HEAD_DIM),
    placed=(float32, MAX_HEAD_DIM),  # the same in the order of a key's places
    rotated=(float32, MAX_HEAD_DIM),  # and rotated
    peak=float32,  # the greatest score so far
    total=float32,  # of the weights so far
    segment_total=float32,  # these three are described in `noise`
    energy=float32,
    noise=float32,
    slope=float32,
    position=int32,
    offset=(float32, LANES),  # their sum belongs in every channel of acc
    acc=(float32, MAX_HEAD_DIM),  # the weighted values so far. A product may spill a strip past head_dim
    # The row
    top=float32,  # no factor is larger
    unit=float32,  # what the digits are multiples of
    page_total=float32,
    page_energy=float32,
    page_noise=float32,  # that the scores add to the weighted values
    total_noise=float32,  # and to the total
    wants_digit=int32,
    start=(float32, LANES),  # their sum belongs in every one of the products
    products=(float32, PAGE),  # of the query and the keys
    scores=(float32, PAGE),  # which turn into weights
    factors=(float32, MAX_HEAD_DIM),  # the query or the weights, with a page's scales folded in
    digits=(int32, MAX_HEAD_DIM // 2),  # the same as integers
)
_SLOT_FLOATS = SLOT.size // 4
Column = Any  # a value of that type
Row = Any  # the same

WORK = Buffers(
    "Work",
    slots=(float32, COLUMNS * _SLOT_FLOATS),
    pages_before=int32,  # in the segment
    in_bytes=int32,  # whether narrow codes meet 8-bit digits
    has_gains=int32,  # whether any of the record's is not 1
    key_scales=(float32, 3 * MAX_HEAD_DIM),
    value_steps=(float32, PAGE),
    centres=(float32, PAGE),  # each value's code that comes closest to zero
    bases=(float32, PAGE),  # what that code stands for
    sizes=(float32, PAGE),  # in proportion to the squares of the values' norms
    norms=(float32, PAGE),  # the mean square of each key's centred codes
    tile=(int32, PAGE // 2 * MAX_HEAD_DIM),
    tokens=(float32, EXACT_TOKENS * MAX_HEAD_DIM),  # exact keys or values
)
Work = Any  # a value of that type


class Columns(NamedTuple):
    """Those of one KV head."""

    first: Column
    size: int


work_of = indexer(WORK)
column_of = row_of = indexer(SLOT)  # counting from any slot, or from the Work, which starts with them


@inline
def writer_area(work: Work) -> Address:
    """The slots that the page writer needs no rows of, as one array. It has room for two pages of floats."""
    return work.slots + WRITER_ROWS * _SLOT_FLOATS


@inline
def clear(start: Address, count: int) -> None:
    index = 0
    while index < count:
        store(start + index, full(0, float32))
        index = opaque(index + LANES)
