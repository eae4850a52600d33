"""Turning a step's lengths and counts into the rows of its plan, on the host."""

from __future__ import annotations

import struct
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy import maximum, minimum, where
from numpy.typing import NDArray

from kvquant.format import checks
from kvquant.format.layout import (
    COLUMN,
    HEADER,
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
MOST_AHEAD = 32  # decode steps that are planned at once
MOST_TASKS_AHEAD = 8192  # in all of them. A larger batch would gain nothing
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


def task_tokens(longest: int) -> int:
    """The rows that the kernels keep for each task, if no short count is above `longest`. 3 would be one more size."""
    return longest if longest <= 2 else TASK_TOKENS


def make_rows(
    sequences: Sequences, extent: Extent, *, decoding: bool = False, append: bool = True, max_rows: int = 1
) -> NDArray[np.int32]:
    """The header, a row for each task and the closing row.

    With `decoding`, every count is known to be 1. The lengths may then have a first axis of steps, as the result will.
    """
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

    plan = np.zeros((*length.shape[:-1], len(slot) + 2, PLAN_WIDTH), dtype=np.int32)
    columns = plan.T if plan.ndim == 2 else plan.transpose(2, 0, 1)
    own = columns[..., 1:-1]
    own[COLUMN.slot], own[COLUMN.length], own[COLUMN.tokens], own[COLUMN.offset] = slot, length, count, offset
    own[COLUMN.first_page], own[COLUMN.paged], own[COLUMN.table_row] = first_page, paged, table_row
    columns[COLUMN.row, ..., 2:] = ends = np.add.accumulate(tokens, dtype=np.int32)
    np.add.accumulate(units if decoding else where(count <= SHORT_STEP, units, 0), -1, out=plan[..., 2:, COLUMN.unit])
    total = ends[-1] if len(ends) else 0
    header = Header(tasks=len(slot), tokens=total, units=0, append=append, max_rows=max_rows, calls=0)
    plan[..., 0, : len(header)] = header
    plan[..., 0, HEADER.units] = plan[..., -1, COLUMN.unit]
    return plan


def as_arrays(sequences: Sequences) -> Sequences:
    """From lists. This is twice as fast as np.array."""
    shape = len(sequences), len(sequences.counts)
    packed = struct.pack(f"{shape[0] * shape[1]}i", *chain(*sequences))
    return Sequences(*np.ndarray(shape, np.int32, packed))


def fills_pages(length: Numbers, count: Numbers) -> Numbers:
    return np.logical_or.reduce(length % PAGE + count >= PAGE, -1)


class Lookahead:
    """The plans of a batch's coming decode steps, since many take NumPy little longer than one.

    It starts when a batch comes a second time, and then looks twice as far each time. So a batch that soon changes
    costs little more than one that is planned step by step.
    """

    def __init__(self, extent: Extent, stage: Callable[[NDArray[np.int32]], Any]) -> None:
        """`stage` turns an array of plans into what `take` returns one of."""
        self._extent, self._stage = extent, stage
        self._batch: Any = None  # all that the plans are made from, but the lengths
        self._coming: list[tuple[list[int], Any, bool]] = []  # with their lengths, the next one last
        self._steps = 1

    def take(self, sequences: Sequences, max_rows: int) -> tuple[Any, bool] | None:
        """The rows of a step that adds a token to each sequence, and whether it fills a page. It keeps the lists."""
        batch = sequences.slots, sequences.floors, sequences.table_rows, max_rows
        if batch != self._batch or (self._coming and self._coming[-1][0] != sequences.lengths):
            self._batch, self._coming, self._steps = batch, [], 1
            return None
        if not self._coming:
            self._steps = min(2 * self._steps, MOST_AHEAD, MOST_TASKS_AHEAD // (len(sequences.slots) + 1) + 1)
            arrays = as_arrays(sequences)
            lengths = arrays.lengths + np.arange(self._steps, dtype=np.int32)[::-1, None]
            rows = make_rows(arrays._replace(lengths=lengths), self._extent, decoding=True, max_rows=max_rows)
            self._coming = list(zip(lengths.tolist(), self._stage(rows), fills_pages(lengths, 1).tolist(), strict=True))
        return self._coming.pop()[1:]


def paged_count(length: int, floor: int) -> int:
    """How many of a sequence's pages the next step reads quantized."""
    _, paged, _ = divide(length, floor, length, length, window=None, aligned=None, pages=None)
    return int(paged)
