"""Rounding a page's keys so that its own queries see the least error. `reference.rounding` is the plain twin."""

from __future__ import annotations

from numba import float32, int32

from kvquant.format.checks import MAX_HEAD_DIM
from kvquant.format.layout import DAMPING, PAGE, ROUNDS, SAMPLES
from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.codes import clamp, nearest_whole, transpose
from kvquant.kernels.cpu.fetching import Fetch
from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.lanes import (
    LANES,
    Vector,
    first_of,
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
from kvquant.kernels.cpu.pointers import Address, opaque, view
from kvquant.kernels.cpu.products import Rows, multiply
from kvquant.kernels.cpu.tiles import FLOATS, Tile
from kvquant.kernels.cpu.work import WRITER_ROWS, Row, Work, row_of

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
def _start(call: Call, row: Row, key: Address) -> None:
    """Round a key to its nearest codes. The row keeps the errors as its factors, and the moves as its query."""
    place = 0
    while place < call.head_dim:
        exact = load(key + place)
        nearest, move = _neighbours(call, exact)
        store(key + place, nearest)
        store(row.factors + place, nearest - exact)
        store(row.query + place, move)
        store(row.acc + place, full(0, float32))
        place = opaque(place + LANES)
    store(row.products, full(0, float32))
    row.unit = 1


@inline
def _move_best(call: Call, row: Row, key: Address, ridge: float, own: Address, columns: Address) -> bool:
    """Move the code that lowers the cost most, if any does. acc holds the samples' part of the cost's slope."""
    errors, moves, best, place = row.factors, row.query, full(0, float32), 0
    while place < call.head_dim:
        move, slope = load(moves + place), fma(load(errors + place), ridge, load(row.acc + place))
        store(row.acc + place, full(0, float32))
        gain = move * fma(move * -0.5, load(own + place), 0.0 - slope)
        # The place rides in the gain's last bits, so that one maximum finds it too.
        ranked = (reinterpret(gain, int32) & -MAX_HEAD_DIM) | (lane_numbers() + place)
        best, place = larger(best, where(gain > 0.0, reinterpret(ranked, float32), 0.0)), opaque(place + LANES)
    top = largest(best)
    if not top > 0:
        return False
    place = first_of(reinterpret(full(top, float32), int32)) & (MAX_HEAD_DIM - 1)
    store(row.products, fma(load(columns + place * SAMPLES), moves[place], load(row.products)))
    key[place] += moves[place]
    errors[place] += moves[place]
    moves[place] = -moves[place]
    return True


@inline
def round_for_queries(call: Call, work: Work, keys: Address, folded: Address, spare: Address) -> None:
    """Replace keys [PAGE, places] by numbers that codes stand for.

    Each key has a row, whose products are the errors that the samples see.
    """
    dim, peaks = call.head_dim, full(0, float32)
    for start in range(0, SAMPLES * dim, LANES):
        peaks = larger(peaks, magnitude(load(folded + start)))
    peak, own, columns = largest(peaks), spare, spare + dim
    ridge = _prepare(folded, dim, max(peak, float32(1e-30)), columns, own)
    first, nothing = row_of(work, 0), Fetch(call.pages, 0)
    by_place, by_sample = (
        Tile(view(columns, int32), FLOATS, dim, SAMPLES, dim),
        Tile(view(folded, int32), FLOATS, SAMPLES, dim, SAMPLES),
    )
    for token in range(0, PAGE, WRITER_ROWS):
        for index in range(WRITER_ROWS):
            _start(call, row_of(work, index), keys + (token + index) * dim)
        if not peak > 0:
            continue
        multiply(Rows(view(first.factors, int32), first, first.products), WRITER_ROWS, True, by_place, nothing)
        for _ in range(ROUNDS):
            multiply(Rows(view(first.products, int32), first, first.acc), WRITER_ROWS, True, by_sample, nothing)
            moved = False
            for index in range(WRITER_ROWS):
                moved |= _move_best(call, row_of(work, index), keys + (token + index) * dim, ridge, own, columns)
            if not moved:
                break
