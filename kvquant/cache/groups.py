"""The layers that have one window. They share a pool of page numbers, a page table and a plan."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from kvquant.cache.sequences import PageList, Sequence
from kvquant.format.cards import Card
from kvquant.format.sizes import CacheShape, pages_for
from kvquant.kernels.calls import Storage
from kvquant.ops import storage
from kvquant.ops.plan import Plan, write_entries

PENDING = -1


@dataclass(eq=False)
class LayerState:
    """What changes of a layer. It refers to nothing above it, so a cache's memory is freed without the collector."""

    index: int
    storage: Storage
    rows: int = PENDING  # those that it was given in this step


class LayerGroup:
    """`index` is that of its pool in the allocator, and of its page list in each sequence."""

    table: Tensor  # int32 [rows, entries]. Those that no step reads may be stale
    plan: Plan

    def __init__(self, index: int, window: int | None) -> None:
        self.index, self.window = index, window
        self.layers: list[LayerState] = []

    def pages_of(self, sequence: Sequence) -> PageList:
        return sequence.lists[self.index]

    def allocate(self, shape: CacheShape, card: Card, device: torch.device) -> tuple[Tensor, Plan]:
        """A table and a plan for `use`."""
        table = storage.allocate(shape.table_shape, torch.int32, device)
        return table, Plan(shape.max_seqs, shape.workers(self.window, card), self.window, device)

    def _allocate_layer(self, shape: CacheShape, index: int, dtype: torch.dtype, old: Storage | None = None) -> Storage:
        pages = shape.pool_pages(self.window)
        return storage.allocate_layer(shape.layers[index], pages, shape.max_seqs, self.table, dtype, old)

    def add_layers(self, shape: CacheShape, dtype: torch.dtype) -> None:
        own = [index for index, layer in enumerate(shape.layers) if layer.window == self.window]
        self.layers = [LayerState(index, self._allocate_layer(shape, index, dtype)) for index in own]

    def enlarge_layers(self, shape: CacheShape) -> None:
        for layer in self.layers:
            layer.storage = self._allocate_layer(shape, layer.index, layer.storage.recent.dtype, layer.storage)

    def use(self, table: Tensor, plan: Plan) -> None:
        self.table, self.plan = table, plan
        for layer in self.layers:
            layer.storage = layer.storage._replace(table=table)

    def upload(self, starts: dict[Sequence, int]) -> None:
        """Each sequence's entries from the given page number on, in one copy. Dropped pages keep theirs."""
        places: list[int] = []
        ids: list[int] = []
        width = self.table.shape[1]
        for sequence, start in starts.items():
            row, end = sequence.row, pages_for(sequence.length)
            places += range(row * width + start, row * width + end)
            ids += self.pages_of(sequence).ids[start:end]
        write_entries(self.table, places, ids)
