"""A simulated card: Triton's real launcher calls the stand-in driver, and the launch then runs on the machine."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from offline import CARDS
from simulator import machine, ptx
from torch import Tensor
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver

from kvquant.kernels import backends
from kvquant.kernels.triton import compiled, devices

_UNSIGNED = ctypes.c_uint
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(_UNSIGNED), _UNSIGNED, _UNSIGNED, ctypes.POINTER(ctypes.c_void_p)
)


class _Received(NamedTuple):
    """What the driver was given."""

    parameters: list[int]
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple):
        for part in x:
            yield from _leaves(part)
    else:
        yield x


def _bits(x: Any, kind: str) -> int:
    if isinstance(x, Tensor):
        return x.data_ptr()
    return struct.unpack("I", struct.pack("f", x))[0] if kind == "fp32" else x % 2 ** int(kind[1:])


class SimulatedCard:
    """Once it exists, a cache with `device="cpu"` and `backend="triton"` compiles for sm_`arch` and runs on it."""

    def __init__(self, arch: int) -> None:
        self.arch, self.launches = arch, 0
        self._program: ptx.Program | None = None
        self._received: _Received | None = None
        self._callback, self._launch, self._find = _Callback(self._receive), compiled.run, compiled.find
        card = CARDS[arch]._replace(name=f"simulated sm_{arch}")
        assert not torch.cuda.is_available()  # PyTorch remembers that, and never meets the stand-in
        machine.driver_library().set_card(card.processors, card.shared_bytes, arch, self._callback)

        # ptxas would take half the time for code that never runs. Kernels without it need a cache of their own.
        os.environ["TRITON_LIBCUDA_PATH"] = str(machine.LIBRARIES)
        os.environ["TRITON_CACHE_DIR"] = str(machine.BUILD / "kernels")
        CUDABackend.make_cubin = lambda *args, **kwargs: b"no machine code"
        driver = CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
        driver.get_device_capability = lambda device: divmod(arch, 10)
        triton.runtime.driver.set_active(driver)
        backends.check_triton, devices.card_of = lambda device: None, lambda device: card
        compiled.run, compiled.find = self._run, self._checked_find

    def _receive(self, function: int, grid: Any, threads: int, shared_bytes: int, addresses: Any) -> int:
        assert self._program is not None
        parameters = machine.read_parameters(self._program, addresses)
        self._received = _Received(parameters, tuple(grid[:3]), threads, shared_bytes)
        return 0

    def _checked_find(self, kernel: Any, known: Any, *args: Any, **options: Any) -> compiled.Compiled:
        """Our own lookup must give the kernel that Triton's would."""
        found = self._find(kernel, known, *args, **options)
        assert found.kernel.hash == self._find(kernel, {}, *args, **options).kernel.hash
        return found

    def _run(self, kernel: compiled.Compiled, grid: compiled.Grid, *args: Any) -> None:
        self._program, self._received = machine.program_of(kernel.kernel.asm["ptx"]), None
        self._launch(kernel, grid, *args)
        assert self._received is not None
        parameters, *shape = self._received
        pairs = zip(_leaves((*args, kernel.spec)), _leaves(tuple(kernel.kernel.src.signature.values())), strict=True)
        given = [_bits(x, kind) for x, kind in pairs if kind != "constexpr"]
        assert (parameters[: len(given)], shape[0]) == (given, grid)

        self.launches += 1
        tensors = [x for x in _leaves(args) if isinstance(x, Tensor)]
        machine.run(self._program, parameters, tensors, *shape, self.arch, reverse=self.launches % 5 < 2)
