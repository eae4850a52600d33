"""The compiled code's one entry point. It is compiled once for a machine, and then loaded from Numba's cache."""

from __future__ import annotations

import hashlib
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba import types

from kvquant.format import checks, layout
from kvquant.kernels.cpu.arguments import APPEND, CALL, MERGE, READ, WORK_FLOATS, Call, carve
from kvquant.kernels.cpu.loop import merge, read
from kvquant.kernels.cpu.tokens import append, gather


def _digest_of_sources() -> str:
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(layout.__file__), Path(checks.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def entry_point() -> Any:
    """A C function of the kind that `torch_parallel_for` calls, with the thread's number as its first argument."""

    def run_phase(thread: int, end: int, call: Call) -> None:
        work = carve(call.work + thread * WORK_FLOATS, call.head_dim)
        if call.phase == READ:
            read(call, work)
        elif call.phase == MERGE:
            merge(call, work)
        elif call.phase == APPEND:
            append(call)
        else:
            gather(call)

    # Numba watches only this file for changes. The name of its cache file must stand for all the others.
    run_phase.__qualname__ = f"run_phase_{_digest_of_sources()[:16]}"
    compile_with = partial(numba.cfunc, types.void(types.int64, types.int64, CALL), error_model="numpy", _nrt=False)
    try:
        return compile_with(cache=True)(run_phase)
    except (RuntimeError, OSError) as error:
        warnings.warn(
            f"kvquant: compiled code cannot be kept on disk, so each process compiles for some seconds ({error})."
            " Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
        return compile_with(cache=False)(run_phase)
