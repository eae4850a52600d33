"""The layers that have one window. They share a pool of page numbers, a page table and a plan."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from kvquant.cache.arguments import LayerRole
from kvquant.cache.sequences import PageList, Sequence
from kvquant.format.cards import Card
from kvquant.format.sizes import CacheShape, pages_for
from kvquant.kernels import operations
from kvquant.kernels.calls import Schedule, Storage
from kvquant.ops import devices, storage
from kvquant.ops.devices import write_entries
from kvquant.ops.plan import Plan

PENDING = -1


@dataclass(eq=False)
class LayerState:
    """A layer's keys and values. It refers to nothing above it, so a cache's memory is freed without the collector."""

    index: int  # among the layers that have keys of their own
    storage: Storage
    lent: tuple[Tensor, Tensor] | None = None  # the step's k and v, while later layers have yet to read them


@dataclass(eq=False)
class Turn:
    """A layer's call in each step."""

    index: int
    owner: LayerState  # whose keys it reads
    last_reader: int  # the last layer to read them. Its call stores the step's tokens
    rows: int = PENDING  # those that it was given in this step


class LayerGroup:
    """`index` is that of its pool in the allocator, and of its page list in each sequence."""

    table: Tensor  # int32 [rows, entries]. Those that no step reads may be stale
    plan: Plan

    def __init__(self, index: int, window: int | None, aligned: bool, calls: int) -> None:
        """`aligned` says that all its windows are fixed chunks. `calls` counts the layers that read its keys."""
        self.index, self.window, self.aligned, self.calls = index, window, aligned, calls
        self.layers: list[LayerState] = []
        self._alike: list[list[LayerState]] = []  # the layers, by their shape and format

    def pages_of(self, sequence: Sequence) -> PageList:
        return sequence.lists[self.index]

    def allocate(self, shape: CacheShape, card: Card, device: torch.device) -> tuple[Tensor, Plan]:
        """A table and a plan for `use`."""
        table = devices.allocate(shape.table_shape, torch.int32, device)
        return table, Plan(shape.max_seqs, shape.workers(self.window, card), self.window, device, None, self.aligned)

    def _allocate_layer(self, shape: CacheShape, index: int, dtype: torch.dtype, old: Storage | None = None) -> Storage:
        pages = shape.pool_pages(self.window)
        return storage.allocate_layer(shape.layers[index], pages, shape.max_seqs, self.table, dtype, old)

    def add_layers(self, shape: CacheShape, dtype: torch.dtype) -> None:
        own = [index for index, layer in enumerate(shape.layers) if layer.window == self.window]
        self.layers = [LayerState(index, self._allocate_layer(shape, index, dtype)) for index in own]
        kinds = dict.fromkeys(shape.layers[index] for index in own)
        self._alike = [[x for x in self.layers if shape.layers[x.index] == kind] for kind in kinds]

    def write_pages(self, backend: str, schedule: Schedule) -> None:
        """Quantize the pages that a step has filled, in one launch for all the layers that are alike."""
        for layers in self._alike:
            operations.write_alike_pages(backend, [layer.storage for layer in layers], schedule)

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


def make_groups(
    shape: CacheShape, roles: list[LayerRole], dtype: torch.dtype, card: Card, device: torch.device
) -> list[LayerGroup]:
    groups = []
    for index, window in enumerate(shape.windows):
        readers = [role for role in roles if shape.layers[role.owner].window == window]
        group = LayerGroup(index, window, all(role.aligned for role in readers), len(readers))
        group.use(*group.allocate(shape, card, device))
        group.add_layers(shape, dtype)
        groups.append(group)
    return groups


def make_turns(roles: list[LayerRole], groups: list[LayerGroup]) -> list[Turn]:
    states = {layer.index: layer for group in groups for layer in group.layers}
    last_readers = {role.owner: index for index, role in enumerate(roles)}
    return [Turn(index, states[role.owner], last_readers[role.owner]) for index, role in enumerate(roles)]
