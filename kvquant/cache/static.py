"""Decoding without the host: sequences get their future pages at once, and each step is planned on the device.

Such a step is only tensor operations, so it compiles whole and can be replayed as a CUDA graph. The cache's books fall
behind meanwhile. They are left as a pending repair in its journal, so its next call of any kind brings them up to date
and ends the lease.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvquant.cache.pool import PagePool
from kvquant.cache.sequences import PageList, Sequence
from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE
from kvquant.format.sizes import pages_for
from kvquant.kernels import operations
from kvquant.kernels.calls import Batch
from kvquant.ops import devices, inputs
from kvquant.ops.plan import parse_options

if TYPE_CHECKING:
    from kvquant.cache.paged import PagedQuantCache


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


class StaticDecode:
    """For one batch size, until the cache grows. Its tensors never move, so a graph also serves a later `start`."""

    def __init__(self, cache: PagedQuantCache, batch: int) -> None:
        self._cache, self._step = cache, cache._step
        self._rings = cache.max_seqs
        new = partial(devices.allocate, dtype=torch.int32, device=cache.device)
        self._starts, self._lengths, self._slots = new((batch + 1,)), new((batch,)), new((batch,))
        self._marks, self._steps_left = new((cache.max_seqs,)), new(()).zero_()
        self._starts.copy_(torch.arange(batch + 1))
        for tensor in *cache.tensors(), self._starts, self._lengths, self._slots, self._marks, self._steps_left:
            torch._dynamo.mark_static_address(tensor)

    def start(self, seqs: list[int], steps: int) -> bool:
        """Reserve pages for this many more tokens of each sequence. Returns whether the pools had them."""
        step, allocator = self._step, self._step.allocator
        step.require_finished("a lease")
        step.end()
        sequences = [allocator[seq] for seq in seqs]
        self._steps_left.zero_()
        step.journal.change(lambda: None)  # whatever happens, the pools are counted again
        tables = []
        try:
            for group, pool in zip(step.groups, allocator.pools, strict=True):
                reach = allocator.shape.context_limit if group.window is None else group.window
                cycle = pages_for(reach + allocator.shape.max_rollback - 1) + 1
                tables.append(
                    [_future_pages(pool, group.pages_of(x), x.length, x.length + steps, cycle) for x in sequences]
                )
        except OutOfPagesError:
            step.journal.settle()
            return False
        for group, rows in zip(step.groups, tables, strict=True):
            for row, ids in enumerate(rows):
                group.table[row, : len(ids)] = torch.tensor(ids, dtype=torch.int32)
        self._lengths.copy_(torch.tensor([x.length for x in sequences]))
        self._slots.copy_(torch.tensor([x.slot for x in sequences]))
        self._marks[self._slots.long()] = torch.tensor([x.floor + 1 for x in sequences]).to(self._marks)
        step.journal.change(partial(self._catch_up, sequences, tables))
        self._steps_left.fill_(steps)
        return True

    def _catch_up(self, sequences: list[Sequence], tables: list[list[list[int]]]) -> None:
        self._steps_left.zero_()
        shape = self._step.allocator.shape
        for row, (sequence, length) in enumerate(zip(sequences, self._lengths.tolist(), strict=True)):
            for group, rows in zip(self._step.groups, tables, strict=True):
                pages = group.pages_of(sequence)
                pages.first, pages.ids = max(pages.first, shape.first_kept_page(length, group.window)), rows[row]
            sequence.length = length

    def end(self) -> None:
        """Bring the cache's books up to date. A graph that is replayed from here until the next `start` raises."""
        self._step.journal.settle()

    def begin(self) -> None:
        """Plan a step of one token for each sequence."""
        message = "the cache is full, or was changed after this step was compiled or captured"
        torch._assert_async(self._steps_left > 0, message)
        batch = Batch(self._starts, self._lengths + 1, self._slots, self._marks, self._rings, -1, 1)
        for group in self._step.groups:
            operations.plan(self._cache.backend, group.plan.tensor, batch, group.window, group.aligned)

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        """A layer that reads another layer's keys is given that layer's k and v."""
        layer = self._cache.layers[index]
        inputs.check_attention(q, k, v, layer.storage.recent, layer.role.q_heads)
        parsed = layer.own_options(parse_options(q, layer.plan, **options))
        schedule = layer.plan.decode_schedule
        return operations.attend(self._cache.backend, (q, k, v), layer.storage, schedule, parsed, False, False)

    def finish(self) -> None:
        """Until this call, the step may be begun again."""
        for group in self._step.groups:
            group.write_pages(self._cache.backend, group.plan.decode_schedule)
        self._lengths.add_(1)
        self._steps_left.sub_(1)
