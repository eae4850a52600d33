"""Allocating a layer's tensors, and the slow paths on them: reading a sequence back and reading one page."""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any

import torch
from torch import Tensor

from kvquant.format.layout import PAGE
from kvquant.format.sizes import CacheShape, LayerShape
from kvquant.format.units import show_bytes
from kvquant.kernels.calls import Storage
from kvquant.kernels.reference import codec
from kvquant.kernels.reference.tokens import read_cached
from kvquant.ops.plan import paged_count

HUGE_PAGE = 2 << 20  # bytes


def parse_device(device: Any) -> torch.device:
    """The device as its tensors will name it: "cuda" gets its index."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f"device must be a torch device such as 'cpu' or 'cuda:0', got {device!r}") from None
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must exist, but there are {torch.cuda.device_count()} CUDA devices, got {device!r}")
    return torch.empty(0, device=parsed).device


def check_fits(size: int, device: torch.device, cause: str) -> None:
    """Refuse at once what could never fit. A CPU would hand out the addresses and kill the process later."""
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and hasattr(os, "sysconf"):
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if size > room:
        raise ValueError(f"the cache must fit the {show_bytes(room)} of {device}, but {cause} need {show_bytes(size)}")


def check_room(shape: CacheShape, device: torch.device) -> None:
    shape.check_limits()
    check_fits(shape.storage_bytes(), device, f"max_tokens={shape.max_tokens} and max_seqs={shape.max_seqs}")


def _ask_for_huge_pages(x: Tensor) -> None:
    """Reading a long context otherwise waits for address translations, for up to a tenth of a CPU's step.

    It is advice to Linux, as NumPy gives for its large arrays, so a refusal changes nothing else.
    """
    start, end = -(-x.data_ptr() // HUGE_PAGE), (x.data_ptr() + x.nbytes) // HUGE_PAGE
    if start < end and hasattr(mmap, "MADV_HUGEPAGE"):
        address, size = ctypes.c_void_p(start * HUGE_PAGE), ctypes.c_size_t((end - start) * HUGE_PAGE)
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_HUGEPAGE)


def allocate(size: tuple[int, ...], dtype: torch.dtype, device: torch.device, old: Tensor | None = None) -> Tensor:
    """Uninitialized memory that starts with the contents of `old`, and can be written in any autograd mode."""
    if old is not None and old.shape == size:
        return old
    with torch.inference_mode(False):
        new = torch.empty(size, dtype=dtype, device=device)
    if new.is_cpu and not torch.compiler.is_compiling():
        _ask_for_huge_pages(new)
    if old is not None:
        new[: len(old)] = old[: len(new)]
    return new


def allocate_layer(
    shape: LayerShape, pages: int, slots: int, table: Tensor, dtype: torch.dtype, old: Storage | None = None
) -> Storage:
    """Each layer has tensors of its own: Inductor copies or rejects mutated views of one arena."""
    old_pages, old_recent = (None, None) if old is None else old[:2]
    recent = allocate(shape.ring_shape(slots), dtype, table.device, old_recent)
    recent[0 if old_recent is None else len(old_recent) :].zero_()  # whole rings are copied, unused slots included
    return Storage(
        allocate((pages, shape.kv_heads, shape.record.size), torch.uint8, table.device, old_pages),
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
