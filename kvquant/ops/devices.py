"""Tensors on a device: allocating them, and filling them from the host without a sync."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.format.units import show_bytes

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


def staged(values: NDArray[np.integer], device: torch.device) -> Tensor:
    """Host memory that `device` can copy from without a sync. PyTorch keeps a pinned block until its copy is done."""
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host


def to_device(numbers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return staged(np.array(numbers, dtype=np.int64), device).to(device, non_blocking=True)


def write_entries(table: Tensor, places: list[int], values: list[int]) -> None:
    """Set these elements of an int32 tensor, in one copy."""
    if table.is_cpu:
        table.numpy().put(places, values)
    elif places:
        both = staged(np.array([places, values], np.int32), table.device).to(table.device, non_blocking=True)
        table.view(-1).index_put_((both[0],), both[1])


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
