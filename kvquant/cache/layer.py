"""One layer of a cache: the object that an attention module keeps and calls."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from kvquant.cache.groups import LayerGroup, LayerState
from kvquant.cache.scratch import Scratch
from kvquant.cache.sequences import NO_PAGE, Sequence
from kvquant.cache.step import Step
from kvquant.format.sizes import pages_for
from kvquant.kernels import operations
from kvquant.kernels.calls import Storage
from kvquant.ops import inputs, storage
from kvquant.ops.plan import Plan, to_device


class Layer:
    """An operation of `ops` on this layer's tensors, which the step lets run only in its turn."""

    def __init__(self, state: LayerState, group: LayerGroup, step: Step, scratch: Scratch, backend: str) -> None:
        self.index, self.group = state.index, group
        self._state, self._step, self._scratch, self._backend = state, step, scratch, backend

    def __repr__(self) -> str:
        return f"Layer({self.index}, format={self.format!r}, window={self.window})"

    @property
    def storage(self) -> Storage:
        return self._state.storage

    @property
    def plan(self) -> Plan:
        return self.group.plan

    @property
    def format(self) -> str:
        return self.storage.record.name

    @property
    def window(self) -> int | None:
        return self.plan.window

    def _scratch_for(self, q: Tensor) -> Tensor | None:
        scratch = self._scratch
        if scratch.tensor is None:
            scratch.tensor = scratch.reserve(self._step.allocator.shape, q.shape[1])
        if scratch.budgeted and scratch.q_heads is None:
            scratch.check_budget(q, self.group.plan)
        return scratch.tensor

    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        return_lse: Literal[False] = False,
        **options: float | Tensor | None,
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        return_lse: Literal[True],
        **options: float | Tensor | None,
    ) -> tuple[Tensor, Tensor]: ...

    def __call__(  # type: ignore[misc]
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Store k and v [tokens, KV heads, head_dim], and attend causally with q [tokens, heads, head_dim].

        Rows past the step's tokens are padding: they store nothing and return zeros. `sinks` and
        `alibi_slopes` are [heads]. The log-sum-exp is fp32 [tokens, heads], natural, and includes the sinks.
        """
        state, plan, step, scratch = self._state, self.group.plan, self._step, self._scratch
        compiling = torch.compiler.is_compiling()
        if not compiling:
            step.check_turn(state)
        options = inputs.check_attend(
            q, k, v, state.storage, plan, scratch.q_heads, scale, softcap, sinks, alibi_slopes
        )
        # Compiled code takes the scratch only if it is sure to be there: one that appeared later would recompile it.
        partials = (scratch.tensor if scratch.budgeted else None) if compiling else self._scratch_for(q)
        workspace = None if compiling else scratch.workspace
        result = operations.attend(
            self._backend, q, k, v, state.storage, plan.schedule, options, return_lse, True, partials, workspace
        )
        step.report(state, q.shape[0], compiling)
        return result

    def store(self, k: Tensor, v: Tensor, *, q: Tensor | None = None) -> None:
        """Take this layer's turn in the step without attending.

        Pass the tokens' queries if you have them. Without, keys get their nearest codes, which some models bear badly.
        """
        compiling = torch.compiler.is_compiling()
        if not compiling:
            self._step.check_turn(self._state)
        inputs.check_store(q, k, v, self.storage, self.plan, self._scratch.q_heads)
        operations.store(self._backend, q, k, v, self.storage, self.plan.schedule)
        self._step.report(self._state, k.shape[0], compiling)

    def _table_of(self, sequences: list[Sequence]) -> Tensor:
        """A row for each. The cache's own table is sure to hold only the step's sequences."""
        rows = [self.group.pages_of(sequence).ids[: pages_for(sequence.length)] for sequence in sequences]
        width = max(map(len, rows), default=0) + 1
        padded = [row + [NO_PAGE] * (width - len(row)) for row in rows]
        return to_device(padded, self.storage.pages.device).int().view(len(rows), width)

    def query_stored(self, q: Tensor, seqs: list[int], **options: Any) -> Any:
        """Attend with one row of q per sequence over all that this layer holds of it, at any point of a step."""
        self._step.journal.settle()
        inputs.check_attention(q, None, None, self.storage.recent, self._scratch.q_heads)
        sequences, counts = self._step.allocator.parse(dict.fromkeys(seqs, 1))
        if not len(q) == len(seqs) == len(sequences):
            raise ValueError(f"seqs must name a different sequence for each of q's {len(q)} rows, got {seqs}")
        lengths = [self._step.stored_length(self._state, sequence) for sequence in sequences]
        slots, floors = [x.slot for x in sequences], [x.floor for x in sequences]
        plan = Plan(self.plan.max_seqs, self.plan.workers, self.window, q.device)
        plan.fill(slots, lengths, counts, floors, False, range(len(sequences)))
        tensors = self.storage._replace(table=self._table_of(sequences))
        parsed = inputs.parse_options(q, self.window, **options)
        return operations.attend(
            self._backend, q, None, None, tensors, plan.schedule, parsed, False, True, self._scratch.tensor
        )

    def read(self, seq: int) -> tuple[Tensor, Tensor]:
        """fp32 k and v [length, KV heads, head_dim] as the next step will see them; a window gives its last tokens."""
        self._step.journal.settle()
        sequence = self._step.allocator[seq]
        length, (entries,) = self._step.stored_length(self._state, sequence), self._table_of([sequence])
        return storage.read(self.storage, sequence.slot, entries, length, sequence.floor, self.window)
