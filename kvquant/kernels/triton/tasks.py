"""Reading a step's plan, and finding a task's tokens and pages."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvquant.format.layout import COLUMN, HEADER, PLAN_WIDTH
from kvquant.kernels.triton.arguments import Call, Partials, Strided

WIDTH = tl.constexpr(PLAN_WIDTH)
LANES = tl.constexpr(32)  # of a warp
ANY_ROWS = tl.constexpr(2**31 - 1)
TASKS, TOKENS, UNITS = map(tl.constexpr, (HEADER.tasks, HEADER.tokens, HEADER.units))
APPEND, MAX_ROWS, CALLS = map(tl.constexpr, (HEADER.append, HEADER.max_rows, HEADER.calls))
SLOT, LENGTH, COUNT = map(tl.constexpr, (COLUMN.slot, COLUMN.length, COLUMN.tokens))
OFFSET, ROW, FIRST_PAGE = map(tl.constexpr, (COLUMN.offset, COLUMN.row, COLUMN.first_page))
PAGED, UNIT, TABLE_ROW = map(tl.constexpr, (COLUMN.paged, COLUMN.unit, COLUMN.table_row))


class Task(NamedTuple):
    """What a program loads of the plan: a `layout.Task`, where the next one starts, and some of the header."""

    slot: Any
    length: Any
    count: Any
    offset: Any
    row: Any
    first_page: Any
    paged: Any
    first_unit: Any
    end_unit: Any
    append: Any
    table_row: Any
    max_rows: Any


@triton.jit
def pick(numbers: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """One of a warp's LANES numbers, in one instruction."""
    return tl.sum(tl.where(tl.arange(0, LANES) == lane, numbers, 0))


@triton.jit
def load_task(plan_ptr: tl.tensor, index: tl.tensor, rows: tl.tensor) -> Task:
    """A sequence that q has too few `rows` for gets a count of 0, so nothing reads past the inputs.

    One load takes the task's row, the next row and the header. Loads of single fields would each cost a wait.
    """
    TOP: tl.constexpr = 2 * WIDTH  # the header's first lane
    lane = tl.arange(0, LANES)
    fields = tl.load(plan_ptr + tl.where(lane < TOP, (index + 1) * WIDTH + lane, lane - TOP), lane < 3 * WIDTH)
    count, offset, row = pick(fields, COUNT), pick(fields, OFFSET), pick(fields, ROW)
    return Task(
        slot=pick(fields, SLOT),
        length=pick(fields, LENGTH),
        count=tl.where(row - offset + count <= rows, count, 0),
        offset=offset,
        row=row,
        first_page=pick(fields, FIRST_PAGE),
        paged=pick(fields, PAGED),
        first_unit=pick(fields, UNIT),
        end_unit=pick(fields, WIDTH + UNIT),
        append=pick(fields, TOP + APPEND),
        table_row=pick(fields, TABLE_ROW),
        max_rows=pick(fields, TOP + MAX_ROWS),
    )


@triton.jit
def after_step(task: Task) -> Task:
    """The same sequence once its ring has the step's tokens, for finding its tokens and pages."""
    return Task(
        slot=task.slot,
        length=task.length + task.count,
        count=0,
        offset=0,
        row=0,
        first_page=0,
        paged=0,
        first_unit=0,
        end_unit=0,
        append=0,
        table_row=task.table_row,
        max_rows=task.max_rows,
    )


@triton.jit
def _first_program(row: tl.tensor, index: tl.tensor, PER_ROW: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Task `index` starts here, which leaves each task enough programs for its last, partial tile."""
    return (row.to(tl.int64) * PER_ROW // TILE).to(tl.int32) + index


@triton.jit
def find_task(plan_ptr: tl.tensor, target: tl.tensor, PER_ROW: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The last task that starts at or before `target`: a unit of decode work, or a program if TILE is given.

    The search is 32-ary, so that a thousand tasks cost two loads.
    """
    low, high = 0, tl.load(plan_ptr + TASKS)
    while high - low > 1:
        stride = tl.cdiv(high - low, LANES)
        index = low + tl.arange(0, LANES) * stride
        ptr = plan_ptr + (index + 1) * WIDTH
        if TILE is None:
            start = tl.load(ptr + UNIT, mask=index < high, other=0)
        else:
            start = _first_program(tl.load(ptr + ROW, mask=index < high, other=0), index, PER_ROW, TILE)
        low = tl.max(tl.where((index < high) & (start <= target), index, low))
        high = tl.minimum(low + stride, high)
    return low


@triton.jit
def find_tile(
    plan_ptr: tl.tensor, program: tl.tensor, rows: tl.tensor, PER_ROW: tl.constexpr, TILE: tl.constexpr
) -> tuple[Task, tl.tensor]:
    """A program's task and its tile of that task, where each row of q brings PER_ROW items and a tile takes TILE."""
    index = find_task(plan_ptr, program, PER_ROW, TILE)
    task = load_task(plan_ptr, index, rows)
    return task, program - _first_program(task.row, index, PER_ROW, TILE)


@triton.jit
def position_of(task: Task, token: tl.tensor) -> tl.tensor:
    """Where the task's `token` stands in its sequence. A query that appends nothing stands at the last token."""
    return task.length - 1 + task.append * (task.offset + token + 1)


@triton.jit
def element_ptr(x: Strided, row: tl.tensor, head: tl.tensor, channel: tl.tensor) -> tl.tensor:
    offset = row.to(tl.int64) * x.token_stride + head.to(tl.int64) * x.head_stride
    return x.ptr + offset + channel.to(tl.int64) * x.channel_stride


@triton.jit
def load_page_id(call: Call, task: Task, index: tl.tensor, wanted: tl.tensor, other: tl.tensor = -1) -> tl.tensor:
    """The table's entry, or `other` if it is not wanted or lies past the end."""
    ptr = call.layer.table_ptr + task.table_row.to(tl.int64) * call.table_stride + index
    return tl.load(ptr, mask=wanted & (index < call.table_width * task.max_rows), other=other)


@triton.jit
def record_ptr(call: Call, page: tl.tensor, head: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A head's record, and whether `page` is in the pool. If it is not, the pointer is still safe to read."""
    valid = page.to(tl.uint32) < call.num_pages.to(tl.uint32)
    start = call.layer.pages_ptr + head * SPEC.record.size
    return start + tl.where(valid, page, 0).to(tl.int64) * SPEC.page_stride, valid


@triton.jit
def load_share(plan_ptr: tl.tensor, workers: tl.tensor) -> tl.tensor:
    """Units of decode work for each worker."""
    return tl.maximum(tl.cdiv(tl.load(plan_ptr + UNITS), workers), 1)


@triton.jit
def partial_ptr(
    partials: Partials, part: tl.tensor, token: tl.tensor, head: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    row = part.to(tl.int64) * partials.task_tokens + token
    return partials.ptr + (row * SPEC.q_heads + head) * SPEC.partial_width


@triton.jit
def count_call(plan_ptr: tl.tensor, rows: tl.tensor) -> None:
    """The launch's first program counts a layer call that has a row for every token."""
    if (tl.program_id(0) | tl.program_id(1) | tl.program_id(2)) == 0:
        if tl.load(plan_ptr + TOKENS) <= rows:
            tl.atomic_add(plan_ptr + CALLS, 1, sem="relaxed")
