"""A step's plan: made once on the host, read by every layer's kernels on the device."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.format.layout import (
    PAGE,
    PLAN_WIDTH,
    ROLLBACK,
    SHORT_STEP,
    TASK_TOKENS,
    UNIT_TOKENS,
    Column,
    Header,
    plan_rows,
)
from kvquant.kernels.calls import Entry, Schedule
from kvquant.kernels.settings import Settings

_SLOT, _LENGTH, _COUNT, _OFFSET, _ROW, _FIRST_PAGE, _PAGED, _UNIT, _TABLE_ROW = map(int, Column)
_HEADER_WIDTH = len(Header)


def paged_count(length: int, floor: int) -> int:
    """How many of a sequence's pages the next step reads quantized."""
    return max(floor, (length - ROLLBACK) // PAGE)


def staged(values: NDArray[np.integer], device: torch.device) -> Tensor:
    """Host memory that `device` can copy from without a sync. PyTorch keeps a pinned block until its copy is done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


def to_device(numbers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return staged(np.array(numbers, dtype=np.int64), device).to(device, non_blocking=True)


def write_entries(table: Tensor, places: list[int], values: list[int]) -> None:
    """Set these elements of an int32 tensor, in one copy."""
    if table.is_cpu:
        table.numpy().put(places, values)
    elif places:
        both = staged(np.array([places, values], np.int32), table.device).to(table.device, non_blocking=True)
        table.view(-1).index_put_((both[0],), both[1])


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Plan:
    """The device tensor never moves, so a captured graph follows each update."""

    def __init__(
        self, max_seqs: int, workers: int, window: int | None, device: torch.device, settings: Settings | None = None
    ) -> None:
        self.max_seqs, self.workers, self.window, self.settings = max_seqs, workers, window, settings
        with torch.inference_mode(False):
            self.tensor = torch.zeros(plan_rows(max_seqs), PLAN_WIDTH, dtype=torch.int32, device=device)
        self.tokens, self.append = 0, True
        self.decoding, self.task_tokens, self.chunked = True, 1, False
        self.tasks = 0
        self.chunks: Sequence[Entry] = ()
        self.fills_pages = False
        self._serial = 0

    @property
    def schedule(self) -> Schedule:
        """Compiled code guards on all that it reads, so it learns only whether the step decodes."""
        if self.decoding:
            return Schedule(self.tensor, self.workers, 1, False, self.settings)
        if torch.compiler.is_compiling():
            return Schedule(self.tensor, self.workers, TASK_TOKENS, True, self.settings)  # serves any plan
        schedule = Schedule(self.tensor, self.workers, self.task_tokens, self.chunked, self.settings)
        if self.tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return schedule
        return schedule._replace(tasks=self.tasks, chunks=self.chunks)

    def calls(self, expected: int, wait: bool) -> int:
        """How many layer calls the device has run on this plan.

        A GPU is asked on a stream of its own, so that the host stays ahead of it. Once it has begun, the `expected`
        calls are taken to be queued, unless `wait` is set.
        """
        if not self.tensor.is_cuda:
            return int(self.tensor[0, Header.CALLS])
        stream = torch.cuda.current_stream(self.tensor.device)
        while True:
            idle = stream.query()
            with torch.cuda.stream(_side_stream(self.tensor.device)):
                header = self.tensor[0].tolist()
            calls: int = header[Header.CALLS] if header[Header.SERIAL] == self._serial else 0
            if idle or calls >= expected:
                return calls
            if calls and not wait:
                return expected

    def fill(
        self,
        slots: Sequence[int],
        lengths: Sequence[int],
        counts: Sequence[int],
        floors: Sequence[int],
        append: bool,
        table_rows: Sequence[int] | None = None,
        reach: int = 1,
    ) -> None:
        """Plan a step from arguments that are known to be valid. By default a sequence's table row is its slot."""
        numbers = *slots, *lengths, *counts, *floors, *(slots if table_rows is None else table_rows)
        packed = np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)  # twice as fast as np.array
        slot, length, count, floor, table_row = packed.reshape(5, -1)
        self.tokens, self.append = sum(counts), append
        self.decoding = self.tokens == len(counts)
        if self.decoding:
            self.task_tokens, self.chunked, tokens = 1, False, count
        else:
            short = count <= SHORT_STEP
            tasks = np.where(short, -(-count // TASK_TOKENS), 1)
            offset = (np.arange(tasks.sum()) - np.repeat(tasks.cumsum() - tasks, tasks)) * TASK_TOKENS
            each: list[NDArray[Any]] = [slot, length, count, floor, table_row, short]
            slot, length, count, floor, table_row, short = (np.repeat(x, tasks) for x in each)
            tokens = np.where(short, np.minimum(count - offset, TASK_TOKENS), count)
            most = int(tokens.max(initial=0, where=short))
            self.task_tokens, self.chunked = (most if most <= 2 else TASK_TOKENS), not short.all()

        plan = np.zeros((len(slot) + 2, PLAN_WIDTH), dtype=np.int32)
        columns = plan[1:-1].T
        columns[_SLOT], columns[_LENGTH], columns[_COUNT], columns[_TABLE_ROW] = slot, length, count, table_row
        start = length
        if not self.decoding:
            columns[_OFFSET], start = offset, length + offset
        np.add.accumulate(tokens, out=plan[2:, _ROW])
        columns[_PAGED] = paged = np.maximum(floor, (length - ROLLBACK) // PAGE)
        end = start + tokens if append else length
        # A unit for each page, and one for every UNIT_TOKENS of the tokens after them.
        units = (end - paged * (PAGE - UNIT_TOKENS) + (UNIT_TOKENS - 1)) // UNIT_TOKENS
        if self.window is not None:
            seen_from = (start + 1 if append else length) - self.window
            columns[_FIRST_PAGE] = first_page = np.minimum(np.maximum(seen_from, 0) // PAGE, paged)
            units -= first_page
        if self.chunked:
            units *= count <= SHORT_STEP
        np.add.accumulate(units, out=plan[2:, _UNIT])
        self._serial = (self._serial + 1) % 2**31
        plan[0, :_HEADER_WIDTH] = len(slot), self.tokens, plan[-1, _UNIT], append, reach, 0, self._serial
        self.tasks, self.chunks = len(slot), ()
        self.fills_pages = append and bool(np.count_nonzero((length ^ end) >= PAGE))
        if self.chunked and append:
            self.chunks = [Entry._make([*row, reach]) for row in plan[1:-1][count > SHORT_STEP].tolist()]
        self.tensor[: len(plan)].copy_(staged(plan, self.tensor.device), non_blocking=True)
