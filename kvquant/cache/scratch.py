"""Memory that all layers use in turn: the partial results of a step's splits, and the workspace of a long chunk."""

from __future__ import annotations

import torch
from torch import Tensor

from kvquant.format.cards import Card
from kvquant.format.layout import partial_rows, partial_width
from kvquant.format.sizes import CacheShape
from kvquant.ops import devices
from kvquant.ops.plan import Plan

ASSUMED_GROUP = 8  # query heads per KV head that max_bytes leaves scratch for, if num_q_heads is not given


class Scratch:
    """`tensor` is made once, since a captured graph keeps its address.

    It serves any decode step, and a step that needs more uses a temporary. The workspace grows when a chunk first
    needs it. Under a budget, one tensor serves every step and is the workspace too.
    """

    def __init__(self, card: Card | None, q_heads: int | None, budgeted: bool, device: torch.device) -> None:
        """`card` is None for a back end that needs no scratch. `q_heads` is the most of any layer."""
        self._card, self.q_heads, self.budgeted, self._device = card, q_heads, budgeted, device
        self.tensor: Tensor | None = None
        self._workspace: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.tensor, self._workspace) if x is not None]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors)

    def release(self) -> None:
        """The cache is growing, which ends its budget."""
        self.tensor, self._workspace, self.budgeted = None, None, False

    def partial_floats(self, shape: CacheShape, q_heads: int | None = None) -> int:
        heads = q_heads or self.q_heads or ASSUMED_GROUP * max(layer.kv_heads for layer in shape.layers)
        return 0 if self._card is None else shape.partial_floats(heads, self._card, self.budgeted)

    def floats(self, shape: CacheShape, q_heads: int | None = None) -> int:
        return max(self.partial_floats(shape, q_heads), shape.workspace_bytes() // 4 if self.budgeted else 0)

    def workspace(self, wanted: int) -> Tensor:
        """As `chunks.Workspace`."""
        if self.budgeted and self.tensor is not None:
            return self.tensor.view(torch.uint8)
        if self._workspace is None or len(self._workspace) < wanted:
            self._workspace = None  # so that the two never exist together
            self._workspace = devices.allocate((wanted,), torch.uint8, self._device)
        return self._workspace

    def reserve(self, shape: CacheShape, q_heads: int | None = None) -> Tensor | None:
        """None while the number of query heads is open."""
        if not (self.budgeted or q_heads or self.q_heads):
            return None
        return devices.allocate((self.floats(shape, q_heads),), torch.float32, self._device)

    def check_budget(self, q: Tensor, plan: Plan) -> None:
        rows, q_heads, head_dim = q.shape
        tasks = min(rows, plan.max_seqs if plan.decoding else len(plan.tensor) - 2)
        floats = partial_rows(plan.workers, tasks, plan.task_tokens) * q_heads * partial_width(head_dim)
        if self._card is not None and self.tensor is not None and floats > self.tensor.numel():
            raise ValueError(
                f"q must have at most {ASSUMED_GROUP} heads for each KV head, which is what max_bytes left scratch for,"
                f" got {q_heads} heads: pass num_q_heads={q_heads}"
            )
