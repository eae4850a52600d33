"""The public operations: each checks its arguments, then calls a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.format.layout import PAGE, RING_ROWS
from kvquant.format.sizes import LayerShape, workers_for
from kvquant.kernels import backends, operations
from kvquant.kernels.calls import Storage
from kvquant.kernels.reference.tokens import read_plan
from kvquant.kernels.settings import Settings
from kvquant.ops import inputs, storage
from kvquant.ops.plan import Plan


def allocate(
    table: Tensor,
    num_pages: int,
    num_kv_heads: int,
    head_dim: int,
    format: FormatSpec = "int8",
    dtype: torch.dtype = torch.bfloat16,
) -> Storage:
    """One layer's pages and rings, on the device of your page table: int32 [slots, pages per sequence]."""
    _check_table(table)
    inputs.check_dtype(dtype)
    shape = LayerShape(
        checks.whole("num_kv_heads", num_kv_heads, 1, checks.MAX_HEADS), checks.parse_record(head_dim, format), None
    )
    num_pages = checks.whole("num_pages", num_pages, 1, checks.MAX_TOKENS // PAGE)
    return storage.allocate_layer(shape, num_pages, len(table), table, dtype)


def _check_table(table: Any) -> None:
    inputs.check_tensor("table", table, (torch.int32,), getattr(table, "device", torch.device("cpu")))
    if table.dim() != 2 or not table.is_contiguous() or not 0 < table.numel() <= checks.MAX_TABLE_ENTRIES:
        raise ValueError(
            f"table must be contiguous [slots, pages per sequence] with 1 to {checks.MAX_TABLE_ENTRIES:,} entries, got"
            f" shape {list(table.shape)} and strides {table.stride()}"
        )


def _checked_backend(layer: Storage, backend: str | None, plan: Plan | None = None) -> str:
    """The kernels trust these tensors' layouts, so a layer put together by hand is checked on each call."""
    if not isinstance(layer, Storage):
        raise TypeError(f"layer must be a Storage, as allocate returns, got {type(layer).__name__}")
    pages, recent, table, record = layer
    _check_table(table)
    inputs.check_tensor("pages", pages, (torch.uint8,), table.device)
    inputs.check_tensor("recent", recent, inputs.DTYPES, table.device)
    if pages.dim() != 3 or pages.shape[2] != record.size or not pages.is_contiguous() or not pages.numel():
        raise ValueError(f"pages must be contiguous [pages, KV heads, {record.size}], got shape {list(pages.shape)}")
    expected = table.shape[0], pages.shape[1], 2, RING_ROWS, record.head_dim
    if recent.shape != expected or not recent.is_contiguous():
        raise ValueError(f"recent must be contiguous with shape {list(expected)}, got {list(recent.shape)}")
    if plan is not None and (plan.max_seqs, plan.tensor.device) != (table.shape[0], table.device):
        raise ValueError(
            f"plan must be for {table.shape[0]} slots on {table.device}, got {plan.max_seqs} on {plan.tensor.device}"
        )
    return backends.choose(backend, table.device)


def make_plan(
    layer: Storage, *, window: int | None = None, backend: str | None = None, settings: Settings | None = None
) -> Plan:
    """An empty plan, to be shared by all layers of this shape and window.

    `settings` replace the Triton kernels' launch settings, which is how `kvquant tune` tries them.
    """
    card = backends.load(_checked_backend(layer, backend)).card_of(layer.pages.device)
    num_pages, kv_heads, _ = layer.pages.shape
    slots = checks.whole("the table's rows", len(layer.table), 1, checks.MAX_SEQS)
    if settings is not None and not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings record or None, got {type(settings).__name__}")
    workers = workers_for(kv_heads, num_pages, slots, card)
    return Plan(slots, workers, checks.parse_window(window), layer.pages.device, settings)


def plan_step(
    plan: Plan,
    slots: Sequence[int],
    lengths: Sequence[int],
    counts: Sequence[int],
    floors: Sequence[int] | None = None,
    *,
    append: bool = True,
) -> None:
    """Update `plan` in place from host lists with an entry per sequence. `lengths` are those before the step."""
    floors = [0] * len(slots) if floors is None else floors
    if not len(slots) == len(lengths) == len(counts) == len(floors):
        sizes = [len(x) for x in (slots, lengths, counts, floors)]
        raise ValueError(f"slots, lengths, counts and floors must be equally long, got {sizes}")
    slots = [checks.whole("slots", slot, 0, plan.max_seqs - 1) for slot in slots]
    if len(set(slots)) < len(slots):
        raise ValueError(f"slots must all differ, got {slots}")
    lengths = [checks.whole("lengths", length, 0, checks.MAX_CONTEXT) for length in lengths]
    counts = [checks.whole("counts", count, 1, checks.MAX_CONTEXT) for count in counts]
    floors = [checks.whole("floors", floor, 0, length // PAGE) for floor, length in zip(floors, lengths, strict=True)]
    checks.whole("the sum of counts", sum(counts), 0, checks.MAX_STEP_PAIRS)
    checks.whole("the sum of lengths", sum(lengths), 0, checks.MAX_TABLE_ENTRIES * PAGE)
    plan.fill(slots, lengths, counts, floors, append)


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
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """What calling a layer of `PagedQuantCache` does. A row whose table names no valid page comes out NaN.

    With `defer_pages`, the pages that the step fills may stay unwritten until `write_pages`.
    """
    backend = _checked_backend(layer, backend, plan)
    options = inputs.check_attend(q, k, v, layer, plan, None, scale, softcap, sinks, alibi_slopes)
    return operations.attend(backend, q, k, v, layer, plan.schedule, options, return_lse, defer_pages)


def write_pages(layers: Sequence[Storage], plan: Plan, *, backend: str | None = None) -> None:
    """Quantize the pages that `attend(..., defer_pages=True)` left, for all the layers of this plan together.

    Call it after the step's last layer, before the plan or the table changes. It can be captured and compiled.
    """
    if isinstance(layers, Storage) or not isinstance(layers, Sequence):
        raise TypeError(f"layers must be a list of the plan's layers, got {type(layers).__name__}")
    names = [_checked_backend(layer, backend, plan) for layer in layers]
    if names:
        operations.write_pages(names[0], layers, plan.schedule)


def store(
    k: Tensor, v: Tensor, layer: Storage, plan: Plan, *, q: Tensor | None = None, backend: str | None = None
) -> None:
    """Store the step's tokens without attending. Given their queries, keys are rounded as `attend` rounds them."""
    backend = _checked_backend(layer, backend, plan)
    inputs.check_store(q, k, v, layer, plan, None)
    operations.store(backend, q, k, v, layer, plan.schedule)


def read(layer: Storage, slot: int, length: int, floor: int = 0, *, window: int | None = None) -> tuple[Tensor, Tensor]:
    """fp32 k and v [length, KV heads, head_dim], as the next step will see them."""
    _checked_backend(layer, "reference")
    slots, width = layer.table.shape
    slot, length = checks.whole("slot", slot, 0, slots - 1), checks.whole("length", length, 0, width * PAGE)
    return storage.read(
        layer,
        slot,
        layer.table[slot],
        length,
        checks.whole("floor", floor, 0, length // PAGE),
        checks.parse_window(window),
    )


def check_tables(layer: Storage, plan: Plan) -> None:
    """Raise if the planned step would miss a page or overwrite one in use. For debugging: it syncs."""
    _checked_backend(layer, "reference", plan)
    entries, append = read_plan(plan.tensor, plan.tokens)
    table, width = layer.table.cpu(), layer.table.shape[1]
    users: dict[int, tuple[int, bool]] = {}
    for entry in entries:
        end = entry.length + entry.tokens * append
        if end > width * PAGE:
            raise ValueError(
                f"slot {entry.slot} must stay within the table's {width} pages ({width * PAGE} tokens),"
                f" got {end} tokens"
            )
        oldest_kept = 0 if plan.window is None else (end - plan.window) // PAGE
        for index, page in enumerate(table[entry.slot, entry.first_page : end // PAGE].tolist(), entry.first_page):
            if index >= entry.paged and index < oldest_kept and page == -1:
                continue
            if not 0 <= page < len(layer.pages):
                raise ValueError(
                    f"table[{entry.slot}, {index}] must be a page from 0 to {len(layer.pages) - 1}, got {page}"
                )
            if index >= oldest_kept:
                writes = index >= entry.length // PAGE
                if page in users and (writes or users[page][1]):
                    raise ValueError(
                        f"page {page} is written in this step, so it must have one user,"
                        f" got slots {users[page][0]} and {entry.slot}"
                    )
                users[page] = entry.slot, writes


def merge_attention(outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over a whole context from its parts' outputs [parts, ..., head_dim] and log-sum-exps [parts, ...]."""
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
