"""The Triton kernels' launch settings: one record, and its defaults as a pure function of the shape and the card."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from kvquant.format.cards import A100, MAX_RESIDENT, Card
from kvquant.format.layout import Record

NARROW = 8  # the columns of the narrowest product on the tensor cores
OVERLAPPING_ARCH = 90


class Decode(NamedTuple):
    columns: int  # (token, query head) pairs in one program
    stages: int  # n stages keep n - 1 records in shared memory
    resident: int  # the most programs on a processor. Fewer run if the compiled kernel does not fit so often
    slab: int  # channels in one product


class Merge(NamedTuple):
    """A program merges this many heads and channels of one token, and loads this many parts at once."""

    heads: int
    channels: int
    parts: int


class Overlap(NamedTuple):
    """Whether a launch may start while the one ahead of it ends, on cards that can."""

    own: int  # decode and the merge
    following: int  # the launch after the merge, if it asks to


NO_OVERLAP = Overlap(0, 0)


class Prefill(NamedTuple):
    columns: int
    tokens: int  # unquantized tokens in one tile
    warps: int
    stages: int


class Settings(NamedTuple):
    narrow: Decode  # for tasks of up to NARROW pairs per KV head
    wide: Decode
    few: Merge  # for steps whose few tasks each have many parts
    many: Merge
    overlap: Overlap
    prefill: Prefill


class LayerKind(NamedTuple):
    """All of a layer that its settings depend on."""

    record: Record
    kv_heads: int
    group: int  # query heads per KV head
    element_bytes: int

    @property
    def name(self) -> str:
        heads = f"{self.kv_heads * self.group}/{self.kv_heads} x {self.record.head_dim}"
        return f"{self.record.name}, {heads}, {8 * self.element_bytes}-bit model"


def _prefill(kind: LayerKind, card: Card) -> Prefill:
    large = kind.record.width > 128
    if kind.record.width > 256:
        return Prefill(16, 16, 4, 1)
    if kind.element_bytes > 2 or card.shared_bytes < A100.shared_bytes:  # what fits 99 KiB of shared memory
        return Prefill(32, 16, 4, 1) if large else Prefill(64, 32, 4, 1)
    if large:  # more columns would not fit a B200's tensor memory
        return Prefill(64, 32, 4, 2)
    return Prefill(64, 64, 4, 2) if card.arch == A100.arch else Prefill(128, 64, 8, 2)


def _stages(record: Record) -> int:
    """An exact record is read a quarter or a half at a time. The largest leave 99 KiB no room to read ahead."""
    if record.exact:
        return 3 if record.size <= 131_072 else 1
    return 3 if record.size < 20_000 else 2


def defaults(kind: LayerKind, card: Card) -> Settings:
    """The slabs and columns are those with which the compiled loop spills least: see `kernels/budget.py --grid`."""
    record, width = kind.record, kind.record.width
    channels_that_fit = 256 if record.keys.bits == 4 else 128  # in registers, for 8 queries
    slab = min(width, 128 if width <= channels_that_fit else 64)
    narrow = Decode(NARROW, _stages(record), MAX_RESIDENT, slab)
    wide = narrow._replace(columns=16, slab=min(width, 64)) if 2 * width <= channels_that_fit else narrow
    few, many = Merge(1, 32, 128), Merge(4, min(width, 256), 8)
    overlap = Overlap(1, 1) if card.arch >= OVERLAPPING_ARCH else NO_OVERLAP
    return Settings(narrow, wide, few, many, overlap, _prefill(kind, card))


def to_numbers(settings: Settings) -> list[int]:
    return [number for part in settings for number in part]


def from_numbers(numbers: Sequence[int]) -> Settings:
    remaining = iter(numbers)

    def take(part: Any) -> Any:
        return part(*islice(remaining, len(part._fields)))

    return Settings(take(Decode), take(Decode), take(Merge), take(Merge), take(Overlap), take(Prefill))


def alternatives(kind: LayerKind, card: Card) -> dict[str, list[Any]]:
    """For each field of `Settings`, what is worth timing. The default comes first."""
    usual, width = defaults(kind, card), min(kind.record.width, 256)
    paired = usual.narrow._replace(columns=16, slab=min(width, 64))
    depths = [(2, MAX_RESIDENT), (3, MAX_RESIDENT), (3, 4), (4, MAX_RESIDENT)]
    found: dict[str, list[Any]] = {
        "narrow": [usual.narrow._replace(stages=stages, resident=resident) for stages, resident in depths],
        "wide": [x._replace(stages=stages) for x in (usual.narrow, paired) for stages in (2, 3)],
        "few": [Merge(1, 16, 128), Merge(1, 64, 64), Merge(1, width, 32)],
        "many": [Merge(4, width, 4), Merge(8, width, 4)],
        "overlap": [usual.overlap._replace(following=0), NO_OVERLAP],
        "prefill": [Prefill(64, 32, 4, 2), Prefill(64, 64, 4, 2), Prefill(128, 64, 8, 2)],
    }
    return {name: list(dict.fromkeys([default, *found[name]])) for name, default in usual._asdict().items()}
