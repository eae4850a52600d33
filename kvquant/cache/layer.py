"""One layer of a cache: the object that an attention module keeps and calls."""

from __future__ import annotations

from typing import Any, Literal, overload

import torch
from torch import Tensor

from kvquant.cache.arguments import LayerRole
from kvquant.cache.groups import LayerGroup, Turn
from kvquant.cache.scratch import Scratch
from kvquant.cache.sequences import NO_PAGE, Sequence
from kvquant.cache.step import Step
from kvquant.format.sizes import pages_for
from kvquant.kernels import operations
from kvquant.kernels.calls import Inputs, Options, Storage
from kvquant.kernels.reference.tokens import count_call
from kvquant.ops import inputs, storage
from kvquant.ops.devices import to_device
from kvquant.ops.plan import Plan, check_attend, check_store, parse_options


class Layer:
    """One attention layer of a `PagedQuantCache`. Each step calls each layer once, in order."""

    def __init__(
        self, turn: Turn, role: LayerRole, group: LayerGroup, step: Step, scratch: Scratch, backend: str
    ) -> None:
        self.index, self.group, self.role = turn.index, group, role
        self._turn, self._step, self._scratch, self._backend = turn, step, scratch, backend
        self._stores = turn.last_reader == turn.index
        self._passed: dict[Any, Options] = {}  # the look of its last decode call, and that call's options

    def __repr__(self) -> str:
        reach = "attention_chunk" if self.role.aligned else "window"
        return f"Layer({self.index}, format={self.format!r}, {reach}={self.window})"

    @property
    def storage(self) -> Storage:
        return self._turn.owner.storage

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

    def own_options(self, options: Options) -> Options:
        """A group may hold sliding windows and fixed chunks of one size. Its plan then covers both."""
        return options._replace(aligned=1) if self.role.aligned else options

    def _borrowed(self, k: Any, v: Any) -> tuple[Tensor | None, Tensor | None]:
        if k is not None or v is not None:
            raise ValueError(f"k and v must be None for layer {self.index}, which reads another layer's, got tensors")
        return self._turn.owner.lent or (None, None)

    def _pass_on(self, k: Tensor | None, v: Tensor | None) -> None:
        """Keep the step's keys for the later layers that read them. They are copied, as the caller may reuse them."""
        if not (self._stores or self.role.borrows) and k is not None and v is not None:
            self._turn.owner.lent = k.detach().clone(), v.detach().clone()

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
        """Store the step's keys and values, and attend causally over each sequence.

        Args:
            q: [tokens, heads, head_dim], in the order of `begin_step`'s counts. Rows past the step's tokens are
                padding: they store nothing and return zeros.
            k, v: [tokens, KV heads, head_dim]. Leave them out in a step with `append=False`, and for a layer that
                reads another layer's.
            scale: Of q.k. The default is `head_dim ** -0.5`.
            softcap: Scores become `softcap * tanh(score / softcap)`.
            sinks: [heads]: one more logit for each head, whose value is zero.
            alibi_slopes: [heads]: each score loses slope * distance.
            return_lse: Also return the natural log-sum-exp, fp32 [tokens, heads], which includes the sinks.

        Returns:
            The attention's output, with q's shape and dtype.

        Raises:
            StepError: If no step has begun, or this is not the next layer in it.
            ValueError: If a shape, dtype or device does not fit the cache.
        """
        turn, plan, step, scratch = self._turn, self.group.plan, self._step, self._scratch
        tensors, compiling = turn.owner.storage, torch.compiler.is_compiling()
        if not compiling:
            step.check_turn(turn)
        if self.role.borrows:
            k, v = self._borrowed(k, v)
        simple = not compiling and plan.decoding and sinks is None and alibi_slopes is None and not return_lse
        look = inputs.look_of(q, k, v, scale, softcap) if simple and plan.append else None
        if look is not None and (options := self._passed.get(look)) and (rows := q.shape[0]) >= plan.tokens:
            assert k is not None
            assert v is not None
            partials = self._scratch_for(q)
            out = operations.decode(self._backend, Inputs(q, k, v), tensors, plan.schedule, options, partials)
            self._pass_on(k, v)
            step.report(turn, rows)
            return out
        options = check_attend(q, k, v, tensors, plan, self.role.q_heads, scale, softcap, sinks, alibi_slopes)
        options = self.own_options(options)
        # Compiled code takes the scratch only if it is sure to be there: one that appeared later would recompile it.
        partials = (scratch.tensor if scratch.budgeted else None) if compiling else self._scratch_for(q)
        workspace, schedule = None if compiling else scratch.workspace, plan.schedule
        writes = self._stores and schedule.has_chunks
        result = operations.attend(
            self._backend,
            (q, k, v),
            tensors,
            schedule,
            options,
            return_lse,
            writes,
            partials,
            workspace,
        )
        if look is not None:
            self._passed = {look: options}
        self._pass_on(k, v)
        step.report(turn, q.shape[0], compiling)
        return result

    def store(self, k: Tensor | None = None, v: Tensor | None = None, *, q: Tensor | None = None) -> None:
        """Store the step's keys and values without attending. It counts as the layer's call in this step.

        Args:
            k, v: [tokens, KV heads, head_dim]. Leave them out for a layer that reads another layer's.
            q: The tokens' queries, if you have them. Without, keys get their nearest codes, which some models bear
                badly.

        Raises:
            StepError, ValueError: As for a call.
        """
        compiling = torch.compiler.is_compiling()
        if not compiling:
            self._step.check_turn(self._turn)
        if self.role.borrows:
            k, v = self._borrowed(k, v)
        check_store(q, k, v, self.storage, self.plan, self.role.q_heads)
        assert k is not None
        assert v is not None
        if self._stores:
            operations.store(self._backend, q, k, v, self.storage, self.plan.schedule)
        else:
            count_call(self.plan.tensor, k.shape[0])
        self._pass_on(k, v)
        self._step.report(self._turn, k.shape[0], compiling)

    def _table_of(self, sequences: list[Sequence]) -> Tensor:
        """A row for each. The cache's own table is sure to hold only the step's sequences."""
        rows = [self.group.pages_of(sequence).ids[: pages_for(sequence.length)] for sequence in sequences]
        width = max(map(len, rows), default=0) + 1
        padded = [row + [NO_PAGE] * (width - len(row)) for row in rows]
        return to_device(padded, self.storage.pages.device).int().view(len(rows), width)

    def query_stored(self, q: Tensor, seqs: list[int], **options: Any) -> Any:
        """Attend over all that this layer holds, at any point of a step, and store nothing.

        Args:
            q: [len(seqs), heads, head_dim]: one query for each sequence, standing at its last token.
            options: `scale`, `softcap`, `sinks` and `alibi_slopes`, as for a call.
        """
        self._step.journal.settle()
        inputs.check_attention(q, None, None, self.storage.recent, self.role.q_heads)
        sequences, counts = self._step.allocator.parse(dict.fromkeys(seqs, 1))
        if not len(q) == len(seqs) == len(sequences):
            raise ValueError(f"seqs must name a different sequence for each of q's {len(q)} rows, got {seqs}")
        lengths = [self._step.stored_length(self._turn, sequence) for sequence in sequences]
        slots, floors = [x.slot for x in sequences], [x.floor for x in sequences]
        plan = self.plan.empty_copy()
        plan.fill(slots, lengths, counts, floors, False, range(len(sequences)))
        tensors = self.storage._replace(table=self._table_of(sequences))
        parsed = self.own_options(parse_options(q, plan, **options))
        return operations.attend(
            self._backend, (q, None, None), tensors, plan.schedule, parsed, False, False, self._scratch.tensor
        )

    def read(self, seq: int) -> tuple[Tensor, Tensor]:
        """fp32 k and v [length, KV heads, head_dim] as the next step will see them; a window gives its last tokens."""
        self._step.journal.settle()
        sequence = self._step.allocator[seq]
        length, (entries,) = self._step.stored_length(self._turn, sequence), self._table_of([sequence])
        return storage.read(self.storage, sequence.slot, entries, length, sequence.floor, self.window)
