"""Compiling a kernel once for all launches that Triton would not tell apart."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

from kvquant.kernels.triton.arguments import INTERPRETED, Spec

Grid = tuple[int, int, int]


class Compiled(NamedTuple):
    """A launch goes straight to the compiled kernel, because Triton's own lookup costs more than the launch."""

    kernel: Any
    spec: Spec
    registers: int  # of a thread
    shared_bytes: int


@lru_cache(maxsize=256)
def known_for(signature: Hashable) -> dict[Any, Any]:
    """Where to keep what was found for these arguments. `signature` must hold all that Triton specializes them on."""
    return {}


def find(kernel: Any, known: dict[Any, Any], spec: Spec, args: tuple[Any, ...], warps: int, **options: Any) -> Compiled:
    compiled = known.get((kernel.fn, spec))
    if compiled is None:
        if INTERPRETED:
            compiled = Compiled(kernel, spec, 0, 0)
        else:
            options = {"num_warps": warps, "num_stages": 1, "launch_pdl": spec.overlaps} | options
            binary = kernel.warmup(*args, spec, grid=(1,), **options)
            binary[1, 1, 1]  # loads it, which is when Triton learns its registers
            compiled = Compiled(binary, spec, binary.n_regs, binary.metadata.shared)
        known[kernel.fn, spec] = compiled
    return compiled


def run(compiled: Compiled, grid: Grid, *args: Any) -> None:
    compiled.kernel[grid](*args, compiled.spec)
