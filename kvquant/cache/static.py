"""Decoding without the host: sequences get their future pages at once, and each step is planned on the device.

Such a step is only tensor operations, so it compiles whole and can be replayed as a CUDA graph. A cache's books fall
behind meanwhile. They are left as a pending repair in its journal, so its next call of any kind brings them up to date.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvquant.cache.paged import PagedQuantCache
from kvquant.cache.pool import PagePool
from kvquant.cache.sequences import PageList, Sequence
from kvquant.cache.step import Step
from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE, RING
from kvquant.format.sizes import CacheShape, pages_for
from kvquant.kernels.calls import Batch
from kvquant.ops import devices
from kvquant.ops.group import LayerGroup


def static_tensor(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = devices.allocate(size, dtype, device).zero_()
    torch._dynamo.mark_static_address(tensor)
    return tensor


def _future_pages(pool: PagePool, pages: PageList, length: int, end: int, cycle: int) -> list[int]:
    """A sequence's pages up to `end` tokens. A window writes a page again after `cycle` others."""
    ids = pages.ids[: pages_for(length)]
    for index in range(length // PAGE, pages_for(end)):
        earlier = index if index < len(ids) else index - cycle
        if earlier >= pages.first and pool.can_rewrite(ids[earlier]):
            page = ids[earlier]
        else:
            pool.require(1)
            page = pool.take()
        ids[index : index + 1] = [page]
    return ids


class Progress(NamedTuple):
    """Positions of the batch, on the device. One addition makes a step final, so one that fails can be begun again."""

    position: Tensor
    begun: Tensor  # one more during a step
    limit: Tensor


class _Reserved(NamedTuple):
    sequence: Sequence
    padding: int  # by which its length is below the position
    ids: list[list[int]]  # per pool


def _catch_up(shape: CacheShape, groups: list[LayerGroup], progress: Progress, rows: list[_Reserved]) -> None:
    progress.limit.zero_()
    position, begun = int(progress.position), int(progress.begun)
    for sequence, padding, lists in rows:
        sequence.length = position - padding
        sequence.floor = max(sequence.floor, pages_for(begun - padding - RING))  # a failed step has used the ring too
        for pages, ids, window in zip(sequence.lists, lists, shape.windows, strict=True):
            pages.first, pages.ids = max(pages.first, shape.first_kept_page(sequence.length, window)), ids
    for group in groups:
        group.stop()


class StaticDecode:
    """For one batch size, until a cache grows. Its tensors never move, so a graph also serves a later `start`."""

    def __init__(self, caches: list[PagedQuantCache], rows: int) -> None:
        """Each cache has some of a model's layers."""
        self.progress = Progress(*(static_tensor((), torch.int32, caches[0].device) for _ in Progress._fields))
        self._steps, self._batches = [cache._step for cache in caches], []
        for cache in caches:
            new = partial(static_tensor, dtype=torch.int32, device=cache.device)
            starts, ends, slots, marks = new((rows + 1,)), new((rows,)), new((rows,)), new((cache.max_seqs,))
            starts.copy_(torch.arange(rows + 1))
            self._batches.append(Batch(starts, ends, slots, marks, cache.max_seqs, padding_slot=-1, max_count=1))
            for tensor in cache.tensors():
                torch._dynamo.mark_static_address(tensor)

    def start(self, seqs: list[list[int]], position: int, limit: int) -> bool:
        """Reserve pages for each cache's sequences to go from `position` to `limit`. Returns whether there was room."""
        self.stop()
        self.progress.position.fill_(position)
        self.progress.begun.fill_(position)
        try:
            for step, batch, its_seqs in zip(self._steps, self._batches, seqs, strict=True):
                self._reserve(step, batch, [step.allocator[seq] for seq in its_seqs], position, limit - position)
        except OutOfPagesError:
            self.stop()
            return False
        self.progress.limit.fill_(limit)
        return True

    def _reserve(self, step: Step, batch: Batch, sequences: list[Sequence], position: int, steps: int) -> None:
        step.require_finished("static decoding")
        step.end()
        step.journal.change(lambda: None)  # whatever happens, the pools are counted again
        shape, rows = step.allocator.shape, [_Reserved(x, position - x.length, []) for x in sequences]
        for index, (pool, window) in enumerate(zip(step.allocator.pools, shape.windows, strict=True)):
            cycle = pages_for((window or shape.context_limit) + shape.max_rollback - 1) + 1
            for row, (sequence, _, lists) in enumerate(rows):
                ids = _future_pages(pool, sequence.lists[index], sequence.length, sequence.length + steps, cycle)
                step.groups[index].table[row, : len(ids)] = torch.tensor(ids, dtype=torch.int32)
                lists.append(ids)
        batch.ends.copy_(torch.tensor([1 - row.padding for row in rows]))  # once the position is added
        batch.slots.copy_(torch.tensor([x.slot for x in sequences]))
        batch.marks[batch.slots.long()] = torch.tensor([x.floor + 1 for x in sequences]).to(batch.marks)
        step.journal.change(partial(_catch_up, shape, step.groups, self.progress, rows))

    def stop(self) -> None:
        """Bring the caches' books up to date. Until the next `start`, the position has reached its limit."""
        for step in self._steps:
            step.journal.settle()

    def begin(self) -> None:
        """Plan a step of one token for each sequence. The position must be below the limit."""
        self.progress.begun.copy_(self.progress.position + 1)
        for step, batch in zip(self._steps, self._batches, strict=True):
            for group in step.groups:
                group.begin_on_device(batch._replace(ends=batch.ends + self.progress.position.to(batch.ends.device)))

    def finish(self) -> None:
        for step in self._steps:
            for group in step.groups:
                group.finish()
        self.progress.position.add_(1)
