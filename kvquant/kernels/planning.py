"""Turning a step's lengths and counts into the rows of its plan, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import maximum, minimum
from numpy.typing import NDArray

from kvquant.format.layout import (
    PAGE,
    PLAN_WIDTH,
    ROLLBACK,
    SHORT_STEP,
    TASK_TOKENS,
    TASK_UNITS,
    UNIT_TOKENS,
    Column,
    Header,
)

Numbers = Any  # an array with an entry for each task
_SLOT, _LENGTH, _COUNT, _OFFSET, _ROW, _FIRST_PAGE, _PAGED, _UNIT, _TABLE_ROW = map(int, Column)
_KNOWN_HERE = slice(Header.TASKS, Header.MAX_ROWS + 1)


def divide(
    length: Numbers, floor: Numbers, position: Numbers, end: Numbers, window: Numbers, aligned: Numbers
) -> Numbers:
    """A task's first page, the number of pages read quantized, and its units of work.

    Its first query stands at `position`, and its keys stop at `end`. Triton compiles this same text for the planner
    that runs on a GPU, so it may use only operators, `maximum` and `minimum`.
    """
    paged = maximum(floor, (length - ROLLBACK) // PAGE)
    # A unit for each page, one for every UNIT_TOKENS of the tokens after them, and then TASK_UNITS empty ones.
    units = (end - paged * (PAGE - UNIT_TOKENS) + ((TASK_UNITS + 1) * UNIT_TOKENS - 1)) // UNIT_TOKENS
    first_page = 0
    if window is not None:
        seen_from = position - window + 1 if aligned is None else position - position % window
        first_page = minimum(maximum(seen_from, 0) // PAGE, paged)
        units = units - first_page
    return first_page, paged, units


def tasks_of(count: Numbers) -> Numbers:
    """A chunk is one task, and a short step is cut into several."""
    return np.where(count <= SHORT_STEP, -(-count // TASK_TOKENS), 1)


def make_rows(
    sequences: NDArray[np.int32], decoding: bool, append: bool, max_rows: int, window: int | None, aligned: bool
) -> NDArray[np.int32]:
    """The header, a row for each task and the closing row. With `decoding`, every count is known to be 1.

    `sequences` has five rows: the slots, lengths, counts, floors and table rows.
    """
    offset = 0
    if not decoding:
        tasks = tasks_of(sequences[2])
        offset = (np.arange(tasks.sum()) - np.repeat(tasks.cumsum() - tasks, tasks)) * TASK_TOKENS
        sequences = np.repeat(sequences, tasks, 1)
    slot, length, count, floor, table_row = sequences
    tokens = count if decoding else np.where(count <= SHORT_STEP, minimum(count - offset, TASK_TOKENS), count)
    start = length if decoding else length + offset
    position, end = (start, start + tokens) if append else (length - 1, length)
    first_page, paged, units = divide(length, floor, position, end, window, aligned or None)

    plan = np.zeros((len(slot) + 2, PLAN_WIDTH), dtype=np.int32)
    columns = plan[1:-1].T
    columns[_SLOT], columns[_LENGTH], columns[_COUNT], columns[_TABLE_ROW] = slot, length, count, table_row
    columns[_OFFSET], columns[_FIRST_PAGE], columns[_PAGED] = offset, first_page, paged
    np.add.accumulate(tokens, out=plan[2:, _ROW])
    np.add.accumulate(units if decoding else units * (count <= SHORT_STEP), out=plan[2:, _UNIT])
    plan[0, _KNOWN_HERE] = len(slot), plan[-1, _ROW], plan[-1, _UNIT], append, max_rows
    return plan


def paged_count(length: int, floor: int) -> int:
    """How many of a sequence's pages the next step reads quantized."""
    _, paged, _ = divide(length, floor, length, length, None, None)
    return int(paged)
