"""What a back end is called with. The Triton launchers, the CPU loop and the reference take the same arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.format.cards import Card
from kvquant.format.layout import Record, Task
from kvquant.kernels.settings import Settings


class Storage(NamedTuple):
    """One layer's tensors. The first axis of each may have any stride, so they can be views of an engine's pool."""

    pages: Tensor  # uint8 [pages, KV heads, record bytes]
    recent: Tensor  # [slots, KV heads, 2, RING_ROWS, head_dim]; the token at position p is at p % RING
    table: Tensor  # int32 [rows, pages per sequence]
    record: Record
    # int32 [rows]: each table row's ring, in place of the plan's slot. Layers whose rings lie apart then share a plan.
    rings: Tensor | None = None


class Inputs(NamedTuple):
    """A step's rows, [tokens, heads, head_dim] each. Tokens that are stored without queries have no q."""

    q: Tensor | None
    k: Any  # a back end always gets tensors, also where the step appends nothing
    v: Any


class Entry(Task):
    """A sequence's first task, as the host reads it back."""

    max_rows: int  # from the plan's header

    def slot_in(self, storage: Storage) -> int:
        return self.slot if storage.rings is None else int(storage.rings[self.table_row])

    def pages_in(self, table: Tensor) -> Tensor:
        """The sequence's part of the page table."""
        return table[self.table_row : self.table_row + self.max_rows].view(-1)


class Chunk(NamedTuple):
    """What the host must know of a chunk to give it to PyTorch's attention."""

    task: int  # its number in the plan
    length: int
    tokens: int
    row: int


class Batch(NamedTuple):
    """A step as an engine keeps it on the device. `ops.plan_on_device` describes the fields."""

    starts: Tensor
    ends: Tensor
    slots: Tensor
    marks: Any  # a tensor, or None
    num_slots: int
    padding_slot: int
    max_count: int


class Extent(NamedTuple):
    """How far back a plan's queries see, and how far its table goes."""

    window: int | None = None  # the most tokens that a query sees
    aligned: bool = False  # whether the window starts at a multiple of its size
    table_pages: int | None = None  # a sequence's entries, unless no length can pass them


class Schedule(NamedTuple):
    """A step's plan on the device, and what the host must know of it to launch. All decode steps look alike.

    A graph or compiled code must serve later plans too, so it gets no `tasks` and no `chunks`.
    """

    plan: Tensor  # int32 [rows, PLAN_WIDTH]
    workers: int  # the most that may share the short tasks
    task_tokens: int  # in the largest short task
    has_chunks: bool  # whether to attend for chunks too
    settings: Settings | None = None  # instead of the card's own
    tasks: int | None = None
    chunks: Sequence[Chunk] = ()
    longest: int | None = None  # a chunk of more tokens may be skipped, since the caller fills its rows afterwards

    def most_tasks(self, rows: int, slots: int) -> int:
        if self.tasks is not None:
            return self.tasks
        return min(rows, slots if self.task_tokens == 1 and not self.has_chunks else len(self.plan) - 2)


class Options(NamedTuple):
    """Inside a kernel the tensors are pointers, and an option that is None is compiled out."""

    scale: Any
    softcap: Any
    window: Any
    aligned: Any  # 1 if the window starts at a multiple of its size. Triton's interpreter takes no bool
    sinks: Any
    slopes: Any


# Given the bytes that would serve best, it returns some, as uint8. They hold at least one page.
Workspace = Callable[[int], Tensor]


class Request(NamedTuple):
    """What a call to attend is to do besides, and the memory that it may use."""

    writes: bool = False  # without, a later call must store the step's chunks and the pages that it fills
    return_lse: bool = False
    out: Tensor | None = None
    scratch: Tensor | None = None
    workspace: Workspace | None = None


class Results(NamedTuple):
    """Contiguous tensors to fill, and floats for the splits' partial results. If those are too few, more are made."""

    out: Tensor
    lse: Tensor | None
    scratch: Tensor | None


Launch = Callable[..., None]  # of q, k, v and out


class Backend(NamedTuple):
    """The module `launch` of each back end has these functions.

    `prepare(inputs, storage, schedule, options, results)` returns a function of any q, k, v and out that are laid out
    as these are, which have at least one row. It attends for the short tasks, and for the chunks if the schedule says
    so. It keeps the short tasks' tokens among the recent ones, clears the padding and counts the call.

    `write(inputs, storage, schedule, counts)` quantizes the pages that the step fills, and keeps every task's tokens.
    It follows all reads of the step, because a window's dropped page may be another sequence's new one.

    `page_writer(storages, schedule)` returns a function that quantizes the pages that short tasks have filled, from
    the recent tokens alone. The layers have one shape and one table.

    `widen(storage, plan, task, first, out)` reads what a task has cached, in pages or its ring, from page number
    `first` on, into out [2, KV heads, whole pages of tokens, head_dim]. A token with a non-finite number gets NaN.

    `plan(plan, batch, extent)` fills a plan from tensors on its device, without waiting for them.
    """

    prepare: Callable[[Inputs, Storage, Schedule, Options, Results], Launch]
    write: Callable[..., None]
    page_writer: Callable[[Sequence[Storage], Schedule], Callable[[], None]]
    widen: Callable[[Storage, Tensor, int, int, Tensor], None]
    plan: Callable[[Tensor, Batch, Extent], None]
    card_of: Callable[[torch.device], Card]
