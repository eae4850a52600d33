"""Running compiled code on PyTorch's own threads.

Those keep spinning for a while after each PyTorch operation, so a second pool would have to fight them for the cores.
"""

from __future__ import annotations

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch

_OMP_PAUSE_SOFT = 1


@cache
def _library() -> ctypes.CDLL:
    folder = Path(torch.__file__).parent / "lib"
    names = [folder / name for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")]
    # A system package keeps the library elsewhere. PyTorch's extension module then leads to it.
    return ctypes.CDLL(next((str(name) for name in names if name.exists()), torch._C.__file__))


@cache
def _parallel_for() -> Any:
    """From PyTorch's stable C interface. `ctypes` releases the GIL around the call."""
    function = _library().torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def _end_idle_threads() -> None:
    """A forked child would wait for ever for its parent's GNU OpenMP threads. Now each process starts its own."""
    if pause := getattr(_library(), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def prepare_for_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_end_idle_threads)


def run(function: int, argument: bytes, threads: int) -> None:
    """Call the C function at this address as `function(number, _, argument)`, on at most `threads` threads."""
    if _parallel_for()(0, threads, 1, function, argument):
        raise RuntimeError("PyTorch could not start its threads")
