"""How much error the digits add to a column's output, and when a page's rows need one more.

Digits err independently, so their variances add up, as do the squares of independent values. A page's **energy** is
the sum of the squares of its weighted values, and its **noise** is the variance that digits add to their sum. The root
of a column's noise over its energy is then its relative error.

Both are counted anew in each segment of pages. Work is divided between segments only, so a sequence gets the same
digits however a step is split.
"""

from __future__ import annotations

import math

from numba import float32, int32

from kvquant.format.layout import FORMATS, PAGE, Record, Task
from kvquant.kernels.cpu.arguments import Call
from kvquant.kernels.cpu.dots import FORM, add_byte_products, byte_sums
from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, fma, full, load, magnitude, store, sums_of
from kvquant.kernels.cpu.tiles import BYTES, Codes
from kvquant.kernels.cpu.work import Column, Row, Work

# Pages. A segment's first few mostly need a second digit, and starting and merging it costs as much as one or two.
LEAST_SEGMENT, _MOST_SEGMENT = 32, 128
_PIECES = 32  # segments grow only once a sequence's KV heads have as many, for that many threads
_NARROW_HEAD, _WIDE_SUMS = 64, not FORM.in_halves
INT4_TOLERANCE = 0.016  # an eighth of the format's error on Gaussian inputs

# Standard deviations, as parts of the tolerance
_ONE_PAGES_KEYS = 0.22  # a page's scores may amount to one draw
_ONE_PAGES_VALUES = 0.4  # its weights' errors are spread over the channels, or else they largely cancel
_ANY_SCORE = 4.0  # for the farthest codes. A score's noise raises its weight's mean, by half its variance
_CHANNEL_MARGIN = 6  # the relative error of many pages strays from its mean by 1 / sqrt(head_dim) of it
_PART_OF_WHAT_IS_LEFT = 0.4  # that one page may take, so that second digits go where they remove the most
_DIGIT_VARIANCE = 1 / 6  # in square units, at a random threshold
_USUAL_CODE = 0.42  # from mid, as a part of mid
_CODE_SPREAD = 0.2  # the deviation of a value's codes, as a part of their range
# Anything smaller counts as this, since its square would be subnormal, which is slow on some processors.
_LEAST_WEIGHT, _LEAST_UNIT = 1e-12, 1e-18
_SAMPLES = 8  # of a key's lanes, which its norm is judged by


def tolerance(record: Record) -> float:
    """The relative error that the digits may add, in proportion to the finer of the record's two grids."""
    return 0.0 if record.exact else INT4_TOLERANCE * FORMATS["int4"].top / max(record.keys.top, record.values.top)


def all_pages(head_dim: int) -> float:
    """The part of the squared tolerance that the pages' noise may add up to."""
    return 1 / (1 + _CHANNEL_MARGIN / math.sqrt(head_dim)) ** 2


@inline
def find_norms(call: Call, work: Work, keys: Codes) -> None:
    """A score's noise follows the norm of its key's codes. 16 bits are seldom too few even for the largest norm."""
    mid = int32(call.key_mid)
    for token in range(0, PAGE, LANES):
        norm = full(mid * mid, float32)
        if keys.kind == BYTES:
            sums = full(0, int32)
            for sample in range(_SAMPLES):
                codes = load(keys.tile + (sample * (keys.dim // 4) // _SAMPLES * PAGE + token))
                # With its high bits set, a byte is code - 2 mid. Times the code, that is (code - mid)^2 - mid^2.
                sums = add_byte_products(sums, codes, codes | ~((2 * mid - 1) * 0x01010101), True)
            norm = fma(convert(byte_sums(sums, True), float32), 1 / (4 * _SAMPLES), norm)
        store(work.norms + token, norm)


@inline
def value_size(call: Call, base: Vector, step: Vector) -> Vector:
    """The square of a value's norm, in such units that it is step^2 if its codes are spread around zero."""
    size = fma(magnitude(base), 1 / (_CODE_SPREAD * call.value_top), step)
    return size * size


@inline
def sum_weights(work: Work, row: Row) -> None:
    """Take the sums that a row's weights are judged by. Both noises are for scores whose variance is their norm."""
    total = energy = noise = total_noise = full(0, float32)
    for token in range(0, PAGE, LANES):
        weight, size = load(row.scores + token), load(work.sizes + token)
        square = fma(weight, weight, _LEAST_WEIGHT**2)
        noisy = square * load(work.norms + token)
        total, total_noise = total + weight, total_noise + noisy
        energy, noise = fma(square, size, energy), fma(noisy, size, noise)
    row.page_total, row.page_energy, row.page_noise, row.total_noise = sums_of(total, energy, noise, total_noise)


@inline
def _score_variance(call: Call, unit: float) -> float:
    """In square nats, for a key whose centred codes have a mean square of 1."""
    nats = unit * float32(call.scale)
    return nats * nats * float32(call.head_dim * _DIGIT_VARIANCE)


@inline
def is_too_noisy(call: Call, unit: float, pages_before: int) -> bool:
    """Whether a query with this unit needs one more digit, as far as can be told before its weights are known.

    It does if any score could be far off. It most likely does if a usual page could not be afforded as an equal among
    those of the segment so far, and adding the digit now saves computing the weights twice.
    """
    worst = _score_variance(call, unit) * float32((call.key_mid / call.tolerance) ** 2)
    as_an_equal = float32(pages_before + 1) * float32((_ONE_PAGES_KEYS / _USUAL_CODE) ** 2)
    return worst > min(float32(_ANY_SCORE**2), as_an_equal)


@inline
def _afford(call: Call, column: Column, noise: float, part: float) -> bool:
    """Charge the column with a page's noise if it can bear it. Otherwise one more digit removes nearly all of it."""
    allowed = column.energy * float32(call.tolerance**2)
    left = allowed * float32(call.all_pages) - column.noise
    too_much = noise > min(allowed * float32(part * part), left * float32(_PART_OF_WHAT_IS_LEFT))
    column.noise = column.noise if too_much else column.noise + noise
    return not too_much


@inline
def afford_scores(call: Call, row: Row, column: Column) -> bool:
    """Count the page in, and say whether the query's digits suffice.

    Noise in the weights' total scales the whole output. It is all that a sink adds, whose own value is near zero.
    """
    column.energy += row.page_energy
    column.segment_total += row.page_total
    total = column.segment_total + float32(PAGE * _LEAST_WEIGHT)
    noise = row.page_noise + row.total_noise / (total * total) * column.energy
    return _afford(call, column, _score_variance(call, row.unit) * noise, _ONE_PAGES_KEYS)


@inline
def afford_weights(call: Call, row: Row, column: Column) -> bool:
    unit = max(row.unit, float32(_LEAST_UNIT))
    return _afford(call, column, unit * unit * float32(PAGE * _DIGIT_VARIANCE), _ONE_PAGES_VALUES)


@inline
def segment_of(call: Call, task: Task) -> int:
    """The pages in each of the task's segments."""
    pages = task.paged - task.first_page
    return min(max((pages * call.kv_heads + _PIECES - 1) // _PIECES, LEAST_SEGMENT), _MOST_SEGMENT)


@inline
def bytes_pay(call: Call, task: Task) -> bool:
    """Narrow heads and short contexts often need a second digit. Without wide sums, 16 bits at once are then faster."""
    return _WIDE_SUMS or (call.head_dim > _NARROW_HEAD and task.paged - task.first_page >= LEAST_SEGMENT)


@inline
def start_segment(column: Column) -> None:
    column.segment_total = column.energy = column.noise = 0
