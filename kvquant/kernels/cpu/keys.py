"""From a record's keys to each row's weights, with the keys' scales folded into the queries.

q.k = q.zero + (step * rotate(gain * q)).(code - mid)
"""

from __future__ import annotations

from numba import float32, int16

from kvquant.format.checks import MAX_HEAD_DIM
from kvquant.format.layout import PAGE
from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.digits import LEAST_PEAK, round_next, subtract_digits, thresholds, unit_for
from kvquant.kernels.cpu.fetching import Fetch
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, any_of, fma, full, larger, largest, load, magnitude, store, sum_of
from kvquant.kernels.cpu.noise import afford_scores, find_norms, is_too_noisy, sum_weights
from kvquant.kernels.cpu.numerics import ROUNDER, from_fp16
from kvquant.kernels.cpu.pointers import Address, opaque, prefetch, view
from kvquant.kernels.cpu.products import multiply_codes, multiply_wanted
from kvquant.kernels.cpu.shuffles import NORMALIZER, hadamard
from kvquant.kernels.cpu.softmax import score, weigh
from kvquant.kernels.cpu.tiles import FP8_UNIT, Codes, codes_at, unpack_whole
from kvquant.kernels.cpu.work import Column, Columns, Row, Work, column_of, row_of

_ZERO, _GAIN, _STEP = range(0, 3 * MAX_HEAD_DIM, MAX_HEAD_DIM)  # in `key_scales`
_MORE_DIGITS = 3  # with as many, a row of bytes has all the bits of its floats


@inline
def load_key_scales(call: Call, work: Work, record: Address, ahead: Address) -> None:
    """Meanwhile it fetches those of the record `ahead`."""
    dim, halves, coming = call.head_dim, view(record + call.scales, int16), view(ahead + call.scales, int16)
    place, gains = 0, full(0, float32)
    while place < dim:
        prefetch(coming + 3 * place)
        prefetch(coming + (3 * place + 3 * LANES // 2))
        gain = from_fp16(load(halves + (dim + place)))
        store(work.key_scales + (_ZERO + place), from_fp16(load(halves + place)))
        store(work.key_scales + (_GAIN + place), gain)
        store(work.key_scales + (_STEP + place), from_fp16(load(halves + (2 * dim + place))) * NORMALIZER)
        place, gains = opaque(place + LANES), gains + magnitude(gain - 1.0)
    work.has_gains = any_of(gains > 0.0)


@inline
def _fold_query(call: Call, work: Work, row: Row, column: Column) -> None:
    """Start the row's scores with the part that no code changes."""
    zero, gain, step = work.key_scales + _ZERO, work.key_scales + _GAIN, work.key_scales + _STEP
    start, top, place, has_gains = full(0, float32), full(LEAST_PEAK, float32), 0, work.has_gains
    while place < call.head_dim:
        q = load(column.placed + place)
        x = (hadamard(q * load(gain + place)) if has_gains else load(column.rotated + place)) * load(step + place)
        store(row.factors + place, x)
        start, top, place = fma(q, load(zero + place), start), larger(top, magnitude(x)), opaque(place + LANES)
    store(row.start, start)
    for token in range(0, PAGE, LANES):
        store(row.products + token, full(0, float32))
    row.top = largest(top)


@inline
def _round_query(call: Call, row: Row, kind: int, dither: Vector) -> None:
    unit = unit_for(row.top, kind, True)
    inverse, running, rounded, place = float32(1) / unit, dither, full(ROUNDER, float32), 0
    while place < call.head_dim:
        running = fma(load(row.factors + place), inverse, running)
        rounded, place = round_next(row.digits, kind, place, running, rounded), opaque(place + LANES)
    store(row.start, fma(ROUNDER - rounded, unit * float32(call.key_mid), load(row.start)))
    row.unit = unit


@jit
def _add_digits(call: Call, work: Work, count: int, keys: Codes, dither: Vector) -> None:
    for index in range(count):
        row = row_of(work, index)
        if row.wants_digit:
            subtract_digits(row, keys.kind, True, call.head_dim)
            _round_query(call, row, keys.kind, dither)
    multiply_wanted(row_of(work, 0), count, keys, row_of(work, 0).products)


@inline
def _multiply_keys(call: Call, work: Work, columns: Columns, page: int, keys: Codes, fetch: Fetch) -> Fetch:
    """Each stage is a loop of its own, so that the processor need not finish one row before it starts the next."""
    for index in range(columns.size):
        _fold_query(call, work, row_of(work, index), column_of(columns.first, index))
    fetch, dither = unpack_whole(keys, fetch), thresholds(page, 0)
    for index in range(columns.size):
        row = row_of(work, index)
        if call.key_floating:
            row.unit = FP8_UNIT
        else:
            _round_query(call, row, keys.kind, dither)
    find_norms(call, work, keys)
    row = row_of(work, 0)
    fetch = multiply_codes(row, columns.size, True, keys, row.products, fetch)
    for digit in range(1, _MORE_DIGITS + 1):
        wanted = 0
        for index in range(columns.size):
            row = row_of(work, index)
            row.wants_digit = is_too_noisy(call, row.unit, work.pages_before)
            wanted |= row.wants_digit
        if not wanted:
            break
        _add_digits(call, work, columns.size, keys, thresholds(page, digit))
    return fetch


@inline
def attend_keys(call: Call, work: Work, columns: Columns, page: int, record: Address, fetch: Fetch) -> Fetch:
    """A row whose weights turn out to matter too much for its digits gets one more, and is weighed again."""
    keys = codes_at(record, call.key_bits, call.key_floating, call.head_dim, True, work)
    fetch = _multiply_keys(call, work, columns, page, keys, fetch)
    for index in range(columns.size):
        score(call, row_of(work, index), column_of(columns.first, index), page * PAGE, PAGE, False)
    for index in range(columns.size):
        weigh(call, row_of(work, index), column_of(columns.first, index), PAGE)
        sum_weights(work, row_of(work, index))
    wanted = 0
    for index in range(columns.size):
        row = row_of(work, index)
        row.wants_digit = not afford_scores(call, row, column_of(columns.first, index))
        wanted |= row.wants_digit
    if wanted:
        _add_digits(call, work, columns.size, keys, thresholds(page, _MORE_DIGITS + 1))
        for index in range(columns.size):
            row, column = row_of(work, index), column_of(columns.first, index)
            if row.wants_digit:
                score(call, row, column, page * PAGE, PAGE, False)
                row.page_total = sum_of(weigh(call, row, column, PAGE))
    return fetch
