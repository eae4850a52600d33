"""The partial results of a step's splits. All layers use one buffer in turn."""

from __future__ import annotations

import torch
from torch import Tensor

from kvquant.format.cards import Card
from kvquant.format.layout import partial_rows, partial_width
from kvquant.format.sizes import CacheShape
from kvquant.ops import storage
from kvquant.ops.plan import Plan

ASSUMED_GROUP = 8  # query heads per KV head that max_bytes leaves scratch for, if num_q_heads is not given


class Scratch:
    """It is made once, since a captured graph keeps its address.

    It serves any decode step, and a step that needs more uses a temporary. Under a budget it serves every step.
    """

    def __init__(self, card: Card | None, q_heads: int | None, budgeted: bool, device: torch.device) -> None:
        """`card` is None for a back end that needs no scratch."""
        self._card, self.q_heads, self.budgeted, self._device = card, q_heads, budgeted, device
        self.tensor: Tensor | None = None

    def floats(self, shape: CacheShape, q_heads: int | None = None) -> int:
        heads = q_heads or self.q_heads or ASSUMED_GROUP * shape.layers[0].kv_heads
        return 0 if self._card is None else shape.partial_floats(heads, self._card, self.budgeted)

    def reserve(self, shape: CacheShape, q_heads: int | None = None) -> Tensor | None:
        """None while the number of query heads is open."""
        if not (self.budgeted or q_heads or self.q_heads):
            return None
        return storage.allocate((self.floats(shape, q_heads),), torch.float32, self._device)

    def check_budget(self, q: Tensor, plan: Plan) -> None:
        rows, q_heads, head_dim = q.shape
        tasks = min(rows, plan.max_seqs if plan.decoding else len(plan.tensor) - 2)
        floats = partial_rows(plan.workers, tasks, plan.task_tokens) * q_heads * partial_width(head_dim)
        if self._card is not None and self.tensor is not None and floats > self.tensor.numel():
            raise ValueError(
                f"q must have at most {ASSUMED_GROUP} heads for each KV head, which is what max_bytes left scratch for,"
                f" got {q_heads} heads: pass num_q_heads={q_heads}"
            )
