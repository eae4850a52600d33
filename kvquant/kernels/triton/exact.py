"""Attention over tokens that are not quantized: the ring's, the step's own, and those of exact pages.

Each function adds to a softmax whose acc has the value channels from `first_value` on.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import PAGE, Call
from kvquant.kernels.triton.codec import exact_ptr
from kvquant.kernels.triton.numerics import FP32_MAX, nan_unless, product
from kvquant.kernels.triton.recent import load_exact
from kvquant.kernels.triton.softmax import Queries, Softmax, accumulate, apply_options, first_seen, load_queries
from kvquant.kernels.triton.tasks import Task, load_page_id, record_ptr


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, position: tl.tensor, queries: Queries, options: Options, AXIS: tl.constexpr
) -> tl.tensor:
    """An infinite key must show, not vanish as a weight of zero."""
    score = product(q, tl.trans(k)) if AXIS else product(k, tl.trans(q))
    return apply_options(nan_unless(tl.abs(score) <= FP32_MAX, score), position, queries, options, AXIS)


@triton.jit
def attend_recent(
    state: Softmax,
    call: Call,
    options: Options,
    task: Task,
    queries: Queries,
    start: tl.tensor,
    end: tl.tensor,
    first_value: tl.tensor,
    TILE: tl.constexpr,
    AXIS: tl.constexpr,
    SPEC: tl.constexpr,
) -> Softmax:
    """Positions [start, end), from the ring and the step's inputs, causally."""
    HEAD_DIM: tl.constexpr = SPEC.record.head_dim
    channel = tl.arange(0, SPEC.record.width)[None, :]
    value = first_value + tl.arange(0, state.acc.shape[AXIS])[None, :]
    loaded, head = load_queries(call, queries, channel, channel < HEAD_DIM), queries.kv_head
    if options.window is not None:
        start = tl.maximum(start, first_seen(tl.min(queries.position), options))
    for first in range(start, end, TILE):
        position = first + tl.arange(0, TILE)
        live = position[:, None] < end
        k = load_exact(call, task, head, position[:, None], channel, live & (channel < HEAD_DIM), False, SPEC)
        v = load_exact(call, task, head, position[:, None], value, live & (value < HEAD_DIM), True, SPEC)
        # Decode has a tile or two. First using its queries here lets one wait serve their load and those of k and v.
        # At a width of 256, it makes the page loop spill.
        q = loaded if AXIS or SPEC.record.width == 256 else tl.where(first < end, loaded, tl.zeros_like(loaded))
        score, last = _scores(q, k, position, queries, options, AXIS), tl.minimum(queries.position, end - 1)
        score = tl.where(tl.expand_dims(position, 1 - AXIS) <= tl.expand_dims(last, AXIS), score, float("-inf"))
        state = accumulate(state, score, v, 1.0, options, AXIS)
    return state


@triton.jit
def attend_exact_pages(
    state: Softmax,
    call: Call,
    options: Options,
    task: Task,
    queries: Queries,
    first: tl.tensor,
    last: tl.tensor,
    first_value: tl.tensor,
    TILE: tl.constexpr,
    AXIS: tl.constexpr,
    SPEC: tl.constexpr,
) -> Softmax:
    """Pages [first, last)."""
    HEAD_DIM: tl.constexpr = SPEC.record.head_dim
    channel = tl.arange(0, SPEC.record.width)[None, :]
    value = first_value + tl.arange(0, state.acc.shape[AXIS])[None, :]
    q = load_queries(call, queries, channel, channel < HEAD_DIM)
    sound = True
    ahead = load_page_id(call, task, first, first < last)
    for tile in tl.range(first * (PAGE // TILE), last * (PAGE // TILE), num_stages=SPEC.tile.stages):
        ptr, valid = record_ptr(call, ahead, queries.kv_head, SPEC)
        following = (tile + 1) // (PAGE // TILE)
        ahead = load_page_id(call, task, following, following < last)
        sound &= valid
        position = tile * TILE + tl.arange(0, TILE)
        token = position[:, None] % PAGE
        k = tl.load(exact_ptr(ptr, token, 0, q.dtype, HEAD_DIM) + channel, mask=channel < HEAD_DIM, other=0.0)
        v = tl.load(exact_ptr(ptr, token, 1, q.dtype, HEAD_DIM) + value, mask=value < HEAD_DIM, other=0.0)
        state = accumulate(state, _scores(q, k, position, queries, options, AXIS), v, 1.0, options, AXIS)
    return Softmax(state.peak, nan_unless(sound, state.total), state.acc)
