"""The memory layouts that the host, the kernels and their PyTorch twins agree on."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

PAGE = 64  # tokens in a page
RING = 128  # slots for a sequence's recent tokens
ROLLBACK = 32  # a page is read quantized only once this many tokens follow it
BLOCK = 16  # channels that one Hadamard rotation mixes

FP16_MAX = 65504.0
FP16_TINY = 2.0**-24
OUTLIER = 2.0  # a key channel wider than this many typical channels is shrunk before the rotation
MAX_GAIN = 1024.0

SHORT_STEP = 16  # a sequence with more new tokens than this goes to the prefill kernel
TASK_TOKENS = 4  # query tokens that share one pass of the decode kernel over the pages
UNIT_TOKENS = 16  # unquantized tokens that weigh as much as a page when work is dealt
PARTIAL_EXTRA = 4  # floats after a split's weighted values: the peak, the sum, and padding to 16 bytes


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

    def __reduce__(self) -> tuple[object, tuple[int, str, str]]:
        return record_layout, (self.head_dim, self.keys.name, self.values.name)

    @property
    def width(self) -> int:
        """head_dim rounded up to the power of two that a kernel's tiles have."""
        return 1 << (self.head_dim - 1).bit_length()

    @property
    def code_bytes(self) -> int:
        return self.key_zero

    @property
    def name(self) -> str:
        return self.keys.name if self.keys is self.values else f"{self.keys.name}/{self.values.name}"


@cache
def record_layout(head_dim: int, keys: str, values: str, /) -> Record:
    key_format, value_format = FORMATS[keys], FORMATS[values]
    code_sizes = [PAGE * head_dim * fmt.bits // 8 for fmt in (key_format, value_format)]
    starts = [0]
    for size in (*code_sizes, *[2 * head_dim] * 3, *[2 * PAGE] * 2):
        starts.append(starts[-1] + size)
    return Record(head_dim, key_format, value_format, *starts)


class Header(IntEnum):
    """The columns of a plan's first row."""

    TASKS = 0
    TOKENS = 1  # rows of q from here on are padding
    SHARE = 2  # units of work per decode worker
    APPEND = 3  # 0 if the step only asks queries
    REACH = 4  # rows of the page table that a sequence's entries may run on over
    CALLS = 5  # the kernels add 1 for each layer call that had a row for every token
    SERIAL = 6  # tells this plan from the one before


class Column(IntEnum):
    """The columns of a plan's other rows, one per task. A closing row holds the total in UNIT.

    A task is a sequence's part of the step, or `TASK_TOKENS` tokens of it if the step is short.
    """

    SLOT = 0  # the sequence's ring
    LENGTH = 1  # tokens cached before the step
    COUNT = 2  # the sequence's tokens in the step
    OFFSET = 3  # how many of them come before this task
    ROW = 4  # the task's first row of q
    FIRST_PAGE = 5  # the first page inside the window
    PAGED = 6  # pages read quantized; the ring has the rest
    UNIT = 7  # units of decode work in all earlier tasks
    TABLE_ROW = 8  # where its entries start in the page table


PLAN_WIDTH = len(Column)


def plan_rows(max_seqs: int) -> int:
    return max_seqs * (SHORT_STEP // TASK_TOKENS) + 2


def partial_rows(workers: int, tasks: int, task_tokens: int) -> int:
    """A step's partial results for one query head. Worker w leaves those of task t in part w + t."""
    return (workers + tasks) * task_tokens


def partial_width(head_dim: int) -> int:
    """Floats in a split's result for one query head."""
    return head_dim + PARTIAL_EXTRA
