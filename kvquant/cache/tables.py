"""The page tables on the device, kept in step with the allocator."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from kvquant.cache.allocator import Change, Sequence
from kvquant.format.sizes import CacheShape
from kvquant.ops import storage
from kvquant.ops.plan import to_device


class PageTables:
    """One int32 table [slots, pages per sequence] for each pool. Entries that no step reads may be stale."""

    def __init__(self, shape: CacheShape, device: torch.device, old: PageTables | None = None) -> None:
        size = shape.max_seqs, shape.table_width
        self.tensors: list[Tensor] = [
            storage.allocate(size, torch.int32, device, None if old is None else old.tensors[pool])
            for pool in range(len(shape.windows))
        ]

    def _upload(self, pool: int, rows: Iterable[tuple[Sequence, int]]) -> None:
        """Each sequence's entries from the given page on, in one copy."""
        table = self.tensors[pool]
        places: list[int] = []
        ids: list[int] = []
        for sequence, start in rows:
            entries = sequence.lists[pool].entries(start)
            place = sequence.slot * table.shape[1] + start
            places += range(place, place + len(entries))
            ids += entries
        if ids:
            index, values = to_device([places, ids], table.device)
            table.view(-1).index_copy_(0, index, values.int())

    def apply(self, changes: list[Change]) -> None:
        """The entries of pages that a window drops stay, because the step still reads them."""
        for pool in range(len(self.tensors)) if changes else ():
            self._upload(pool, [(change.sequence, change.open_page) for change in changes if change.pool == pool])

    def rewrite(self, sequences: list[Sequence]) -> None:
        for pool in range(len(self.tensors)):
            self._upload(pool, [(sequence, sequence.lists[pool].first) for sequence in sequences])

    def copy_row(self, parent: Sequence, child: Sequence) -> None:
        for table, pages in zip(self.tensors, child.lists, strict=True):
            held = slice(pages.first, pages.first + len(pages.ids))
            table[child.slot, held] = table[parent.slot, held]
