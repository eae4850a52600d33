"""A step's plan: made once on the host, read by every layer's kernels on the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.format.layout import PAGE, PLAN_WIDTH, ROLLBACK, SHORT_STEP, TASK_TOKENS, UNIT_TOKENS, Column, plan_rows
from kvquant.kernels.calls import Schedule

_SLOT, _LENGTH, _COUNT, _OFFSET, _ROW, _FIRST_PAGE, _PAGED, _UNIT = map(int, Column)


def paged_count(length: int, floor: int) -> int:
    """How many of a sequence's pages the next step reads quantized."""
    return max(floor, (length - ROLLBACK) // PAGE)


def staged(values: NDArray[np.integer], device: torch.device) -> Tensor:
    """Host memory that `device` can copy from without a sync. PyTorch keeps a pinned block until its copy is done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


def to_device(numbers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return staged(np.array(numbers, dtype=np.int64), device).to(device, non_blocking=True)


class Plan:
    """The device tensor never moves, so a captured graph follows each update."""

    def __init__(self, max_seqs: int, workers: int, window: int | None, device: torch.device) -> None:
        self.max_seqs, self.workers, self.window = max_seqs, workers, window
        with torch.inference_mode(False):
            self.tensor = torch.zeros(plan_rows(max_seqs), PLAN_WIDTH, dtype=torch.int32, device=device)
        self.tokens, self.append = 0, True
        self.decoding, self.task_tokens, self.chunked = True, 1, False
        self.prompts: Sequence[int] = ()

    @property
    def schedule(self) -> Schedule:
        """Compiled code guards on all that it reads, so it learns only whether the step decodes."""
        if not torch.compiler.is_compiling():
            return Schedule(self.tensor, self.workers, self.task_tokens, self.chunked, self.prompts)
        if self.decoding:
            return Schedule(self.tensor, self.workers, 1, False)
        return Schedule(self.tensor, self.workers, TASK_TOKENS, True)  # serves any plan

    def fill(
        self, slots: Sequence[int], lengths: Sequence[int], counts: Sequence[int], floors: Sequence[int], append: bool
    ) -> None:
        """Plan a step from arguments that are known to be valid."""
        slot, length, count, floor = np.array([slots, lengths, counts, floors], dtype=np.int32)
        self.tokens, self.append = sum(counts), append
        offset: NDArray[np.int32] | int = 0
        self.decoding = self.tokens == len(counts)
        self.prompts = counts if append and not self.decoding and not any(lengths) and max(counts) > SHORT_STEP else ()
        if self.decoding:
            self.task_tokens, self.chunked, tokens = 1, False, count
        else:
            short = count <= SHORT_STEP
            tasks = np.where(short, -(-count // TASK_TOKENS), 1)
            offset = (np.arange(tasks.sum()) - np.repeat(tasks.cumsum() - tasks, tasks)) * TASK_TOKENS
            slot, length, count, floor, short = (np.repeat(x, tasks) for x in (slot, length, count, floor, short))
            tokens = np.where(short, np.minimum(count - offset, TASK_TOKENS), count)
            most = int(tokens.max(initial=0, where=short))
            self.task_tokens, self.chunked = (most if most <= 2 else TASK_TOKENS), not short.all()

        plan = np.zeros((len(slot) + 2, PLAN_WIDTH), dtype=np.int32)
        columns = plan[1:-1].T
        columns[_SLOT], columns[_LENGTH], columns[_COUNT], columns[_OFFSET] = slot, length, count, offset
        plan[2:, _ROW] = tokens.cumsum()
        columns[_PAGED] = paged = np.maximum(floor, (length - ROLLBACK) // PAGE)
        end = length + offset + tokens if append else length
        units = paged + (end - paged * PAGE + (UNIT_TOKENS - 1)) // UNIT_TOKENS
        if self.window is not None:
            seen_from = (length + offset + 1 if append else length) - self.window
            columns[_FIRST_PAGE] = first_page = np.minimum(np.maximum(seen_from, 0) // PAGE, paged)
            units -= first_page
        if self.chunked:
            units *= count <= SHORT_STEP
        plan[2:, _UNIT] = units.cumsum()
        plan[0, :4] = len(slot), self.tokens, max(1, -(-int(plan[-1, _UNIT]) // self.workers)), append
        self.tensor[: len(plan)].copy_(staged(plan, self.tensor.device), non_blocking=True)
