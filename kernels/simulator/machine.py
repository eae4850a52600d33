"""Building the simulator's two libraries, and running a launch's PTX."""

from __future__ import annotations

import ctypes
import hashlib
import struct
import subprocess
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import triton
from simulator import ptx
from torch import Tensor

SOURCES = Path(__file__).parent
_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]*")))).hexdigest()[:16]
BUILD = SOURCES.parent.parent / "build" / "simulator"
LIBRARIES = BUILD / _DIGEST


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("instructions", "operands", "initial", "ranges")),
        *((name, ctypes.c_int) for name in ("registers", "range_count")),
        ("grid", ctypes.c_int * 3),
        *((name, ctypes.c_int) for name in ("threads", "shared_bytes", "arch", "reversed", "latest")),
    )


def _library(name: str, *command: str | Path) -> ctypes.CDLL:
    path = LIBRARIES / name
    if not path.exists():
        LIBRARIES.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(uuid.uuid4().hex)  # several test processes may build at once
        subprocess.run([*command, "-O2", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", temporary], check=True)
        temporary.replace(path)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@cache
def driver_library() -> ctypes.CDLL:
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    return _library("libcuda.so.1", "gcc", f"-I{headers}", SOURCES / "libcuda.c")


@cache
def _machine() -> ctypes.CDLL:
    options = "-std=c++17", "-march=native", "-ffp-contract=off", "-fno-trapping-math", "-fwrapv"
    library = _library("machine.so", "g++", *options, SOURCES / "machine.cpp")
    library.operation_names.restype = library.run.restype = ctypes.c_char_p
    return library


@cache
def program_of(text: str) -> ptx.Program:
    names = _machine().operation_names().decode().split()
    return ptx.translate(text, {name.rstrip("_"): number for number, name in enumerate(names)})


def read_parameters(program: ptx.Program, addresses: Any) -> list[int]:
    """The bits of what the launcher packed, read as the PTX declares it."""
    formats = (code for code, _ in program.parameters)
    return [struct.unpack(x, ctypes.string_at(addresses[i], struct.calcsize(x)))[0] for i, x in enumerate(formats)]


def _extent(x: Tensor) -> tuple[int, int]:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + elements * x.element_size()


def run(
    program: ptx.Program,
    parameters: Sequence[int],
    tensors: Sequence[Tensor],
    grid: Sequence[int],
    threads: int,
    shared_bytes: int,
    arch: int,
    reverse: bool,
) -> None:
    """Any access outside `tensors` is a fault."""
    initial, ranges = program.initial.copy(), np.array([_extent(x) for x in tensors if x.numel()], np.uint64)
    for (_, register), bits in zip(program.parameters, parameters, strict=True):
        initial[register] = bits
    arrays = (x.ctypes.data for x in (program.instructions, program.operands, initial, ranges))
    launch = _Launch(*arrays, len(initial), len(ranges), tuple(grid), threads, shared_bytes, arch, reverse)
    if fault := _machine().run(ctypes.byref(launch)):
        raise RuntimeError(f"{fault.decode()}, in: {program.statements[launch.latest][:200]}")
