"""Compile kernels for a GPU that is not here, through the real launchers. TRITON_INTERPRET must be unset."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from sass import usage
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from kvquant import PagedQuantCache
from kvquant.format.cards import A100, H100, RESERVED_SHARED, Card
from kvquant.kernels import backends
from kvquant.kernels.triton import compiled, devices

CARDS = {
    80: A100,
    86: Card(82, 102_400, 86),
    89: Card(128, 102_400, 89),
    90: H100,
    100: Card(148, 233_472, 100),
    120: Card(170, 102_400, 120),
}


class Launch(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, int, int]


class _Driver:
    """Stands in for Triton's CUDA driver. It enforces the card's shared memory and records launches."""

    def __init__(self, arch: int) -> None:
        self.arch, self.utils = arch, self
        self.launches: list[Any] = []

    def get_current_device(self) -> int:
        return 1000 + self.arch  # Triton caches kernels per device, which keeps the targets apart

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": CARDS[self.arch].shared_bytes - RESERVED_SHARED}

    def load_binary(self, name: str, cubin: bytes, *args: Any) -> tuple[int, int, int, int, int]:
        return 1, 1, usage(cubin)[0], 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return lambda *args: self.launches.append(metadata)


@contextmanager
def offline(arch: int) -> Iterator[list[Any]]:
    """Within this block a Triton cache on the CPU compiles for sm_`arch` and runs nothing.

    Yields the metadata of each kernel that is launched, which has its `name` and `hash`.
    """
    card = CARDS[arch]
    previous = driver._active
    driver.set_active(stand_in := _Driver(arch))
    try:
        with (
            mock.patch.object(backends, "check_triton"),
            mock.patch.object(devices, "card_of", lambda device: card),
        ):
            yield stand_in.launches
    finally:
        compiled.known_for.cache_clear()
        driver.set_active(previous)


def compile_step(
    arch: int,
    format: str,
    q_heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    tokens: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    options: bool = False,
) -> dict[str, Launch]:
    """The launches of one step by name, with every attention option on or off. A chunk takes the chunk kernel."""
    with offline(arch), mock.patch.object(compiled, "run") as run:
        window = 1000 if options else None
        cache = PagedQuantCache(
            1,
            kv_heads,
            head_dim,
            format,
            max_tokens=1 << 17,
            window=window,
            dtype=dtype,
            device="cpu",
            backend="triton",
        )
        seq = cache.add_sequence()
        cache.begin_step({seq: tokens})
        cache.layers[0].plan.chunks = ()  # a first prompt would go to SDPA
        q, k, v = (torch.empty(tokens, heads, head_dim, dtype=dtype) for heads in (q_heads, kv_heads, kv_heads))
        if options:
            cache.layers[0](
                q, k, v, softcap=30.0, sinks=torch.empty(q_heads), alibi_slopes=torch.empty(q_heads), return_lse=True
            )
        else:
            cache.layers[0](q, k, v)
    launches = (Launch(call.args[0].kernel, call.args[1]) for call in run.call_args_list)
    return {launch.kernel.name: launch for launch in launches}
