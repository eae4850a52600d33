"""Planning a step on the device, in one program, from an engine's own tensors."""

from __future__ import annotations

from types import FunctionType

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels import planning
from kvquant.kernels.triton import tasks as columns
from kvquant.kernels.triton.arguments import PAGE, SHORT_STEP
from kvquant.kernels.triton.tasks import WIDTH

ROLLBACK = tl.constexpr(layout.ROLLBACK)
UNIT_TOKENS = tl.constexpr(layout.UNIT_TOKENS)
TASK_UNITS = tl.constexpr(layout.TASK_UNITS)
TASK_TOKENS = tl.constexpr(layout.TASK_TOKENS)
MOST_TASKS = tl.constexpr(layout.SHORT_STEP // layout.TASK_TOKENS)  # of one sequence
LONGEST = tl.constexpr(planning.LONGEST)
TILE = tl.constexpr(1024)  # possible tasks that are looked at together
WARPS = 8

Numbers = tl.tensor


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


# The host planner's own function, with the names above in place of numpy's.
divide = triton.jit(FunctionType(planning.divide.__code__, globals()))


@triton.jit
def _floors(ptr: tl.tensor, length: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A mark of zero says that the slot is new, so its ring lacks all that the sequence has cached."""
    mark = tl.load(ptr, mask=live, other=1)
    tl.store(ptr, length // PAGE + 1, mask=live & (mark <= 0))
    return tl.where(mark > 0, tl.minimum(mark - 1, length // PAGE), length // PAGE)


@triton.jit
def _close(plan_ptr: tl.tensor, tasks: tl.tensor, tokens: tl.tensor, units: tl.tensor) -> None:
    """Write the header and the closing row."""
    column = tl.arange(0, 16)
    header = tl.where(column == columns.TASKS, tasks, tl.where(column == columns.TOKENS, tokens, 0))
    header = tl.where(column == columns.UNITS, units, header)
    header = tl.where((column == columns.APPEND) | (column == columns.MAX_ROWS), 1, header)
    tl.store(plan_ptr + column, header, mask=column < WIDTH)
    closing = tl.where(column == columns.ROW, tokens, tl.where(column == columns.UNIT, units, 0))
    tl.store(plan_ptr + (tasks + 1) * WIDTH + column, closing, mask=column < WIDTH)


@triton.jit(
    do_not_specialize=["seqs", "slot_stride", "mark_stride", "num_slots", "padding_slot", "max_count", "pages"],
    do_not_specialize_on_alignment=["starts_ptr", "ends_ptr", "slots_ptr", "marks_ptr"],
)
def plan(
    plan_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    seqs: tl.tensor,
    slot_stride: tl.tensor,
    mark_stride: tl.tensor,
    num_slots: tl.tensor,
    padding_slot: tl.tensor,
    max_count: tl.tensor,
    window: tl.tensor,
    aligned: tl.tensor,
    pages: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    tasks, tokens, units, valid_seqs = 0, 0, 0, seqs
    for first in range(0, seqs * MOST_TASKS, TILE):
        item = first + tl.arange(0, TILE)
        seq, offset = item // MOST_TASKS, item % MOST_TASKS * TASK_TOKENS
        row = tl.load(starts_ptr + seq, mask=seq < seqs, other=0)
        count = tl.load(starts_ptr + seq + 1, mask=seq < seqs, other=0) - row
        length = tl.minimum(tl.load(ends_ptr + seq, mask=seq < seqs, other=0) - count, LONGEST)
        slot = tl.load(slots_ptr + seq * slot_stride, mask=seq < seqs, other=0)
        valid = (slot >= 0) & (slot < num_slots) & (slot != padding_slot)
        valid &= (length >= 0) & (count >= 0) & (count <= max_count)
        valid_seqs = tl.min(tl.where(valid | (count == 0), valid_seqs, tl.minimum(seq, valid_seqs)))
        short = count <= SHORT_STEP
        live = (seq < valid_seqs) & (offset < tl.where(short, count, 1))

        floor = 0 if marks_ptr is None else _floors(marks_ptr + slot.to(tl.int64) * mark_stride, length, live)
        own_tokens = tl.where(live, tl.where(short, tl.minimum(count - offset, TASK_TOKENS), count), 0)
        start = length + offset
        first_page, paged, own_units = divide(length, floor, start, start + own_tokens, window, aligned, pages)
        own_units = tl.where(live & short, own_units, 0)

        ptr = plan_ptr + (tasks + tl.cumsum(live.to(tl.int32), 0)) * WIDTH
        tl.store(ptr + columns.SLOT, slot, mask=live)
        tl.store(ptr + columns.LENGTH, length, mask=live)
        tl.store(ptr + columns.COUNT, count, mask=live)
        tl.store(ptr + columns.OFFSET, offset, mask=live)
        tl.store(ptr + columns.ROW, tokens + tl.cumsum(own_tokens, 0) - own_tokens, mask=live)
        tl.store(ptr + columns.FIRST_PAGE, first_page, mask=live)
        tl.store(ptr + columns.PAGED, paged, mask=live)
        tl.store(ptr + columns.UNIT, units + tl.cumsum(own_units, 0) - own_units, mask=live)
        tl.store(ptr + columns.TABLE_ROW, seq, mask=live)
        tasks += tl.sum(live.to(tl.int32))
        tokens += tl.sum(own_tokens)
        units += tl.sum(own_units)
    _close(plan_ptr, tasks, tokens, units)
