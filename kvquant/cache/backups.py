"""Copies of what a step will overwrite and `abort_step` would need. Decode steps need none."""

from __future__ import annotations

import tempfile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvquant.cache.allocator import Growth
from kvquant.format.layout import PAGE, RING, ROLLBACK
from kvquant.format.sizes import pages_for
from kvquant.ops.devices import to_device
from kvquant.ops.group import KVSource, LayerGroup


class Backup(NamedTuple):
    """Rows of a tensor. Those on the cache's own device have an index, and the others are a single row."""

    source: KVSource
    target: Tensor
    rows: Tensor | None
    contents: Tensor

    @property
    def device_bytes(self) -> int:
        return 0 if self.rows is None else self.contents.nbytes

    def restore(self) -> None:
        if self.rows is None:
            self.target.copy_(self.contents)
        else:
            self.target.index_copy_(0, self.rows, self.contents)


def _slots_at_risk(growth: Growth) -> list[int]:
    """A short step's tokens fit the ring's spare slots. A long one may reach tokens that the ring still has to hold."""
    if growth.tokens - len(growth.counts) < ROLLBACK:  # no count can be above it
        return []
    slots = []
    for sequence, length, end in zip(growth.sequences, growth.lengths, growth.ends, strict=True):
        oldest = max(sequence.floor, pages_for(length - RING)) * PAGE
        if end - length > ROLLBACK and oldest < min(length, end - RING):
            slots.append(sequence.slot)
    return slots


def _off_the_device(tensors: list[Tensor]) -> list[Tensor]:
    """Copies in host memory, or in a temporary file if that is the device's memory."""
    if not tensors[0].is_cpu:
        return [x.to("cpu", non_blocking=True) for x in tensors]
    with tempfile.TemporaryFile() as file:
        for x in tensors:
            file.write(x.view(torch.uint8).numpy().data)
        file.flush()
        pieces = torch.from_numpy(np.memmap(file, np.uint8, "r+")).split([x.nbytes for x in tensors])
    return [piece.view(x.dtype).view(x.shape) for piece, x in zip(pieces, tensors, strict=True)]


def back_up(growth: Growth, reused: list[list[int]], groups: list[LayerGroup]) -> list[Backup]:
    """`reused` are each pool's pages that a window dropped and the step took again."""
    targets = []
    if slots := _slots_at_risk(growth):
        targets.append((slots, [(x, x.storage.recent) for group in groups for x in group.sources]))
    for group, pages in zip(groups, reused, strict=False):
        if pages:
            targets.append((pages, [(x, x.storage.pages) for x in group.sources]))
    if targets and groups[0].scratch.fixed:  # a budget has no room for copies
        single = [(source, x[number]) for numbers, tensors in targets for source, x in tensors for number in numbers]
        copies = _off_the_device([row for _, row in single])
        return [Backup(source, row, None, copy) for (source, row), copy in zip(single, copies, strict=True)]
    backups = []
    for numbers, tensors in targets:
        rows = to_device(numbers, tensors[0][1].device)
        backups += [Backup(source, tensor, rows, tensor[rows]) for source, tensor in tensors]
    return backups
