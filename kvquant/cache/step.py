"""The cache's side of a step: taking its pages, finding out whether it has finished, and undoing it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvquant.cache import allocator
from kvquant.cache.allocator import Allocator, Growth
from kvquant.cache.journal import Journal
from kvquant.cache.sequences import Sequence
from kvquant.cache.tables import PageTables
from kvquant.format.errors import StepError
from kvquant.format.layout import PAGE, RING, ROLLBACK
from kvquant.format.sizes import pages_for
from kvquant.kernels.planning import Sequences
from kvquant.ops import devices
from kvquant.ops.group import PENDING, GroupLayer, KVSource, LayerGroup


class Backup(NamedTuple):
    """Rows that a long step overwrites. Those on the cache's device have an index, and the others are a single row."""

    source: KVSource
    target: Tensor
    rows: Tensor | None
    contents: Tensor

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
        rows = devices.to_device(numbers, tensors[0][1].device)
        backups += [Backup(source, tensor, rows, tensor[rows]) for source, tensor in tensors]
    return backups


class Unchecked(NamedTuple):
    """A decode step that the GPU was still running when the next one began."""

    growth: Growth
    replayable: bool
    calls: list[Tensor]  # each group's count, on its way to pinned memory
    arrived: torch.cuda.Event


class Step:
    def __init__(self, owner: Allocator, groups: list[LayerGroup]) -> None:
        """A group's index is that of its pool in the allocator, and of its page list in each sequence."""
        self.allocator, self.groups, self._first = owner, groups, groups[0]
        self.tables = PageTables(owner, groups)
        self.journal = Journal(self.tables.rebuild)
        self.graphed = False  # whether a graph may hold the addresses of today's tensors
        self._retired: list[Tensor] = []
        self.backups: list[Backup] = []
        self._growth = owner.plan_growth([], [], append=True)
        self._held = False
        self._attempted: set[GroupLayer] = set()
        self._unchecked: Unchecked | None = None

    def _miscount(self, calls: list[Tensor], replayable: bool) -> str | None:
        for group, count in zip(self.groups, map(int, calls), strict=True):
            if count < len(group.layers):
                return "its graph was not replayed, or lacks a layer or rows, or was captured before the cache grew"
            if count > len(group.layers) and not replayable:
                return "a layer was called twice, which overwrote its tokens"
        return None

    def _earlier_fault(self) -> str | None:
        """That of the step before this one, if it is still unchecked. It stays until `abort_step`."""
        if self._unchecked is None:
            return None
        self._unchecked.arrived.synchronize()
        fault = self._miscount(self._unchecked.calls, self._unchecked.replayable)
        if fault is None:
            self._unchecked = None
        return fault

    def _fault(self, may_defer: bool = False) -> str | None:
        """Why the step's tokens do not all lie in every layer as they should."""
        if not (self._first.plan.tokens and any([group.waiting for group in self.groups])):
            return None
        for group in self.groups:
            if fault := group.missing_call():
                return fault
        calls = [group.plan.calls for group in self.groups]
        if may_defer and calls[0].is_cuda and self._first.plan.decoding:
            stream = torch.cuda.current_stream(calls[0].device)
            if all(group.waiting == len(group.layers) for group in self.groups) and not stream.query():
                calls, arrived = [count.to("cpu", non_blocking=True) for count in calls], torch.cuda.Event()
                arrived.record(stream)
                self._unchecked = Unchecked(self._growth, self._first.replayable, calls, arrived)
                return None
        return self._miscount(calls, self._first.replayable)

    def _enter(self, call: str) -> None:
        if devices.is_capturing(self._first.plan.tensor):
            raise StepError(f"{call} runs on the host, so it cannot be captured in a CUDA graph: call it outside")
        self.journal.settle()

    def require_finished(self, call: str, may_defer: bool = False) -> None:
        """The start of every call that reads a whole sequence or changes one.

        With `may_defer`, one decode step follows another. The host then stays ahead of a busy GPU, and checks the count
        at its next call, when both steps can still be rolled back exactly.
        """
        self._enter(call)
        if any([x.compiled_call and not (x.waiting or x.replayable) for x in self.groups]):
            self.close()
            raise StepError(
                "compiled code called a layer outside a step, so its result was wrong: call begin_step first"
            )
        if fault := self._earlier_fault():
            raise StepError(f"{call} found the step before the last one unfinished: {fault}. Call abort_step()")
        if fault := self._fault(may_defer):
            raise StepError(f"{call} needs the step to be finished, but {fault}: finish it or call abort_step()")
        for group in self.groups:
            group.finish()

    def stop(self) -> None:
        """It may be repeated."""
        for group in self.groups:
            group.stop()
        self._held, self.backups = False, []

    def end(self) -> None:
        """Leave a finished step behind, so that nothing of it can touch the sequences again."""
        if self._first.planned:
            with self.journal.change(self.stop):
                self.stop()

    def close(self) -> None:
        """Make a finished step final."""
        self._held, self.backups = False, []
        for group in self.groups:
            group.close()

    def begin(self, growth: Growth, *, append: bool, graph: bool, hold: bool) -> None:
        """`growth` is known to fit the pools, and its sequences to fit the tables."""
        floors = [sequence.floor for sequence in growth.sequences]
        with self.journal.change(partial(self._undo, growth, floors, [])):
            reused = self.allocator.grow(growth)
            self.backups, self._attempted = back_up(growth, reused, self.groups), set()
            slots = [sequence.slot for sequence in growth.sequences]
            sequences = Sequences(slots, growth.lengths, growth.counts, floors, self.tables.update(growth) or slots)
            for group in self.groups:
                group.begin(sequences, append=append, max_rows=self.tables.max_rows, replayable=graph)
            self._growth, self._held, self.graphed = growth, hold or graph, self.graphed or graph

    def _undo(self, growth: Growth, floors: list[int], copies: list[Backup]) -> None:
        allocator.shrink(growth, floors)
        for copy in copies:
            copy.restore()
        self.stop()

    def abort(self, truncate: Callable[[Sequence, int], None]) -> bool:
        """Undo this step, and if the one before has failed, take its sequences back to where that began."""
        self._enter("abort_step")
        if aborted := bool(self._held or self._fault()):
            undo = partial(self._undo, self._growth, allocator.floors_after_abort(self._growth), self.backups)
            with self.journal.change(undo):
                self.allocator.return_pages(self._growth)
                undo()
        if self._unchecked is None or not self._earlier_fault():
            return aborted
        for sequence, length in zip(self._unchecked.growth.sequences, self._unchecked.growth.lengths, strict=True):
            if sequence.live:
                truncate(sequence, length)
        self._unchecked = None
        return True

    def retire_graphs(self) -> None:
        """Before any tensor moves. An old graph keeps a plan of padding, so a replay touches nothing and is noticed."""
        if self.graphed:
            self._retired += [group.plan.tensor for group in self.groups]
            for group in self.groups:
                group.plan = group.plan.empty_copy()
            self.graphed = False

    @property
    def tensors(self) -> list[Tensor]:
        """Those on the cache's device."""
        copies = [copy.contents for copy in self.backups if copy.rows is not None]
        return [*(group.plan.tensor for group in self.groups), *self._retired, *copies]

    def call[T](self, method: Callable[..., T], layer: GroupLayer, *arguments: Any) -> T:
        """A group's `attend` or `store`, with the backups that it may need or free."""
        if torch.compiler.is_compiling() or self._first.on_device:
            return method(layer, *arguments)
        self.journal.settle()
        if self.backups and layer.rows == PENDING:
            for copy in self.backups if layer in self._attempted else ():
                if copy.source is layer.kv_source:  # its last call may have overwritten what this one must read
                    copy.restore()
            self._attempted.add(layer)
        result = method(layer, *arguments)
        if self.backups and not self._held and not any(group.waiting for group in self.groups):
            self.backups = []
        return result

    def stored_lengths(self, group: LayerGroup, layer: GroupLayer, sequences: list[Sequence]) -> list[int]:
        """A layer holds a step's tokens only once it has stored them."""
        if group.has_stored(layer.kv_source) or not self._fault():
            return [sequence.length for sequence in sequences]
        before = dict(zip(self._growth.sequences, self._growth.lengths, strict=True))
        return [before.get(sequence, sequence.length) for sequence in sequences]
