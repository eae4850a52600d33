"""One layer of a cache: the object that an attention module keeps and calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, overload

import torch
from torch import Tensor

from kvquant.cache.allocator import Allocator, Sequence, Step
from kvquant.format.errors import StepError
from kvquant.kernels import backends
from kvquant.kernels.calls import Storage
from kvquant.ops import inputs, storage
from kvquant.ops.plan import Plan

PENDING = -1


@dataclass
class Shared:
    """What a cache's layers have in common."""

    allocator: Allocator
    backend: str
    q_heads: int | None
    step: Step | None = None
    graph_step: bool = False
    backups: list[storage.Backup] = field(default_factory=list)
    scratch: Tensor | None = None
    scratch_floats: int = 0  # per query head; 0 if the back end needs none
    scratch_limit: int | None = None  # floats that max_bytes leaves room for

    def reserve_scratch(self, q_heads: int, device: torch.device) -> None:
        """Made once, since a captured graph keeps its address. A call that needs more uses a temporary."""
        floats = self.scratch_floats * q_heads
        self.scratch = storage.allocate((min(floats, self.scratch_limit or floats),), torch.float32, device)


class Layer:
    def __init__(
        self, index: int, tensors: Storage, plan: Plan, shared: Shared, previous: Layer | None, count: int
    ) -> None:
        self.index, self.storage, self.plan = index, tensors, plan
        self._shared, self._previous, self._last = shared, previous, index == count - 1
        # The rows that this layer was given in the current step. Compiled code only writes it, so it adds no guard.
        self.rows = PENDING

    def __repr__(self) -> str:
        return f"Layer({self.index}, format={self.format!r}, window={self.window})"

    @property
    def format(self) -> str:
        return self.storage.record.name

    @property
    def window(self) -> int | None:
        return self.plan.window

    def _check_turn(self) -> None:
        shared = self._shared
        if shared.step is None:
            raise StepError(f"layer {self.index} was called outside a step: call cache.begin_step(counts) first")
        if shared.graph_step:
            return
        if self.rows != PENDING:
            raise StepError(f"layer {self.index} was already called in this step: each step calls each layer once")
        if self._previous is not None and self._previous.rows == PENDING:
            raise StepError(f"layer {self.index} was called before layer {self.index - 1}: a step calls them in order")

    def _done(self, rows: int) -> None:
        self.rows = rows
        if not torch.compiler.is_compiling() and self._last and not self._shared.graph_step:
            self._shared.backups = []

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
        shared, plan, scratch = self._shared, self.plan, None
        inputs.check_attention(q, k, v, self.storage.recent, shared.q_heads)
        options = inputs.parse_options(q, plan.window, scale, softcap, sinks, alibi_slopes)
        if not torch.compiler.is_compiling():
            self._check_turn()
            if shared.scratch is None:
                shared.reserve_scratch(q.shape[1], q.device)
            scratch = shared.scratch
        inputs.check_against_plan("q", q.shape[0], k is not None, plan)
        result = backends.attend(shared.backend, q, k, v, self.storage, plan.schedule, options, return_lse, scratch)
        self._done(q.shape[0])
        return result

    def store(self, k: Tensor, v: Tensor) -> None:
        """Take this layer's turn in the step without attending."""
        inputs.check_keys_values(k, v, self.storage.recent)
        if not torch.compiler.is_compiling():
            self._check_turn()
        inputs.check_against_plan("k", k.shape[0], True, self.plan)
        backends.store(self._shared.backend, k, v, self.storage, self.plan.schedule)
        self._done(k.shape[0])

    def _held(self, sequence: Sequence) -> int:
        """In an eager step, a layer that has not been called yet holds only the tokens from before the step."""
        step = self._shared.step
        if step is None or self._shared.graph_step or self.rows >= self.plan.tokens or sequence not in step.sequences:
            return sequence.length
        return step.lengths[step.sequences.index(sequence)]

    def query_stored(self, q: Tensor, seqs: list[int], **options: Any) -> Any:
        """Attend with one row of q per sequence over all that this layer holds of it, at any point of a step."""
        inputs.check_attention(q, None, None, self.storage.recent, self._shared.q_heads)
        sequences, counts = self._shared.allocator.parse(dict.fromkeys(seqs, 1))
        if not len(q) == len(seqs) == len(sequences):
            raise ValueError(f"seqs must name a different sequence for each of q's {len(q)} rows, got {seqs}")
        plan = Plan(self.plan.max_seqs, self.plan.workers, self.window, q.device)
        plan.fill(
            [x.slot for x in sequences], list(map(self._held, sequences)), counts, [x.floor for x in sequences], False
        )
        parsed = inputs.parse_options(q, self.window, **options)
        return backends.attend(
            self._shared.backend, q, None, None, self.storage, plan.schedule, parsed, return_lse=False
        )

    def read(self, seq: int) -> tuple[Tensor, Tensor]:
        """fp32 k and v [length, KV heads, head_dim] as the next step will see them; a window gives its last tokens."""
        sequence = self._shared.allocator[seq]
        return storage.read(self.storage, sequence.slot, self._held(sequence), sequence.floor, self.window)
