"""The memory layouts that the host, the kernels and their PyTorch twins agree on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

PAGE = 64  # tokens in a page
RING = 128  # slots for a sequence's recent tokens
ROLLBACK = 32  # a page is read quantized only once this many tokens follow it
BLOCK = 16  # channels that one Hadamard rotation mixes

FP16_MAX = 65504.0
FP16_TINY = 2.0**-24
OUTLIER = 2.0  # a key channel wider than this many typical channels is shrunk before the rotation
MAX_GAIN = 1024.0

SAMPLES = 16  # queries that a page's keys are rounded for
SAMPLE_STRIDE = PAGE // SAMPLES  # the last token of every four gives one, and a group's heads take turns
RING_ROWS = RING + SAMPLES  # an even page's queries follow the ring of keys, and an odd page's that of values
MAX_QUERY = 2.0**60  # an element of a query beyond this counts as zero, as a NaN does
ROUNDS = 8  # codes of one key that may leave the nearest
DAMPING = 0.7  # the weight of the queries that were not sampled, against the spread of those that were

INSET = 0.5  # of a step. A value's grid is tried with each end at the extreme and this far inside it
MAX_STRETCH = 0.25  # the most that a fit changes a step by
FIT_UNITS = 128.0  # a fit's errors are whole parts of a step, so that their sums are exact in any order

SHORT_STEP = 16  # more new tokens of one sequence than this are a chunk
TASK_TOKENS = 4  # query tokens that share one pass of the decode kernel over the pages
UNIT_TOKENS = 16  # unquantized tokens that weigh as much as a page when work is dealt
TASK_UNITS = 2  # what a worker pays, in pages, to end one task and start the next
PARTIAL_EXTRA = 4  # floats after a split's weighted values: the peak, the sum, and room for a second sum


@dataclass(frozen=True)
class Format:
    """How one element is coded. An integer code runs from 0 to `top`; keys are centred on `mid`."""

    name: str
    bits: int
    floating: bool
    top: float
    mid: float

    @property
    def planes(self) -> int:
        """Codes in a 16-bit cell."""
        return 16 // self.bits


FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("int8", bits=8, floating=False, top=255.0, mid=128.0),
        Format("fp8", bits=8, floating=True, top=448.0, mid=0.0),
        Format("int4", bits=4, floating=False, top=15.0, mid=8.0),
    )
}
EXACT = "exact"  # no codes and no scales: a record is [2, PAGE, head_dim] in the model's dtype


@dataclass(frozen=True, eq=False)
class Record:
    """One KV head's share of a page: its formats, and the byte at which each field starts.

    `record_layout` makes one object per layout, so identity is equality and hashing is cheap.
    """

    head_dim: int
    keys: Format
    values: Format
    key_codes: int
    value_codes: int
    key_zero: int
    key_gain: int
    key_step: int
    value_zero: int
    value_step: int
    size: int

    def __reduce__(self) -> tuple[object, tuple[int, str, str, int]]:
        return record_layout, (self.head_dim, self.keys.name, self.values.name, self.keys.bits // 8)

    @property
    def exact(self) -> bool:
        return self.keys.name == EXACT

    @property
    def width(self) -> int:
        """head_dim rounded up to the power of two that a kernel's tiles have."""
        return 1 << (self.head_dim - 1).bit_length()

    @property
    def elements(self) -> int:
        return 2 * PAGE * self.head_dim

    @property
    def bits(self) -> float:
        """Per element, scales included."""
        return 8 * self.size / self.elements

    @property
    def code_bytes(self) -> int:
        return self.key_zero

    @property
    def name(self) -> str:
        return self.keys.name if self.keys is self.values else f"{self.keys.name}/{self.values.name}"


def record_layout(head_dim: int, keys: str, values: str, element_bytes: int = 2, /) -> Record:
    """`element_bytes` are those of the model's dtype, which only an exact record depends on."""
    return _exact_record(head_dim, element_bytes) if keys == EXACT else _quantized_record(head_dim, keys, values)


@cache
def _quantized_record(head_dim: int, keys: str, values: str) -> Record:
    key_format, value_format = FORMATS[keys], FORMATS[values]
    code_sizes = [PAGE * head_dim * fmt.bits // 8 for fmt in (key_format, value_format)]
    scale_sizes = [2 * head_dim] * 3 + [2 * PAGE] * 2
    return Record(head_dim, key_format, value_format, *accumulate(code_sizes + scale_sizes, initial=0))


@cache
def _exact_record(head_dim: int, element_bytes: int) -> Record:
    fmt = Format(EXACT, bits=8 * element_bytes, floating=True, top=0.0, mid=0.0)
    sizes = [PAGE * head_dim * element_bytes] * 2 + [0] * 5
    return Record(head_dim, fmt, fmt, *accumulate(sizes, initial=0))


class Header(NamedTuple):
    """A plan's first row."""

    tasks: int
    tokens: int  # rows of q from here on are padding
    units: int  # of decode work, which the workers share equally
    append: int  # 0 if the step only asks queries
    max_rows: int  # of the page table, that a sequence's entries may run on over
    calls: int  # the kernels add 1 for each layer call that had a row for every token


class Task(NamedTuple):
    """Each of a plan's other rows: a sequence's part of the step, or `TASK_TOKENS` tokens of it if the step is short.

    A closing row holds the totals in `row` and `unit`.
    """

    slot: int  # the sequence's ring
    length: int  # tokens cached before the step
    tokens: int  # the sequence's tokens in the step
    offset: int  # how many of them come before this task
    row: int  # the task's first row of q
    first_page: int  # the first page inside the window
    paged: int  # pages read quantized; the ring has the rest
    unit: int  # units of decode work in all earlier tasks
    table_row: int  # where its entries start in the page table


PLAN_WIDTH = len(Task._fields)
HEADER, COLUMN = Header(*range(len(Header._fields))), Task(*range(PLAN_WIDTH))  # each field's place in its row


def most_tasks(max_seqs: int) -> int:
    return max_seqs * (SHORT_STEP // TASK_TOKENS)


def plan_rows(max_seqs: int) -> int:
    return most_tasks(max_seqs) + 2


def partial_width(head_dim: int) -> int:
    """Floats in a split's result for one query head."""
    return head_dim + PARTIAL_EXTRA


def partial_floats(workers: int, tasks: int, task_tokens: int, q_heads: int, head_dim: int) -> int:
    """The scratch for a step's partial results. Worker w leaves those of task t in part w + t."""
    return (workers + tasks) * task_tokens * q_heads * partial_width(head_dim)
