"""Compiling a kernel once for all launches that Triton would not tell apart, and launching it without Triton's lookup.

That lookup costs more than the launch. Only this file uses the attributes of Triton's compiled kernels.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from triton import knobs
from triton.runtime import driver

from kvquant.kernels.triton.arguments import INTERPRETED, Spec

Grid = tuple[int, int, int]


class Compiled(NamedTuple):
    kernel: Any
    spec: Spec
    registers: int = 0  # of a thread
    shared_bytes: int = 0
    direct: tuple[Any, ...] | None = None  # its launcher, its device's current stream, its function and its metadata


@lru_cache(maxsize=256)
def known_for(signature: Hashable) -> dict[Any, Any]:
    """Where to keep what was found for these arguments. `signature` must hold all that Triton specializes them on."""
    return {}


def _compile(kernel: Any, spec: Spec, args: tuple[Any, ...], options: dict[str, Any]) -> Compiled:
    options = {"num_stages": 1, "launch_pdl": bool(spec.overlap.own), "enable_fp_fusion": True} | options
    binary = kernel.warmup(*args, spec, grid=(1,), **options)
    binary[1, 1, 1]  # loads it, which is when Triton learns its registers
    stream = partial(driver.active.get_current_stream, driver.active.get_current_device())
    direct = binary.run, stream, binary.function, binary.packed_metadata
    return Compiled(binary, spec, binary.n_regs, binary.metadata.shared, direct)


def find(kernel: Any, known: dict[Any, Any], spec: Spec, args: tuple[Any, ...], warps: int, **options: Any) -> Compiled:
    compiled: Compiled | None = known.get((kernel.fn, spec))
    if compiled is None:
        compiled = (
            Compiled(kernel, spec) if INTERPRETED else _compile(kernel, spec, args, options | {"num_warps": warps})
        )
        known[kernel.fn, spec] = compiled
    return compiled


def run(compiled: Compiled, grid: Grid, args: tuple[Any, ...]) -> None:
    """A profiler that has hooked Triton's launches gets them through Triton."""
    if compiled.direct is None or knobs.runtime.launch_enter_hook.calls:
        compiled.kernel[grid](*args, compiled.spec)
    else:
        launcher, current_stream, function, metadata = compiled.direct
        launcher(*grid, current_stream(), function, metadata, None, None, None, *args, compiled.spec)
