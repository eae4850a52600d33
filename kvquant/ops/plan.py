"""A step's plan: made once, on the host or on the device, and read by every layer's kernels on the device."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.format.layout import PAGE, PLAN_WIDTH, SHORT_STEP, TASK_TOKENS, Header, plan_rows
from kvquant.kernels import operations, planning
from kvquant.kernels.calls import Batch, Chunk, Schedule
from kvquant.kernels.settings import Settings


def paged_count(length: int, floor: int) -> int:
    """How many of a sequence's pages the next step reads quantized."""
    _, paged, _ = planning.divide(length, floor, length, length, None, None)
    return int(paged)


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


def _task_tokens(longest: int) -> int:
    """The rows that the kernels keep for each task, if no short count is above `longest`. 3 would be one more size."""
    return longest if longest <= 2 else TASK_TOKENS


class Plan:
    """The device tensor never moves, so a captured graph follows each update.

    `window` is the most tokens that a query sees. With `aligned`, it starts at a multiple of its size.
    """

    def __init__(
        self,
        max_seqs: int,
        workers: int,
        window: int | None,
        device: torch.device,
        settings: Settings | None = None,
        aligned: bool = False,
    ) -> None:
        self.max_seqs, self.workers, self.settings = max_seqs, workers, settings
        self.window, self.aligned = window, aligned
        self.num_slots = max_seqs  # the rings that it may name. `max_seqs` is the same for rows of the table
        with torch.inference_mode(False):
            self.tensor = torch.zeros(plan_rows(max_seqs), PLAN_WIDTH, dtype=torch.int32, device=device)
        self.decode_schedule = Schedule(self.tensor, workers, 1, False, settings)
        self.tokens, self.append = 0, True
        self.decoding, self.task_tokens, self.chunked = True, 1, False
        self.tasks = 0
        self.chunks: Sequence[Chunk] = ()
        self.fills_pages = False
        self._exact = True  # whether `tasks` and `chunks` are this step's, or a bound that later steps keep to

    def empty_copy(self) -> Plan:
        return Plan(self.max_seqs, self.workers, self.window, self.tensor.device, self.settings, self.aligned)

    @property
    def schedule(self) -> Schedule:
        """Compiled code guards on all that it reads, so it learns only whether the step decodes."""
        if self.decoding:
            return self.decode_schedule
        if torch.compiler.is_compiling():
            return Schedule(self.tensor, self.workers, TASK_TOKENS, True, self.settings)  # serves any plan
        schedule = Schedule(self.tensor, self.workers, self.task_tokens, self.chunked, self.settings)
        if self._exact and self.tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return schedule
        return schedule._replace(tasks=self.tasks, chunks=self.chunks)

    @property
    def calls(self) -> Tensor:
        """How many layer calls the device has run on this plan, as a view of it."""
        return self.tensor[0, Header.CALLS]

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
        rows_of_table = slots if table_rows is None else table_rows
        packed = struct.pack(f"{5 * len(counts)}i", *slots, *lengths, *counts, *floors, *rows_of_table)
        sequences = np.ndarray((5, len(counts)), np.int32, packed)  # twice as fast as np.array
        self.tokens, self.append = sum(counts), append
        self.decoding = self.tokens == len(counts)
        rows = planning.make_rows(sequences, self.decoding, append, reach, self.window, self.aligned)
        self._describe(sequences[1], sequences[2])
        self.tensor[: len(rows)].copy_(staged(rows, self.tensor.device), non_blocking=True)

    def _describe(self, length: NDArray[np.integer], count: NDArray[np.integer]) -> None:
        """What the launches depend on. Only the chunks' lengths must be exact."""
        self._exact = True
        self.fills_pages = self.append and bool(np.count_nonzero((length ^ (length + count)) >= PAGE))
        if self.decoding:
            self.task_tokens, self.chunked, self.tasks, self.chunks = 1, False, len(count), ()
            return
        short, tasks = count <= SHORT_STEP, planning.tasks_of(count)
        self.task_tokens, self.chunked = _task_tokens(int(count.max(initial=0, where=short))), not short.all()
        self.tasks, self.chunks = int(tasks.sum()), ()
        if self.chunked and self.append:
            columns = np.stack([tasks.cumsum() - tasks, length, count, count.cumsum() - count], 1)
            self.chunks = list(map(Chunk._make, columns[~short].tolist()))

    def fill_on_device(self, backend: str, batch: Batch, known: NDArray[np.integer] | None = None) -> None:
        """Plan a step from tensors. `known` are the lengths and the counts as far as the host has them."""
        operations.plan(backend, self.tensor, batch, self.window, self.aligned)
        self.tokens, self.append, self.decoding = 0, True, batch.max_count == 1
        if known is None or self.decoding:
            most = min(batch.max_count, SHORT_STEP)
            self.task_tokens, self.chunked = _task_tokens(most), batch.max_count > SHORT_STEP
            self.tasks, self.chunks = len(batch.slots) * -(-most // TASK_TOKENS), ()
            self._exact = False
        else:
            self._describe(known[0], known[1])
        self.fills_pages = True
