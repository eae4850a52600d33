"""From each row's weights to its column's sum, with the values' scales folded into the weights.

sum(weight * v) = rotate(sum(weight * base) + (weight * step) @ (code - centre))

A value's centre is its code that comes closest to zero, and its base is what that code stands for. Rounding a weight
then errs in proportion to its value.
"""

from __future__ import annotations

from numba import float32, int16

from kvquant.format.layout import PAGE
from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.digits import LEAST_PEAK, round_next, subtract_digits, thresholds, unit_for
from kvquant.kernels.cpu.fetching import Fetch
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, fma, full, larger, largest, load, store, sum_of, where
from kvquant.kernels.cpu.noise import afford_weights, value_size
from kvquant.kernels.cpu.numerics import ROUNDER, from_fp16
from kvquant.kernels.cpu.pointers import Address, opaque, prefetch, view
from kvquant.kernels.cpu.products import multiply_codes, multiply_wanted
from kvquant.kernels.cpu.tiles import FP8_UNIT, Codes, codes_at, unpack_whole
from kvquant.kernels.cpu.work import Column, Columns, Row, Work, column_of, row_of


@inline
def load_value_scales(call: Call, work: Work, record: Address, ahead: Address) -> None:
    """Meanwhile it fetches those of the record `ahead`, which end it."""
    halves = view(record + call.scales, int16) + 3 * call.head_dim
    for token in range(0, PAGE, LANES):
        prefetch(ahead + (call.record_size - 1 - 4 * token))
        zero, step = from_fp16(load(halves + token)), from_fp16(load(halves + (PAGE + token)))
        centre = larger(full(0, float32), (0.0 - zero) / step)
        centre = where(centre < call.value_top, centre, call.value_top)
        base = fma(step, centre, zero)
        store(work.value_steps + token, step)
        store(work.centres + token, centre)
        store(work.bases + token, base)
        store(work.sizes + token, value_size(call, base, step))


@inline
def _fold_weights(work: Work, row: Row, column: Column) -> None:
    """Add up the weights, and the part of the values that no code changes."""
    offset, top = load(column.offset), full(LEAST_PEAK, float32)
    for token in range(0, PAGE, LANES):
        weight = load(row.scores + token)
        scaled = weight * load(work.value_steps + token)
        store(row.factors + token, scaled)
        offset, top = fma(weight, load(work.bases + token), offset), larger(top, scaled)
    column.total += row.page_total
    store(column.offset, offset)
    row.top = largest(top)


@inline
def _round_weights(work: Work, row: Row, column: Column, kind: int, signed: bool, dither: Vector) -> None:
    unit = unit_for(row.top, kind, signed)
    inverse, running, before, centred = float32(1) / unit, dither, full(ROUNDER, float32), full(0, float32)
    for token in range(0, PAGE, LANES):
        running = fma(load(row.factors + token), inverse, running)
        rounded = round_next(row.digits, kind, token, running, before)
        centred, before = fma(before - rounded, load(work.centres + token), centred), rounded
    store(column.offset, fma(centred, unit, load(column.offset)))
    row.unit = unit


@jit
def _add_digits(work: Work, columns: Columns, values: Codes, dither: Vector) -> None:
    for index in range(columns.size):
        row = row_of(work, index)
        if row.wants_digit:
            subtract_digits(row, values.kind, False, PAGE)
            _round_weights(work, row, column_of(columns.first, index), values.kind, True, dither)
    multiply_wanted(row_of(work, 0), columns.size, values, columns.first.acc)


@inline
def attend_values(call: Call, work: Work, columns: Columns, page: int, record: Address, fetch: Fetch) -> None:
    """No weight is negative, so only a second digit needs a sign."""
    for index in range(columns.size):
        _fold_weights(work, row_of(work, index), column_of(columns.first, index))
    values = codes_at(record + call.value_codes, call.value_bits, call.value_floating, call.head_dim, False, work)
    fetch, dither = unpack_whole(values, fetch), thresholds(page, 0)
    for index in range(columns.size):
        row = row_of(work, index)
        if call.value_floating:
            row.unit = FP8_UNIT
        else:
            _round_weights(work, row, column_of(columns.first, index), values.kind, False, dither)
    multiply_codes(row_of(work, 0), columns.size, False, values, columns.first.acc, fetch)
    if call.value_floating:
        return
    wanted = 0
    for index in range(columns.size):
        row = row_of(work, index)
        row.wants_digit = not afford_weights(call, row, column_of(columns.first, index))
        wanted |= row.wants_digit
    if wanted:
        _add_digits(work, columns, values, thresholds(page, 1))


@inline
def settle_offset(call: Call, column: Column) -> None:
    """acc and the offset mostly cancel. Left apart for long, they would grow until floats lose their difference."""
    offset = sum_of(load(column.offset))
    store(column.offset, full(0, float32))
    for channel in range(0, call.head_dim, LANES):
        acc = opaque(column.acc + channel)
        store(acc, load(acc) + offset)
