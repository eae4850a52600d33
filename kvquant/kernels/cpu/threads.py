"""Running compiled code on PyTorch's own threads.

Those keep spinning for a while after each PyTorch operation, so a second pool would have to fight them for the cores.
"""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch


@cache
def _parallel_for() -> Any:
    """From PyTorch's stable C interface. `ctypes` releases the GIL around the call."""
    folder = Path(torch.__file__).parent / "lib"
    names = [folder / name for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")]
    # A system package keeps the library elsewhere. PyTorch's extension module then leads to it.
    function = ctypes.CDLL(next((str(name) for name in names if name.exists()), torch._C.__file__)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


def run(function: int, argument: int, threads: int) -> None:
    """Call the C function at this address as `function(number, _, argument)`, on at most `threads` threads."""
    if _parallel_for()(0, threads, 1, function, argument):
        raise RuntimeError("PyTorch could not start its threads")
