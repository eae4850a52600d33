"""Memory that all layers use in turn: the partial results of a step's splits, and the workspace of a long chunk."""

from __future__ import annotations

import torch
from torch import Tensor

from kvquant.format import checks
from kvquant.format.layout import PAGE, TASK_TOKENS, most_tasks, partial_floats
from kvquant.format.sizes import WORKSPACE_TOKENS, pages_for
from kvquant.kernels.calls import Storage
from kvquant.ops import devices
from kvquant.ops.plan import Plan


class Scratch:
    """`tensor` is made once, since a captured graph keeps its address. A step that needs more uses a temporary.

    The workspace grows when a chunk first needs it. In a fixed scratch, `tensor` is the workspace too.
    """

    def __init__(self, device: torch.device, floats_per_head: int, fixed_workspace: int = 0) -> None:
        """`fixed_workspace` is in bytes. Nothing is allocated yet."""
        self._device, self._floats_per_head, self._fixed_workspace = device, floats_per_head, fixed_workspace
        self.fixed, self.q_heads = fixed_workspace > 0, 0
        self.tensor: Tensor | None = None
        self._workspace: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (self.tensor, self._workspace) if x is not None]

    def floats(self, q_heads: int) -> int:
        return max(self._floats_per_head * q_heads, self._fixed_workspace // 4)

    def reserve(self, q_heads: int) -> Tensor:
        """`tensor`, which the first call makes."""
        if self.tensor is None:
            self.q_heads, self.tensor = q_heads, devices.allocate((self.floats(q_heads),), torch.float32, self._device)
        return self.tensor

    def for_call(self, q: Tensor, plan: Plan) -> Tensor:
        """A fixed scratch refuses more heads than it has room for."""
        rows, q_heads, head_dim = q.shape
        tensor = self.reserve(q_heads)
        if not (self.fixed and self._floats_per_head and q_heads > self.q_heads):
            return tensor
        tasks = min(rows, plan.max_seqs if plan.decoding else most_tasks(plan.max_seqs))
        if partial_floats(plan.workers, tasks, plan.task_tokens, q_heads, head_dim) > len(tensor):
            raise ValueError(
                f"q must have at most {self.q_heads} heads, which is what max_bytes left scratch for, got {q_heads}"
                f" heads: pass num_q_heads={q_heads}"
            )
        return tensor

    def workspace(self, wanted: int) -> Tensor:
        """As `calls.Workspace`."""
        if self.fixed and self.tensor is not None:
            return self.tensor.view(torch.uint8)
        if self._workspace is None or len(self._workspace) < wanted:
            self._workspace = None  # so that the two never exist together
            self._workspace = devices.allocate((wanted,), torch.uint8, self._device)
        return self._workspace


def fixed_scratch(like: Tensor, workers: int, max_seqs: int, max_tokens: int | None, context: int) -> Scratch:
    """For an engine's steps of up to `max_tokens`. `like` is [any, KV heads, ..., head_dim], as keys or rings are."""
    tasks, task_tokens, kv_heads, head_dim = max_seqs, 1, like.shape[1], like.shape[-1]
    if max_tokens is not None:
        tasks, task_tokens = min(tasks + max_tokens // TASK_TOKENS, most_tasks(max_seqs)), TASK_TOKENS
    widened = 2 * kv_heads * head_dim * min(WORKSPACE_TOKENS, pages_for(context) * PAGE) * like.element_size()
    return Scratch(like.device, partial_floats(workers, tasks, task_tokens, 1, head_dim), widened)


def make_scratch(layer: Storage, plan: Plan, num_q_heads: int, max_tokens: int | None = None) -> Tensor:
    """Memory for `attend(..., scratch=)`, which all layers of this shape may use in turn.

    It holds the partial results of any step of up to `max_tokens` tokens, and the workspace of a long chunk. The
    default is one token for each of the plan's sequences.
    """
    plan.check_serves(layer)
    max_tokens = None if max_tokens is None else checks.whole("max_tokens", max_tokens)
    scratch = fixed_scratch(layer.recent, plan.workers, plan.max_seqs, max_tokens, layer.table.shape[1] * PAGE)
    return scratch.reserve(checks.whole("num_q_heads", num_q_heads, 1, checks.MAX_HEADS))
