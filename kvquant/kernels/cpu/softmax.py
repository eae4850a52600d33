"""The online softmax and the attention options. Scores stay in the units of q.k until the peak is subtracted."""

from __future__ import annotations

import math

from numba import float32

from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import (
    LANES,
    Vector,
    any_of,
    convert,
    first_of,
    fma,
    full,
    lane_numbers,
    larger,
    largest,
    load,
    store,
    sum_of,
    where,
)
from kvquant.kernels.cpu.numerics import LOG2_E, exp2, tanh
from kvquant.kernels.cpu.pointers import Address, is_set, opaque
from kvquant.kernels.cpu.tokens import narrow
from kvquant.kernels.cpu.work import Column, Row


@jit
def decay(call: Call, score: float, peak: float) -> float:
    """exp(scale * (score - peak))."""
    return first_of(_weight_of(call, full(score, float32), peak))


@inline
def tokens_seen_at(call: Call, position: int) -> int:
    """How many tokens the query at `position` sees, or 0 if there is no window."""
    return position % call.window + 1 if call.aligned else call.window


@jit
def _apply_options(call: Call, scores: Address, tokens: int, distance: int, visible: int, slope: float) -> None:
    """Softcap, ALiBi and the masks, for keys of which the first is `distance` before the query."""
    for token in range(0, tokens, LANES):
        score, distances = load(scores + token), (distance - token) - lane_numbers()
        if call.softcap:
            cap = call.softcap / call.scale
            score = tanh(fma(score, 0.0, score) * (1 / cap)) * cap
        score = fma(convert(distances, float32), -slope, fma(score, 0.0, score))
        if visible:
            score = where(distances < visible, score, -math.inf)
        store(scores + token, where(distances < 0, -math.inf, score))


@inline
def _raise_peak(call: Call, column: Column, peak: float) -> None:
    alpha = _weight_of(call, full(column.peak, float32), peak)
    for channel in range(0, call.head_dim, LANES):
        acc = opaque(column.acc + channel)
        store(acc, load(acc) * alpha)
    store(column.offset, load(column.offset) * alpha)
    factor = first_of(alpha)
    column.peak, column.total, column.segment_total = peak, column.total * factor, column.segment_total * factor
    column.energy, column.noise = column.energy * factor * factor, column.noise * factor * factor


@inline
def score(call: Call, row: Row, column: Column, first: int, tokens: int, exact: bool) -> None:
    """Turn a row's products with the keys from position `first` into scores, and keep the column's peak above them."""
    start = sum_of(load(row.start))
    for token in range(0, tokens, LANES):
        store(row.scores + token, load(row.products + token) + start)
    distance, visible = column.position - first, tokens_seen_at(call, column.position)
    masked = distance < tokens - 1 or 0 < visible <= distance
    if masked or exact or call.softcap or is_set(call.slopes):
        _apply_options(call, row.scores, tokens, distance, visible, column.slope)
    top = full(column.peak, float32)
    for token in range(0, tokens, LANES):
        top = larger(top, load(row.scores + token))
    if any_of(top > column.peak):
        _raise_peak(call, column, largest(top))


@inline
def _weight_of(call: Call, scores: Vector, peak: float) -> Vector:
    return exp2((scores - peak) * float32(call.scale * LOG2_E))


@inline
def weigh(call: Call, row: Row, column: Column, tokens: int) -> Vector:
    """Turn the row's scores into weights. Returns their sum in each lane."""
    total, peak = full(0, float32), column.peak
    for token in range(0, tokens, LANES):
        weight = _weight_of(call, load(row.scores + token), peak)
        store(row.scores + token, weight)
        total += weight
    return total


@jit
def write_output(call: Call, row: int, head: int, acc: Address, peak: float, total: float) -> None:
    """Add the sink, normalize and store. Any non-finite number makes the row NaN."""
    kept = float32(1)
    if is_set(call.sinks):
        sink = float32(call.sinks[head] / call.scale)
        top = sink if sink > peak else peak
        kept = decay(call, peak, top)
        peak, total = top, total * kept + decay(call, sink, top)
    spoiled = full(0, float32)
    for channel in range(0, call.head_dim, LANES):
        spoiled = fma(load(acc + channel), 0.0, spoiled)
    total += sum_of(spoiled)
    index, factor = row * call.q_heads + head, kept / total if total != 0 else float32(0)  # 0: it saw nothing
    for channel in range(0, call.head_dim, LANES):
        narrow(call, index * call.head_dim + channel, load(acc + channel) * factor)
    if is_set(call.lse):
        call.lse[index] = peak * call.scale + math.log(total)
