"""The groups of arguments that the kernels take, and the layout's constants as Triton sees them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.triton.settings import Settings

PAGE = tl.constexpr(layout.PAGE)
RING = tl.constexpr(layout.RING)
BLOCK = tl.constexpr(layout.BLOCK)
SHORT_STEP = tl.constexpr(layout.SHORT_STEP)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True, eq=False)
class Spec:
    """All that is fixed when a kernel compiles. Nothing here depends on a length."""

    record: layout.Record
    kv_heads: int
    group: int  # query heads per KV head
    task_tokens: int  # query tokens in the step's largest short task; 0 if it has none
    chunked: bool  # whether the step has a sequence for the prefill kernel
    merge_heads: int
    settings: Settings

    @property
    def q_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def partial_width(self) -> int:
        return layout.partial_width(self.record.head_dim)

    @property
    def one_token(self) -> bool:
        """Whether task i is row i of q."""
        return self.task_tokens == 1 and not self.chunked

    @property
    def decode_tiles(self) -> int:
        return -(-self.task_tokens * self.group // self.settings.decode_columns)

    @property
    def merge_tiles(self) -> int:
        return -(-self.q_heads // self.merge_heads)


class Strided(NamedTuple):
    """A [tokens, heads, head_dim] tensor."""

    ptr: Any
    token_stride: Any
    head_stride: Any
    channel_stride: Any


class Pointers(NamedTuple):
    plan_ptr: Any
    pages_ptr: Any
    recent_ptr: Any
    table_ptr: Any


class Call(NamedTuple):
    """A step's inputs and the layer that it reads and writes.

    Each kernel builds this from its arguments: Triton 3.6 loses constants in nested tuples that come from the host.
    """

    q: Strided
    k: Strided
    v: Strided
    layer: Pointers
    # These keep every access inside its tensor, whatever the plan and the table hold.
    rows: Any
    num_pages: Any
    table_width: Any


class Outputs(NamedTuple):
    out_ptr: Any
    lse_ptr: Any
