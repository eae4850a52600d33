"""Compiling the kernels that a cache can launch, by launching each on a step that holds nothing."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from kvquant.format.layout import PAGE, TASK_TOKENS
from kvquant.kernels import backends, operations
from kvquant.kernels.calls import Options, Schedule, Storage
from kvquant.ops.plan import Plan


class LayerCall(NamedTuple):
    storage: Storage
    q_heads: int
    options: Options


def _schedules(plan: Plan) -> list[Schedule]:
    """Decoding, and drafts beside a chunk."""
    return [Schedule(plan.tensor, plan.workers, 1, False), Schedule(plan.tensor, plan.workers, TASK_TOKENS, True)]


def warm_up(backend: str, calls: list[LayerCall], like: Plan, return_lse: bool, scratch: Tensor | None) -> None:
    """For the layers of one plan. They do not change: the step has a plan of its own, and its row is padding."""
    plan = like.empty_copy()
    kinds = {(x.storage.record, x.storage.pages.shape, x.q_heads, x.options.aligned): x for x in calls}
    for storage, q_heads, options in kinds.values():
        _, kv_heads, _, _, head_dim = storage.recent.shape
        q, k, v = (storage.recent.new_zeros(1, heads, head_dim) for heads in (q_heads, kv_heads, kv_heads))
        for schedule in _schedules(plan):
            operations.attend(backend, (q, k, v), storage, schedule, options, return_lse, schedule.has_chunks, scratch)
        backends.load(backend).widen(storage, plan.tensor, 0, 0, k.new_empty(2, kv_heads, PAGE, head_dim))
    operations.write_pages(backend, list({id(x.storage): x.storage for x in calls}.values()), plan.schedule)
