"""The compiled code's one entry point. It is compiled once for a kind of processor, and then loaded from a file."""

from __future__ import annotations

import hashlib
import sys
import uuid
import warnings
from functools import cache
from pathlib import Path

import llvmlite
import numba
from numba import types

from kvquant.format import checks, layout
from kvquant.kernels.cpu import internals
from kvquant.kernels.cpu.arguments import CALL, FINISH, PHASE, READ, Call
from kvquant.kernels.cpu.loop import finish, read
from kvquant.kernels.cpu.work import work_of
from kvquant.kernels.cpu.write import write

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _run_phase(thread: int, end: int, call: Call) -> None:
    work = work_of(call.work, thread)
    if call.progress[PHASE] == READ:
        read(call, work)
    elif call.progress[PHASE] == FINISH:
        finish(call, work)
    else:
        write(call, work)


def _file_name() -> str:
    """It stands for all that the code depends on, so machines and releases that share a folder never meet."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(layout.__file__), Path(checks.__file__)]
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, int(numba.config.OPT)
    parts = [repr((tools, internals.compiles_for())).encode(), *(file.read_bytes() for file in sources)]
    return f"loop-{hashlib.sha256(b''.join(parts)).hexdigest()[:32]}.bin"


def _read(path: Path) -> bytes | None:
    """None if the file is missing or damaged. Numba's own files have no checksum, and damaged code would crash."""
    try:
        saved = path.read_bytes()
    except OSError:
        return None
    checksum, code = saved[:_CHECKSUM_BYTES], saved[_CHECKSUM_BYTES:]
    return code if checksum == hashlib.sha256(code).digest() else None


def _write(path: Path, code: bytes) -> None:
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(hashlib.sha256(code).digest() + code)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _compile() -> bytes:
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "backend='cpu' must compile its loop, which NUMBA_DISABLE_JIT forbids: unset it, or pass"
            " backend='reference'"
        )
    return internals.machine_code(_run_phase, (types.int64, types.int64, CALL))


def _warn_not_kept(error: Exception) -> None:
    warnings.warn(
        f"kvquant: compiled code cannot be kept on disk, so each process compiles for some seconds ({error})."
        " Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )


def _code() -> bytes:
    try:
        path = internals.cache_folder(_run_phase) / _file_name()
    except RuntimeError as error:
        _warn_not_kept(error)
        return _compile()
    code = _read(path)
    if code is None:
        code = _compile()
        try:
            _write(path, code)
        except OSError as error:
            _warn_not_kept(error)
    return code


@cache
def entry_point() -> int:
    """The address of a C function for `threads.run`. Numba never unloads code, so it stays valid."""
    return internals.load(_code())
