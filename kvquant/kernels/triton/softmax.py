"""The online softmax and the attention options, shared by decode, prefill and the merge.

Scores stay in the units of q.k until the maximum is subtracted, so huge ones lose nothing. AXIS is
the axis of a score tile that runs over the cache's tokens: 0 in decode, 1 in prefill.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import Call, Outputs
from kvquant.kernels.triton.codec import load_order, to_places
from kvquant.kernels.triton.numerics import FP32_MAX, all_within, nan_unless, narrow, power_of_two, product, split_fp16
from kvquant.kernels.triton.tasks import Task, element_ptr, position_of

LOG2_E = tl.constexpr(1.4426950408889634)
BOOST = tl.constexpr(14)  # weights carry a factor of 2^14, so that those far below a sink survive fp16


class Queries(NamedTuple):
    """A program's queries: one entry per (token, query head) pair."""

    row: Any
    head: Any
    position: Any
    live: Any
    kv_head: Any  # the one that they share


class Softmax(NamedTuple):
    """Each query's greatest score so far, the sum of its weights, and its weighted values."""

    peak: Any
    total: Any
    acc: Any


@triton.jit
def queries_of(task: Task, kv_head: tl.tensor, pair: tl.tensor, tokens: tl.tensor, GROUP: tl.constexpr) -> Queries:
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    return Queries(task.row + token, head, position_of(task, token), token < tokens, kv_head)


@triton.jit
def load_queries(call: Call, queries: Queries, channel: tl.tensor, real: tl.tensor) -> tl.tensor:
    """[queries, channels] in the model's dtype. `channel` and `real` are rows."""
    ptr = element_ptr(call.q, queries.row[:, None], queries.head[:, None], channel)
    return tl.load(ptr, mask=queries.live[:, None] & real, other=0.0)


@triton.jit
def load_placed_queries(call: Call, queries: Queries, RECORD: tl.constexpr) -> tl.tensor:
    """fp32 [queries, places]."""
    channel, real = load_order(RECORD)
    return to_places(load_queries(call, queries, channel, real))


@triton.jit
def normalize_queries(q: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """q as unit * (high + low), with fp16 parts below 8. `low` matters only for fp32 models."""
    unit, inverse = power_of_two(tl.max(tl.abs(q), 1) * 0.25)
    high, low = split_fp16(q * inverse[:, None])
    return unit, high, low


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, WIDTH: tl.constexpr, AXIS: tl.constexpr) -> Softmax:
    """The peak starts finite, so that a query with nothing to see never computes inf - inf."""
    acc = tl.zeros((QUERIES, WIDTH), tl.float32) if AXIS else tl.zeros((WIDTH, QUERIES), tl.float32)
    return Softmax(tl.full((QUERIES,), -FP32_MAX, tl.float32), tl.zeros((QUERIES,), tl.float32), acc)


@triton.jit
def decay(score: tl.tensor, peak: tl.tensor, options: Options, SHIFT: tl.constexpr = 0) -> tl.tensor:
    """exp(scale * (score - peak)) * 2^SHIFT."""
    return tl.exp2((score - peak) * (options.scale * LOG2_E) + SHIFT)


@triton.jit
def first_seen(position: tl.tensor, options: Options) -> tl.tensor:
    """Where the window of the query at `position` starts. It may be negative."""
    return position - options.window + 1 if options.aligned is None else position - position % options.window


@triton.jit
def apply_options(
    score: tl.tensor, position: tl.tensor, queries: Queries, options: Options, AXIS: tl.constexpr
) -> tl.tensor:
    """Softcap, ALiBi and the window, for keys at `position`."""
    distance = tl.expand_dims(queries.position, AXIS) - tl.expand_dims(position, 1 - AXIS)
    if options.softcap is not None:
        cap = options.softcap / options.scale
        # This form of tanh stays right when the exponential overflows.
        score = cap - 2 * cap / (tl.exp2(score * (2 / cap * LOG2_E)) + 1)
    if options.slopes is not None:
        slope = tl.load(options.slopes + queries.head).to(tl.float32) / options.scale
        score -= tl.expand_dims(slope, AXIS) * distance.to(tl.float32)
    if options.window is not None:
        seen = tl.expand_dims(position, 1 - AXIS) >= tl.expand_dims(first_seen(queries.position, options), AXIS)
        score = tl.where(seen, score, float("-inf"))
    return score


@triton.jit
def weigh(
    score: tl.tensor, peak: tl.tensor, options: Options, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new peak, the factor for all earlier sums, and the tile's weights."""
    new_peak = tl.maximum(peak, tl.max(score, AXIS))
    return new_peak, decay(peak, new_peak, options), decay(score, tl.expand_dims(new_peak, AXIS), options, BOOST)


@triton.jit
def accumulate(
    state: Softmax, score: tl.tensor, v: tl.tensor, unit: tl.tensor, options: Options, AXIS: tl.constexpr
) -> Softmax:
    """Add a tile of scores and its values, which are `unit` times v [tokens, channels]."""
    peak, alpha, weight = weigh(score, state.peak, options, AXIS)
    weight = narrow(weight, v.dtype)
    update = product(weight, v) if AXIS else product(tl.trans(v), weight)
    total = state.total * alpha + tl.sum(weight.to(tl.float32), AXIS)
    return Softmax(peak, total, state.acc * tl.expand_dims(alpha, AXIS) + update * unit)


@triton.jit
def store_outputs(
    outputs: Outputs, state: Softmax, queries: Queries, channel: tl.tensor, options: Options, SPEC: tl.constexpr
) -> None:
    """Add the sinks, normalize acc [queries, channels] and store it. Any non-finite number makes its row NaN."""
    peak, total, acc = state
    if options.sinks is not None:
        sink = tl.load(options.sinks + queries.head, mask=queries.live, other=0.0).to(tl.float32) / options.scale
        new_peak = tl.maximum(peak, sink)
        alpha = decay(peak, new_peak, options)
        total = total * alpha + decay(sink, new_peak, options, BOOST)
        peak, acc = new_peak, acc * alpha[:, None]
    total = nan_unless(all_within(acc, FP32_MAX, 1), total)
    divisor = tl.where(total == 0, 1.0, total)  # a query that saw nothing
    out = acc * (1 / divisor)[:, None]

    index = queries.row.to(tl.int64) * SPEC.q_heads + queries.head
    mask = queries.live[:, None] & (channel < SPEC.record.head_dim)[None, :]
    ptr = outputs.out_ptr + index[:, None] * SPEC.record.head_dim + channel[None, :]
    tl.store(ptr, narrow(out, outputs.out_ptr.dtype.element_ty), mask=mask)
    if outputs.lse_ptr is not None:
        lse = tl.where(total == 0, float("-inf"), peak * options.scale + (tl.log2(divisor) - BOOST) / LOG2_E)
        tl.store(outputs.lse_ptr + index, lse, mask=queries.live)
