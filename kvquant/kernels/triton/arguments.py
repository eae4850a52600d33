"""The groups of arguments that the kernels take, and the layout's constants as Triton sees them."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.settings import NO_OVERLAP, Overlap

PAGE = tl.constexpr(layout.PAGE)
RING = tl.constexpr(layout.RING)
BLOCK = tl.constexpr(layout.BLOCK)
SAMPLES = tl.constexpr(layout.SAMPLES)
SAMPLE_STRIDE = tl.constexpr(layout.SAMPLE_STRIDE)
SHORT_STEP = tl.constexpr(layout.SHORT_STEP)
SPAN = 256  # the most value channels that one decode program sums. Wider heads take two programs
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Geometry(NamedTuple):
    """Where a layer's records and rings lie. Both strides count their tensor's elements."""

    record: layout.Record
    kv_heads: int
    page_stride: int
    ring_stride: int


class Spec(str):
    """All that is fixed when one kernel compiles, and nothing else. None of it depends on a length.

    Kernels read the attributes. Triton hashes the text, and writes it as JSON for its compile hooks.
    """

    record: layout.Record
    kv_heads: int
    page_stride: int
    ring_stride: int
    group: int  # query heads per KV head
    q_heads: int
    partial_width: int
    spans: int  # the parts of SPAN channels that a head is taken in
    tile: Any  # the kernel's part of the settings
    overlap = NO_OVERLAP


@cache
def spec_for(geometry: Geometry, group: int = 0, tile: Any = None, overlap: Overlap = NO_OVERLAP) -> Spec:
    record = geometry.record
    spec = Spec(f"{record.name} {record.head_dim} {record.size} {geometry[1:]} {group} {tile} {overlap}")
    spec.record, spec.kv_heads, spec.page_stride, spec.ring_stride = geometry
    spec.group, spec.tile, spec.overlap = group, tile, overlap
    spec.q_heads, spec.partial_width = geometry.kv_heads * group, layout.partial_width(record.head_dim)
    spec.spans = -(-record.head_dim // SPAN)
    return spec


class Strided(NamedTuple):
    """A [tokens, heads, head_dim] tensor."""

    ptr: Any
    token_stride: Any
    head_stride: Any
    channel_stride: Any


@triton.jit
def strided_inputs(q: tl.tensor, k: tl.tensor, v: tl.tensor, strides: tl.tuple) -> tuple[Strided, Strided, Strided]:
    return (
        Strided(q, strides[0], strides[1], strides[2]),
        Strided(k, strides[3], strides[4], strides[5]),
        Strided(v, strides[6], strides[7], strides[8]),
    )


class Pointers(NamedTuple):
    plan_ptr: Any
    pages_ptr: Any
    recent_ptr: Any
    table_ptr: Any
    rings_ptr: Any


class Call(NamedTuple):
    """A step's inputs and the layer that it reads and writes.

    Each kernel builds this from flat arguments. Triton 3.6 loses constants in nested tuples that come from the host,
    and cannot return a tuple that holds None.
    """

    q: Strided
    k: Strided
    v: Strided
    layer: Pointers
    # These keep every access inside its tensor, whatever the plan and the table hold.
    rows: Any
    num_pages: Any
    table_width: Any
    table_stride: Any


class Outputs(NamedTuple):
    out_ptr: Any
    lse_ptr: Any


class Partials(NamedTuple):
    """The splits' results. Worker w leaves those of task t in part w + t, which no other pair shares."""

    ptr: Any
    workers: Any
    task_tokens: Any  # rows in a part
