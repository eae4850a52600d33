"""The cache's side of a step: taking its pages, finding out whether it has finished, and undoing it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.cache import allocator, backups
from kvquant.cache.allocator import Allocator, Growth
from kvquant.cache.journal import Journal
from kvquant.cache.sequences import Sequence
from kvquant.cache.tables import PageTables
from kvquant.format.errors import StepError
from kvquant.kernels.planning import Sequences
from kvquant.ops import devices
from kvquant.ops.group import PENDING, GroupLayer, LayerGroup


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
        self.backups: list[backups.Backup] = []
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
            self.backups, self._attempted = backups.back_up(growth, reused, self.groups), set()
            slots = [sequence.slot for sequence in growth.sequences]
            sequences = Sequences(slots, growth.lengths, growth.counts, floors, self.tables.update(growth) or slots)
            for group in self.groups:
                group.begin(sequences, append=append, max_rows=self.tables.max_rows, replayable=graph)
            self._growth, self._held, self.graphed = growth, hold or graph, self.graphed or graph

    def _undo(self, growth: Growth, floors: list[int], copies: list[backups.Backup]) -> None:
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
    def device_bytes(self) -> int:
        return sum(copy.device_bytes for copy in self.backups) + sum(plan.nbytes for plan in self._retired)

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
