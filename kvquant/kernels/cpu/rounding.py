"""Rounding a page's keys so that its own queries see the least error. `reference.rounding` is the plain twin."""

from __future__ import annotations

from numba import float32, int32

from kvquant.format.checks import MAX_HEAD_DIM
from kvquant.format.layout import DAMPING, PAGE, ROUNDS, SAMPLES
from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.codes import clamp, nearest_whole, transpose
from kvquant.kernels.cpu.functions import inline
from kvquant.kernels.cpu.lanes import (
    LANES,
    Vector,
    fma,
    full,
    lane_numbers,
    larger,
    largest,
    load,
    magnitude,
    reinterpret,
    store,
    sum_of,
    where,
)
from kvquant.kernels.cpu.pointers import Address, view

assert SAMPLES == LANES, "a vector holds what each of the samples sees"


@inline
def _neighbours(call: Call, exact: Vector) -> tuple[Vector, Vector]:
    """The nearest code's number, and the way from it to the code on the other side."""
    if call.key_floating:
        within = clamp(exact, -call.key_top, call.key_top)
        exponent = reinterpret(larger(full(2.0**-6, float32), magnitude(within)), int32) & 0x7F800000
        gap = reinterpret(exponent, float32) * 0.125
    else:
        within, gap = clamp(exact, -call.key_mid, call.key_top - call.key_mid), full(1, float32)
    nearest = nearest_whole(within / gap) * gap
    return nearest, where(nearest < within, gap, where(within < nearest, 0.0 - gap, 0.0))


@inline
def _prepare(folded: Address, dim: int, peak: float, columns: Address, own: Address) -> float:
    """Normalize `folded`, and leave its columns and their squares with the ridge. Returns the ridge."""
    for start in range(0, SAMPLES * dim, LANES):
        store(folded + start, load(folded + start) / peak)
    transpose(columns, folded, SAMPLES, dim)
    spread = full(0, float32)
    for place in range(dim):
        column = load(columns + place * SAMPLES)
        deviation = column - sum_of(column) * (1 / SAMPLES)
        spread = fma(deviation, deviation, spread)
        own[place] = sum_of(column * column)
    ridge = float32(sum_of(spread) * (DAMPING * SAMPLES / (SAMPLES - 1) / dim))
    for place in range(0, dim, LANES):
        store(own + place, load(own + place) + ridge)
    return ridge


@inline
def round_for_queries(call: Call, keys: Address, folded: Address, spare: Address) -> None:
    """Replace keys [PAGE, places] by numbers that codes stand for."""
    dim, peaks = call.head_dim, full(0, float32)
    for start in range(0, SAMPLES * dim, LANES):
        peaks = larger(peaks, magnitude(load(folded + start)))
    peak = largest(peaks)
    own, errors, moves, seen, columns = spare, spare + dim, spare + 2 * dim, spare + 3 * dim, spare + 5 * dim
    ridge = _prepare(folded, dim, max(peak, float32(1e-30)), columns, own)
    for token in range(PAGE):
        key, sees = keys + token * dim, full(0, float32)
        for place in range(0, dim, LANES):
            exact = load(key + place)
            nearest, move = _neighbours(call, exact)
            store(key + place, nearest)
            store(errors + place, nearest - exact)
            store(moves + place, move)
        for place in range(dim):
            sees = fma(load(columns + place * SAMPLES), errors[place], sees)
        for _ in range(ROUNDS if peak > 0 else 0):
            store(seen, sees)
            best = full(0, float32)
            for place in range(0, dim, LANES):
                move, slope = load(moves + place), load(errors + place) * ridge
                for sample in range(SAMPLES):
                    slope = fma(load(folded + (sample * dim + place)), seen[sample], slope)
                gain = move * fma(move * -0.5, load(own + place), 0.0 - slope)
                # The place rides in the gain's last bits, so that one maximum finds it too.
                ranked = (reinterpret(gain, int32) & -MAX_HEAD_DIM) | (lane_numbers() + place)
                best = larger(best, where(gain > 0.0, reinterpret(ranked, float32), 0.0))
            seen[0] = largest(best)
            if not seen[0] > 0:
                break
            place = view(seen, int32)[0] & (MAX_HEAD_DIM - 1)
            sees = fma(load(columns + place * SAMPLES), moves[place], sees)
            key[place] += moves[place]
            errors[place] += moves[place]
            moves[place] = -moves[place]
