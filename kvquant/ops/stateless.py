"""The public operations on a layer: each checks its arguments, then calls a back end."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kvquant.format import checks
from kvquant.format.layout import PAGE
from kvquant.kernels import addresses, backends, operations
from kvquant.kernels.calls import Inputs, Request, Storage
from kvquant.ops import inputs, storage
from kvquant.ops.plan import Plan


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    layer: Storage,
    plan: Plan,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    defer_pages: bool = False,
    lend: bool = False,
    out: Tensor | None = None,
    scratch: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Store k and v [tokens, KV heads, head_dim], and attend causally with q [tokens, heads, head_dim].

    The options up to `return_lse` are those of a layer of `PagedQuantCache`. A row whose table names no valid page
    comes out NaN.

    Args:
        defer_pages: The pages that the step fills may stay unwritten until `write_pages`.
        lend: Another call with the same k, v and layer follows in this step, for a layer that reads this one's keys.
            The last such call, without `lend`, stores them.
        out: A contiguous tensor like q, to fill and return. It may be q itself, which costs a copy.
        scratch: From `make_scratch`. Without it, or in a step that needs more, the call allocates a temporary.

    Raises:
        ValueError: If a tensor's shape, dtype or device does not fit the layer and the plan.
    """
    plan.check_serves(layer)
    backend = backends.choose(backend, plan.tensor.device)
    plan.check_call("q", inputs.check_attention(q, k, v, layer.recent, None), k is not None)
    options = inputs.parse_options(q, plan.extent.window, plan.extent.aligned, scale, softcap, sinks, alibi_slopes)
    if out is not None:
        inputs.check_buffer("out", out, q.dtype, q.device, q.shape)
    workspace = None
    if scratch is not None:
        inputs.check_buffer("scratch", scratch, torch.float32, q.device)
        if not torch.compiler.is_compiling() and any(addresses.overlap(scratch, x) for x in (q, k, v, out)):
            raise ValueError("scratch must have memory of its own, got some that q, k, v or out has too")
        if scratch.numel() * 4 >= layer.recent.numel() // len(layer.recent) * q.element_size():  # it holds a page
            workspace = lambda wanted: scratch.view(-1).view(torch.uint8)  # noqa: E731
    schedule = plan.schedule
    writes = not lend and (schedule.has_chunks or not defer_pages)
    request = Request(writes=writes, return_lse=return_lse, out=out, scratch=scratch, workspace=workspace)
    return operations.attend(backend, Inputs(q, k, v), layer, schedule, options, request)


def write_pages(layers: Sequence[Storage], plan: Plan, *, backend: str | None = None) -> None:
    """Quantize the pages that `attend(..., defer_pages=True)` left, for all the layers of this plan together.

    Call it after the step's last layer, before the plan or the table changes. It can be captured and compiled.
    """
    if isinstance(layers, Storage) or not isinstance(layers, Sequence):
        raise TypeError(f"layers must be a list of the plan's layers, got {type(layers).__name__}")
    for layer in layers:
        plan.check_serves(layer)
    backend = backends.choose(backend, plan.tensor.device)
    for alike in operations.sort_alike(layers):
        operations.page_writer(backend, [layers[index] for index in alike], plan.schedule)()


def store(
    k: Tensor, v: Tensor, layer: Storage, plan: Plan, *, q: Tensor | None = None, backend: str | None = None
) -> None:
    """Store the step's tokens without attending. Given their queries, keys are rounded as `attend` rounds them.

    Args:
        k, v: [tokens, KV heads, head_dim].
        q: [tokens, heads, head_dim].

    Raises:
        ValueError: If a tensor's shape, dtype or device does not fit the layer and the plan.
    """
    plan.check_serves(layer)
    backend = backends.choose(backend, plan.tensor.device)
    plan.check_call("k", inputs.check_store(q, k, v, layer.recent, None), has_keys=True)
    operations.store(backend, Inputs(q, k, v), layer, plan.schedule)


def read(
    layer: Storage, slot: int, length: int, floor: int = 0, *, window: int | None = None, table_row: int | None = None
) -> tuple[Tensor, Tensor]:
    """fp32 k and v [length, KV heads, head_dim], as the next step will see them.

    Args:
        slot, length, floor: The sequence's, as for `plan_step`.
        window: Only this many of the last tokens are read.
        table_row: The default is the slot.

    Raises:
        ValueError: If a number is out of range.
    """
    storage.check_layer(layer)
    rows, width = layer.table.shape
    slot = checks.whole("slot", slot, 0, len(layer.recent) - 1)
    row = checks.whole("table_row", slot if table_row is None else table_row, 0, rows - 1)
    length = checks.whole("length", length, 0, width * PAGE)
    floor = checks.whole("floor", floor, 0, length // PAGE)
    return storage.read(layer, slot, layer.table[row], length, floor, checks.parse_window(window))


def merge_attention(outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over a whole context from its parts' outputs [parts, ..., head_dim] and log-sum-exps [parts, ...].

    Returns:
        The output [..., head_dim] and its fp32 log-sum-exp [...].

    Raises:
        ValueError: If there are no parts, or their shapes differ.
    """
    if not len(outs) or len(outs) != len(lses):
        raise ValueError(f"outs and lses must have one entry per part, got {len(outs)} and {len(lses)}")
    for out, lse in zip(outs, lses, strict=True):
        if out.shape != outs[0].shape or lse.shape != out.shape[:-1]:
            expected = f"{list(outs[0].shape)} and {list(outs[0].shape[:-1])}"
            raise ValueError(f"outs and lses must have shapes {expected}, got {list(out.shape)} and {list(lse.shape)}")
    log_sums = torch.stack(list(lses)).float()
    peak = log_sums.amax(0).clamp_min(torch.finfo(torch.float32).min)
    weights = (log_sums - peak).exp()
    total = weights.sum(0)
    merged = (torch.stack(list(outs)) * (weights / total.clamp_min(1))[..., None]).sum(0)
    return merged.to(outs[0].dtype), peak + total.log()
