"""A layer's pages and rings: allocating them or viewing an engine's pool, checking them and reading them back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.format.layout import PAGE, RING_ROWS
from kvquant.format.sizes import CacheShape, LayerShape
from kvquant.kernels import addresses
from kvquant.kernels.calls import Storage
from kvquant.kernels.planning import paged_count
from kvquant.kernels.reference import codec
from kvquant.kernels.reference.tokens import read_cached
from kvquant.ops import devices, inputs


def check_room(shape: CacheShape, device: torch.device) -> None:
    shape.check_limits()
    devices.check_fits(shape.storage_bytes(), device, f"max_tokens={shape.max_tokens} and max_seqs={shape.max_seqs}")


def allocate_layer(
    shape: LayerShape, pages: int, slots: int, table: Tensor, dtype: torch.dtype, old: Storage | None = None
) -> Storage:
    """Each layer has tensors of its own: Inductor copies or rejects mutated views of one arena."""
    old_pages, old_recent = (None, None) if old is None else old[:2]
    recent = devices.allocate(shape.ring_shape(slots), dtype, table.device, old_recent)
    recent[0 if old_recent is None else len(old_recent) :].zero_()  # whole rings are copied, unused slots included
    return Storage(
        devices.allocate((pages, shape.kv_heads, shape.record.size), torch.uint8, table.device, old_pages),
        recent,
        table,
        shape.record,
    )


def read(
    storage: Storage, slot: int, entries: Tensor, length: int, floor: int, window: int | None
) -> tuple[Tensor, Tensor]:
    """fp32 k and v [tokens, KV heads, head_dim], as the next step will see them. `entries` name the pages."""
    start = 0 if window is None else max(0, length - window)
    paged = paged_count(length, floor)
    first = min(start // PAGE, paged)
    _, heads, _, _, head_dim = storage.recent.shape
    both = storage.recent.new_empty((2, length - first * PAGE, heads, head_dim), dtype=torch.float32)
    with torch.autocast(both.device.type, enabled=False):
        read_cached(storage, slot, entries, first, paged, length, both.transpose(1, 2))
    return both[0, start - first * PAGE :], both[1, start - first * PAGE :]


def read_page(storage: Storage, page: int) -> Tensor:
    """A page's tokens as the ring holds them: [KV heads, 2, PAGE, head_dim] in the model's dtype."""
    with torch.autocast(storage.recent.device.type, enabled=False):
        dtype = storage.recent.dtype
        return torch.stack(codec.decode(storage.pages[page], storage.record, dtype), 1).to(dtype)


def _shape(num_kv_heads: Any, head_dim: Any, format: Any, dtype: Any) -> LayerShape:
    inputs.check_dtype(dtype)
    heads = checks.whole("num_kv_heads", num_kv_heads, 1, checks.MAX_HEADS)
    return LayerShape(heads, checks.parse_record(head_dim, format, dtype.itemsize), None)


def record_bytes(head_dim: int, format: FormatSpec = "int8", dtype: torch.dtype = torch.bfloat16) -> int:
    """The bytes of one KV head's share of a page of 64 tokens. Only `format="exact"` depends on `dtype`."""
    return _shape(1, head_dim, format, dtype).page_bytes


