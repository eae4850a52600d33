"""The online softmax and the attention options. Scores stay in the units of q.k until the peak is subtracted."""

from __future__ import annotations

import math

from numba import float32

from kvquant.kernels.cpu.arguments import Call, Work
from kvquant.kernels.cpu.functions import inline, jit
from kvquant.kernels.cpu.lanes import (
    LANES,
    convert,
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
from kvquant.kernels.cpu.pointers import Address, is_set
from kvquant.kernels.cpu.tokens import narrow


@jit
def decay(call: Call, score: float, peak: float) -> float:
    """exp(scale * (score - peak))."""
    return largest(exp2(full(score - peak, float32) * (call.scale * LOG2_E)))


@inline
def reach_of(call: Call, position: int) -> int:
    """How many tokens the query at `position` sees, or 0 if there is no window."""
    return position % call.window + 1 if call.aligned else call.window


@jit
def _apply_options(call: Call, scores: Address, tokens: int, distance: int, reach: int, slope: float) -> None:
    """Softcap, ALiBi and the masks, for keys of which the first is `distance` before the query."""
    for token in range(0, tokens, LANES):
        score, distances = load(scores + token), (distance - token) - lane_numbers()
        if call.softcap:
            cap = call.softcap / call.scale
            score = tanh(fma(score, 0.0, score) * (1 / cap)) * cap
        score = fma(convert(distances, float32), -slope, fma(score, 0.0, score))
        if reach:
            score = where(distances < reach, score, -math.inf)
        store(scores + token, where(distances < 0, -math.inf, score))


@inline
def weigh(call: Call, work: Work, columns: int, first: int, tokens: int) -> None:
    """Turn the scores [columns, tokens] of the keys from position `first` into weights, and update the sums."""
    for column in range(columns):
        scores, distance = work.scores + column * tokens, work.positions[column] - first
        reach = reach_of(call, work.positions[column])
        masked = distance < tokens - 1 or 0 < reach <= distance
        if masked or call.softcap or is_set(call.slopes) or tokens == LANES:
            _apply_options(call, scores, tokens, distance, reach, work.slopes[column])
        top = full(work.peaks[column], float32)
        for token in range(0, tokens, LANES):
            top = larger(top, load(scores + token))
        peak = largest(top)
        if peak > work.peaks[column]:
            alpha = decay(call, work.peaks[column], peak)
            work.peaks[column] = peak
            store(work.offsets + column * LANES, load(work.offsets + column * LANES) * alpha)
            for channel in range(column * call.head_dim, (column + 1) * call.head_dim, LANES):
                store(work.acc + channel, load(work.acc + channel) * alpha)
            store(work.totals + column * LANES, load(work.totals + column * LANES) * alpha)
    # A loop of its own, so that the processor need not wait for one column's peak before it starts the next.
    factor = float32(call.scale * LOG2_E)
    for column in range(columns):
        scores, peak, totals = work.scores + column * tokens, work.peaks[column], load(work.totals + column * LANES)
        for token in range(0, tokens, LANES):
            weight = exp2((load(scores + token) - peak) * factor)
            store(scores + token, weight)
            totals += weight
        store(work.totals + column * LANES, totals)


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
