"""The compiled code's one entry point. It is compiled once for a machine, and then loaded from Numba's cache."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kvquant.format import checks, layout
from kvquant.kernels.cpu.arguments import CALL, FINISH, PHASE, READ, WORK_FLOATS, Call, carve
from kvquant.kernels.cpu.loop import finish, read
from kvquant.kernels.cpu.write import write

_SIGNATURE = types.void(types.int64, types.int64, CALL)


def _digest_of_sources() -> str:
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(layout.__file__), Path(checks.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _address_in_cache(function: Callable[..., None]) -> int | None:
    """`cfunc` would find it too, but only after importing all of Numba's compiler, which takes most of a second."""
    result = FunctionCache(function)._load_overload(_SIGNATURE, cpu_target.target_context)
    if result is None:
        return None
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


@cache
def entry_point() -> int:
    """The address of a C function for `threads.run`. Numba never unloads code, so it stays valid."""

    def run_phase(thread: int, end: int, call: Call) -> None:
        work = carve(call.work + thread * WORK_FLOATS, call.head_dim)
        if call.progress[PHASE] == READ:
            read(call, work)
        elif call.progress[PHASE] == FINISH:
            finish(call, work)
        else:
            write(call, work.queries)

    # Numba watches only this file for changes. The name of its cache file must stand for all the others.
    run_phase.__qualname__ = f"run_phase_{_digest_of_sources()[:16]}"
    compile_with = partial(numba.cfunc, _SIGNATURE, error_model="numpy", _nrt=False)
    try:
        with global_compiler_lock:
            return _address_in_cache(run_phase) or compile_with(cache=True)(run_phase).address
    except (RuntimeError, OSError) as error:
        warnings.warn(
            f"kvquant: compiled code cannot be kept on disk, so each process compiles for some seconds ({error})."
            " Set NUMBA_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
        return int(compile_with(cache=False)(run_phase).address)