def ring_shape(num_kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """The shape of one sequence's recent tokens in one layer. They have the model's dtype."""
    return _shape(num_kv_heads, head_dim, "int8", torch.bfloat16).ring_shape(1)[1:]


def allocate(
    table: Tensor,
    num_pages: int,
    num_kv_heads: int,
    head_dim: int,
    format: FormatSpec = "int8",
    dtype: torch.dtype = torch.bfloat16,
    *,
    num_slots: int | None = None,
) -> Storage:
    """One layer's pages and rings, on the device of your page table.

    Args:
        table: int32 [rows, pages per sequence]. You keep it up to date.
        num_slots: The number of rings. The default is one for each row of the table.

    Raises:
        ValueError: If an argument is outside the limits.
    """
    _check_table(table)
    shape = _shape(num_kv_heads, head_dim, format, dtype)
    num_pages = checks.whole("num_pages", num_pages, 1, checks.MAX_TOKENS // PAGE)
    slots = len(table) if num_slots is None else checks.whole("num_slots", num_slots, 1, checks.MAX_SEQS)
    return allocate_layer(shape, num_pages, slots, table, dtype)


def wrap(pages: Tensor, recent: Tensor, table: Tensor, format: FormatSpec) -> Storage:
    """One layer on memory of your own. Nothing is copied, and the first axis of each tensor may have any stride.

    Args:
        pages: uint8 [pages, KV heads, `record_bytes`]. Each page starts at a multiple of 16 bytes.
        recent: [slots, *`ring_shape`] in the model's dtype. So does each ring.
        table: int32 [rows, pages per sequence].

    Raises:
        ValueError: If a tensor has another layout.
    """
    inputs.check_tensor("recent", recent, inputs.DTYPES, getattr(recent, "device", torch.device("cpu")))
    head_dim = recent.shape[-1] if recent.dim() else 0
    layer = Storage(pages, recent, table, checks.parse_record(head_dim, format, recent.element_size()))
    check_layer(layer)
    return layer


def _has_whole_rows(x: Tensor, alignment: int) -> bool:
    """Whether x[i] is contiguous, starts at a multiple of `alignment` bytes, and ends before x[i + 1]."""
    if not x.is_contiguous() and not (x[0].is_contiguous() and x.stride(0) >= x[0].numel()):
        return False
    return x.shape[0] == 1 or x.stride(0) * x.element_size() % alignment == 0


def _refuse(name: str, expected: str, x: Tensor) -> ValueError:
    return ValueError(f"{name} must be {expected}, got shape {list(x.shape)} and strides {x.stride()}")


def _check_table(table: Any) -> None:
    inputs.check_in_place("table", table, (torch.int32,), getattr(table, "device", torch.device("cpu")))
    if table.dim() != 2 or not 0 < table.numel() <= checks.MAX_TABLE_ENTRIES or not _has_whole_rows(table, 4):
        limit = f"1 to {checks.MAX_TABLE_ENTRIES:,} entries"
        raise _refuse("table", f"[rows, pages per sequence] with contiguous rows and {limit}", table)


def _is_laid_out(x: Tensor, row: tuple[int, ...]) -> bool:
    return x.shape[1:] == row and x.numel() > 0 and _has_whole_rows(x, addresses.ALIGNMENT) and addresses.is_aligned(x)


def check_layer(layer: Any) -> None:
    """The kernels trust these tensors' layouts, so a layer put together by hand is checked on each call."""
    if not isinstance(layer, Storage):
        raise TypeError(f"layer must be a Storage, as allocate and wrap return, got {type(layer).__name__}")
    pages, recent, table, record, rings = layer
    _check_table(table)
    inputs.check_in_place("pages", pages, (torch.uint8,), table.device)
    inputs.check_in_place("recent", recent, inputs.DTYPES, table.device)
    rule = f"each contiguous and at a multiple of {addresses.ALIGNMENT} bytes"
    if pages.dim() != 3 or not _is_laid_out(pages, (pages.shape[1], record.size)):
        raise _refuse("pages", f"[pages, KV heads, {record.size}], {rule}", pages)
    ring = pages.shape[1], 2, RING_ROWS, record.head_dim
    if not _is_laid_out(recent, ring):
        raise _refuse("recent", f"[slots, {', '.join(map(str, ring))}], {rule}", recent)
    if record.exact and record.keys.bits != 8 * recent.element_size():
        raise ValueError(f"recent must have the {record.keys.bits} bits of the exact pages, got {recent.dtype}")
    if rings is not None:
        inputs.check_buffer("rings", rings, torch.int32, table.device)
        if rings.shape != table.shape[:1]:
            raise _refuse("rings", f"[{len(table)}], one for each row of the table", rings)
