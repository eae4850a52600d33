"""Turning a step's lengths and counts into the rows of its plan, on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy import maximum, minimum, where
from numpy.typing import NDArray

from kvquant.format import checks
from kvquant.format.layout import (
    COLUMN,
    PAGE,
    PLAN_WIDTH,
    ROLLBACK,
    SHORT_STEP,
    TASK_TOKENS,
    TASK_UNITS,
    UNIT_TOKENS,
    Header,
)
from kvquant.kernels.calls import Extent

Numbers = Any  # an array with an entry for each task
LONGEST = 2 * checks.MAX_CONTEXT  # a length that comes from a tensor is cut to this, so that no position overflows


class Sequences(NamedTuple):
    """A step as the host has it. Each field has an entry for each sequence, in the order of the step's tokens."""

    slots: Numbers
    lengths: Numbers  # before the step
    counts: Numbers
    floors: Numbers
    table_rows: Numbers


def divide(
    length: Numbers, floor: Numbers, position: Numbers, end: Numbers, window: Numbers, aligned: Numbers, pages: Numbers
) -> Numbers:
    """A task's first page, the number of pages read quantized, and its units of work.

    Its first query stands at `position`, and its keys stop at `end`. The table has room for `pages` of it. Triton
    compiles this same text for a GPU, so it may use only operators, `maximum`, `minimum` and `where`.
    """
    paged = maximum(floor, (length - ROLLBACK) // PAGE)
    # A unit for each page, one for every UNIT_TOKENS of the tokens after them, and then TASK_UNITS empty ones.
    units = (end - paged * (PAGE - UNIT_TOKENS) + ((TASK_UNITS + 1) * UNIT_TOKENS - 1)) // UNIT_TOKENS
    first_page = 0
    if window is not None:
        seen_from = position - window + 1 if aligned is None else position - position % window
        first_page = minimum(maximum(seen_from, 0) // PAGE, paged)
    if pages is not None:  # one missing page makes the row NaN, and millions of them would overflow the units
        first_page = maximum(where(paged > pages, paged - 1, 0), first_page)  # type: ignore[assignment]
    return first_page, paged, units - first_page


def tasks_of(count: Numbers) -> Numbers:
    """A chunk is one task, and a short step is cut into several."""
    return where(count <= SHORT_STEP, -(-count // TASK_TOKENS), 1)


def make_rows(
    sequences: Sequences, extent: Extent, *, decoding: bool = False, append: bool = True, max_rows: int = 1
) -> NDArray[np.int32]:
    """The header, a row for each task and the closing row. With `decoding`, every count is known to be 1."""
    offset = 0
    if not decoding:
        tasks = tasks_of(sequences.counts)
        offset = (np.arange(tasks.sum()) - np.repeat(tasks.cumsum() - tasks, tasks)) * TASK_TOKENS
        sequences = Sequences(*np.repeat(sequences, tasks, 1))
    slot, length, count, floor, table_row = sequences
    tokens = count if decoding else where(count <= SHORT_STEP, minimum(count - offset, TASK_TOKENS), count)
    start = length if decoding else length + offset
    position, end = (start, start + tokens) if append else (length - 1, length)
    window, aligned, table_pages = extent
    first_page, paged, units = divide(length, floor, position, end, window, aligned or None, table_pages)

    plan = np.zeros((len(slot) + 2, PLAN_WIDTH), dtype=np.int32)
    columns = plan[1:-1].T
    columns[COLUMN.slot], columns[COLUMN.length], columns[COLUMN.tokens] = slot, length, count
    columns[COLUMN.offset], columns[COLUMN.table_row] = offset, table_row
    columns[COLUMN.first_page], columns[COLUMN.paged] = first_page, paged
    np.add.accumulate(tokens, out=plan[2:, COLUMN.row])
    np.add.accumulate(units if decoding else units * (count <= SHORT_STEP), out=plan[2:, COLUMN.unit])
    total_tokens, total_units = plan[-1, COLUMN.row], plan[-1, COLUMN.unit]
    header = Header(tasks=len(slot), tokens=total_tokens, units=total_units, append=append, max_rows=max_rows, calls=0)
    plan[0, : len(header)] = header
    return plan


def paged_count(length: int, floor: int) -> int:
    """How many of a sequence's pages the next step reads quantized."""
    _, paged, _ = divide(length, floor, length, length, window=None, aligned=None, pages=None)
    return int(paged)
