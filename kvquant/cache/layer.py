"""One layer of a cache: the object that an attention module keeps and calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kvquant.cache.sequences import NO_PAGE, Sequence
from kvquant.cache.step import Step
from kvquant.format.sizes import pages_for
from kvquant.kernels import operations
from kvquant.kernels.calls import Inputs, Request, Storage
from kvquant.kernels.planning import Sequences
from kvquant.ops import devices, storage
from kvquant.ops.group import GroupLayer
from kvquant.ops.plan import Plan


class Layer:
    """One attention layer of a `PagedQuantCache`. Each step calls each layer once, in order."""

    def __init__(self, index: int, member: GroupLayer, pool: int, step: Step) -> None:
        self.index, self.member, self.pool, self.group, self._step = index, member, pool, step.groups[pool], step

    def __repr__(self) -> str:
        name = "attention_chunk" if self.member.aligned else "window"
        return f"Layer({self.index}, format={self.format!r}, {name}={self.window})"

    @property
    def storage(self) -> Storage:
        return self.member.kv_source.storage

    @property
    def plan(self) -> Plan:
        return self.group.plan

    @property
    def format(self) -> str:
        return self.storage.record.name

    @property
    def window(self) -> int | None:
        return self.plan.extent.window

    def __call__(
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
    ) -> Any:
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
        options = {"scale": scale, "softcap": softcap, "sinks": sinks, "alibi_slopes": alibi_slopes}
        request = Request(return_lse=True) if return_lse else None
        return self._step.call(self.group.attend, self.member, Inputs(q, k, v), options, request)

    def store(self, k: Tensor | None = None, v: Tensor | None = None, *, q: Tensor | None = None) -> None:
        """Store the step's keys and values without attending. It counts as the layer's call in this step.

        Args:
            k, v: [tokens, KV heads, head_dim]. Leave them out for a layer that reads another layer's.
            q: The tokens' queries, if you have them. Without, keys get their nearest codes, which some models bear
                badly.

        Raises:
            StepError, ValueError: As for a call.
        """
        self._step.call(self.group.store, self.member, Inputs(q, k, v))

    def _entries_of(self, sequences: list[Sequence]) -> tuple[Tensor, list[int]]:
        """Their pages end to end, and where each one's start. The table is sure to hold only the step's sequences."""
        entries, starts = [NO_PAGE] * len(sequences), []  # a table has at least a row for each
        for sequence in sequences:
            starts.append(len(entries))
            entries += sequence.lists[self.pool].ids[: pages_for(sequence.length)]
        return devices.to_device([*entries, NO_PAGE], self.storage.pages.device).int(), starts

    def query_stored(self, q: Tensor, seqs: list[int], **options: Any) -> Any:
        """Attend over all that this layer holds, at any point of a step, and store nothing.

        Args:
            q: [len(seqs), heads, head_dim]: one query for each sequence, standing at its last token.
            options: `scale`, `softcap`, `sinks` and `alibi_slopes`, as for a call.
        """
        self._step.journal.settle()
        parsed = self.group.options(self.member, q, None, None, options)
        sequences, counts = self._step.allocator.parse(dict.fromkeys(seqs, 1))
        if not len(q) == len(seqs) == len(sequences):
            raise ValueError(f"seqs must name a different sequence for each of q's {len(q)} rows, got {seqs}")
        lengths, plan = self._step.stored_lengths(self.group, self.member, sequences), self.plan.empty_copy()
        entries, rows = self._entries_of(sequences)
        batch = Sequences([x.slot for x in sequences], lengths, counts, [x.floor for x in sequences], rows)
        plan.fill(batch, append=False, max_rows=len(entries))
        tensors, request = self.storage._replace(table=entries[:, None]), Request(scratch=self.group.scratch.tensor)
        return operations.attend(self.group.backend, Inputs(q, None, None), tensors, plan.schedule, parsed, request)

    def read(self, seq: int) -> tuple[Tensor, Tensor]:
        """fp32 k and v [length, KV heads, head_dim] as the next step will see them; a window gives its last tokens."""
        self._step.journal.settle()
        sequence = self._step.allocator[seq]
        (length,) = self._step.stored_lengths(self.group, self.member, [sequence])
        entries, (start,) = self._entries_of([sequence])
        return storage.read(self.storage, sequence.slot, entries[start:], length, sequence.floor, self.window)
