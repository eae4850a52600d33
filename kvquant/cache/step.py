"""The step: the one object that begins, finishes and undoes a forward pass, and knows how far it has come."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

import torch

from kvquant.cache import allocator, backups
from kvquant.cache.allocator import Allocator, Growth
from kvquant.cache.groups import PENDING, LayerGroup, Turn
from kvquant.cache.journal import Journal
from kvquant.cache.rows import TableRows
from kvquant.cache.sequences import Sequence
from kvquant.format.errors import StepError


class Phase(Enum):
    IDLE = "no step: the plans hold only padding"
    TURNS = "each layer is to be called once, in order"
    GRAPH = "the layers may be called or replayed any number of times"
    DONE = "every layer has stored its tokens, and the step can no longer be undone"


IDLE, TURNS, GRAPH, DONE = Phase  # an Enum is slow to look up, and every layer call asks


class Unchecked(NamedTuple):
    """A decode step that the GPU was still running when the next one began."""

    growth: Growth
    phase: Phase
    calls: list[torch.Tensor]  # each group's count, on its way to pinned memory
    arrived: torch.cuda.Event


class Step:
    """A layer reports its eager calls here. The kernels count those of compiled code and graphs in the plan."""

    def __init__(
        self, owner: Allocator, groups: list[LayerGroup], turns: list[Turn], device: torch.device, backend: str
    ) -> None:
        self.allocator, self.groups, self.layers, self._backend = owner, groups, turns, backend
        self._kv_sources = [turn.owner for turn in turns if turn.last_reader != turn.index]
        self.rows = TableRows(owner)
        self.journal = Journal(self.rows.rebuild)
        self.phase = IDLE
        self.graphed = False  # whether a graph may hold the addresses of today's tensors
        self._retired: list[torch.Tensor] = []
        self.backups: list[backups.Backup] = []
        self._device, self._on_gpu = device, device.type == "cuda"
        self._growth = owner.plan_growth([], [], True)
        self._tokens, self._held = 0, False
        self._pages_due = False  # whether the step's short tasks fill pages that have yet to be quantized
        self._reported = 0  # the layers that an eager call has served
        self._started: Turn | None = None  # the latest that one began on
        self._unchecked: Unchecked | None = None
        self._compiled_call = False  # compiled code only writes this and a layer's rows, so that it adds no guard

    def _miscount(self, calls: list[torch.Tensor], phase: Phase) -> str | None:
        for group, count in zip(self.groups, map(int, calls), strict=True):
            if count < group.calls:
                return "its graph was not replayed, or lacks a layer or rows, or was captured before the cache grew"
            if count > group.calls and phase is TURNS:
                return "a layer was called twice, which overwrote its tokens"
        return None

    def _earlier_fault(self) -> str | None:
        """That of the step before this one, if it is still unchecked. It stays until `abort_step`."""
        if self._unchecked is None:
            return None
        self._unchecked.arrived.synchronize()
        fault = self._miscount(self._unchecked.calls, self._unchecked.phase)
        if fault is None:
            self._unchecked = None
        return fault

    def _fault(self, may_defer: bool = False) -> str | None:
        """Why the step's tokens do not all lie in every layer as they should."""
        if self.phase in (IDLE, DONE) or not self._tokens or self._reported == len(self.layers):
            return None
        waiting = next((layer for layer in self.layers if layer.rows < self._tokens), None)
        if waiting is not None and waiting.rows != PENDING:
            return f"layer {waiting.index} got {waiting.rows} of its {self._tokens} tokens"
        if waiting is not None and self.phase is TURNS:
            return f"layer {waiting.index} has not been called"
        calls = [group.plan.calls for group in self.groups]
        if may_defer and self._is_decoding_on_a_busy_gpu():
            calls, arrived = [count.to("cpu", non_blocking=True) for count in calls], torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(self._device))
            self._unchecked = Unchecked(self._growth, self.phase, calls, arrived)
            return None
        return self._miscount(calls, self.phase)

    def _is_decoding_on_a_busy_gpu(self) -> bool:
        if not (self._on_gpu and self.groups[0].plan.decoding) or self._reported:
            return False
        return not torch.cuda.current_stream(self._device).query()

    def _enter(self, call: str) -> None:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise StepError(f"{call} runs on the host, so it cannot be captured in a CUDA graph: call it outside")
        self.journal.settle()

    def require_finished(self, call: str, may_defer: bool = False) -> None:
        """The start of every call that reads a whole sequence or changes one.

        With `may_defer`, one decode step follows another. The host then stays ahead of a busy GPU, and checks the count
        at its next call, when both steps can still be rolled back exactly.
        """
        self._enter(call)
        if self._compiled_call and self.phase in (IDLE, DONE):
            self._compiled_call = False
            raise StepError(
                "compiled code called a layer outside a step, so its result was wrong: call begin_step first"
            )
        if fault := self._earlier_fault():
            raise StepError(f"{call} found the step before the last one unfinished: {fault}. Call abort_step()")
        if fault := self._fault(may_defer):
            raise StepError(f"{call} needs the step to be finished, but {fault}: finish it or call abort_step()")
        if self._pages_due:
            self._write_pages()

    def _write_pages(self) -> None:
        """No step reads a page until 32 tokens after it fills."""
        for group in self.groups:
            group.write_pages(self._backend, group.plan.schedule)
        self._pages_due = self.phase is GRAPH  # which may be replayed again, on other inputs

    def _reset_turns(self) -> None:
        self._reported, self._started, self._compiled_call = 0, None, False
        for layer in self.layers:
            layer.rows = PENDING
        self._drop_lent()

    def _drop_lent(self) -> None:
        for kv_source in self._kv_sources:
            kv_source.lent = None

    def _stop(self) -> None:
        """A graph replayed from here until the next step sees only padding. It may be repeated."""
        self._pages_due = False
        for group in self.groups:
            group.plan.fill([], [], [], [], append=True)
        self._reset_turns()
        self.phase, self.backups = IDLE, []

    def end(self) -> None:
        """Leave a finished step behind, so that nothing of it can touch the sequences again."""
        if self.phase is not IDLE:
            with self.journal.change(self._stop):
                self._stop()

    def close(self) -> None:
        """Make a finished step final. A graph step stays open to replays."""
        self._held = False
        if self.phase is TURNS:
            self.phase, self._compiled_call = DONE, False
        self.backups = []
        self._drop_lent()

    def begin(self, growth: Growth, append: bool, graph: bool, hold: bool, budgeted: bool) -> None:
        """`growth` is known to fit the pools, and its sequences to fit the tables."""
        floors = [sequence.floor for sequence in growth.sequences]
        with self.journal.change(partial(self._undo, growth, floors, [])):
            reused = self.allocator.grow(growth)
            self.backups = backups.back_up(growth, reused, self.groups, budgeted)
            if growth.busy:
                self._update_tables(growth)
            slots = [sequence.slot for sequence in growth.sequences]
            rows = slots if self.rows.by_slot else [sequence.row for sequence in growth.sequences]
            for group in self.groups:
                group.plan.fill(slots, growth.lengths, growth.counts, floors, append, rows, self.rows.max_rows)
            self._reset_turns()
            self._pages_due = self.groups[0].plan.fills_pages and not self.groups[0].plan.has_chunks
            self._growth, self._tokens, self._held = growth, growth.tokens, hold or graph
            self.phase, self.graphed = GRAPH if graph else TURNS, self.graphed or graph

    def _update_tables(self, growth: Growth) -> None:
        moved = dict.fromkeys(self.rows.place(growth), 0)
        for group in self.groups:
            changes = growth.changes[group.index] if growth.changes else []
            group.upload({change.sequence: change.open_page for change in changes} | moved)

    def _undo(self, growth: Growth, floors: list[int], copies: list[backups.Backup]) -> None:
        allocator.shrink(growth, floors)
        for copy in copies:
            copy.restore()
        self._stop()

    def abort(self) -> bool:
        self._enter("abort_step")
        if self.phase in (IDLE, DONE) or not (self._held or self._fault()):
            return False
        undo = partial(self._undo, self._growth, allocator.floors_after_abort(self._growth), self.backups)
        with self.journal.change(undo):
            self.allocator.return_pages(self._growth)
            undo()
        return True

    def roll_back_earlier(self, truncate: Callable[[Sequence, int], None]) -> bool:
        """If the step before the last has failed, take its sequences back to where it began."""
        if self._unchecked is None or not self._earlier_fault():
            return False
        growth = self._unchecked.growth
        for sequence, length in zip(growth.sequences, growth.lengths, strict=True):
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

    def check_turn(self, layer: Turn) -> None:
        """Before an eager call."""
        if self.journal.repair is not None:
            self.journal.settle()
        if self.phase is GRAPH:
            return
        if self.phase is IDLE:
            raise StepError(f"layer {layer.index} was called outside a step: call cache.begin_step(counts) first")
        if layer.rows != PENDING or self.phase is DONE:
            raise StepError(f"layer {layer.index} was already called in this step: each step calls each layer once")
        if layer.index and self.layers[layer.index - 1].rows == PENDING:
            raise StepError(
                f"layer {layer.index} was called before layer {layer.index - 1}: a step calls them in order"
            )
        if self._started is layer:  # its last call failed, perhaps after it had overwritten what this one must read
            for copy in self.backups:
                if copy.layer is layer.owner:
                    copy.restore()
        self._started = layer

    def report(self, layer: Turn, rows: int, compiled: bool = False) -> None:
        """After a call. One that is being captured has stored nothing yet."""
        if compiled:
            layer.rows, self._compiled_call = rows, True
        elif layer.rows == PENDING:
            captured = self._on_gpu and torch.cuda.is_current_stream_capturing()
            layer.rows, self._reported = rows, self._reported + (not captured)
            if self._reported == len(self.layers) and not self._held:
                self.phase, self.backups = DONE, []
                self._drop_lent()

    def stored_length(self, layer: Turn, sequence: Sequence) -> int:
        """A layer holds a step's tokens only once it has stored them."""
        ran = self._reported or self._compiled_call  # and was not merely captured
        served = ran and self.layers[layer.last_reader].rows >= self._tokens
        if served or sequence not in self._growth.sequences or not self._fault():
            return sequence.length
        return self._growth.lengths[self._growth.sequences.index(sequence)]
