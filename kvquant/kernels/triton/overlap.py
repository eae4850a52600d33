"""Starting a kernel while the one ahead of it ends, which cards from Hopper on can do."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous(SPEC: tl.constexpr) -> None:
    """Nothing that the kernel ahead writes may be read before this, and nothing that it reads may be written."""
    if SPEC.overlap.own:
        gdc_wait()


@triton.jit
def let_next_start(WANTED: tl.constexpr) -> None:
    if WANTED:
        gdc_launch_dependents()
