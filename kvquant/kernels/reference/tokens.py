"""Reading and writing a sequence's tokens in a layer's pages and ring."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvquant.format.layout import PAGE, RING, Header
from kvquant.kernels.calls import Schedule, Storage
from kvquant.kernels.reference import codec

BATCH_ELEMENTS = 1 << 18  # keys widened at once: temporaries stay in cache and never grow with the context


class Entry(NamedTuple):
    """A sequence's first row of the plan; `layout.Column` describes the fields."""

    slot: int
    length: int
    tokens: int
    offset: int
    row: int
    first_page: int
    paged: int
    unit: int
    table_row: int
    reach: int  # from the plan's header


def read_plan(plan: Tensor, rows: int) -> tuple[list[Entry], bool]:
    """The entry of each sequence that has all its tokens within `rows`, and whether the step appends."""
    header = plan[0].tolist()
    entries = (Entry._make([*row, header[Header.REACH]]) for row in plan[1 : header[Header.TASKS] + 1].tolist())
    return [x for x in entries if x.offset == 0 and x.row + x.tokens <= rows], bool(header[Header.APPEND])


def count_call(plan: Tensor, rows: int) -> None:
    plan[0, Header.CALLS] += plan[0, Header.TOKENS] <= rows


def pages_of(storage: Storage, entry: Entry) -> Tensor:
    """The sequence's part of the page table."""
    return storage.table[entry.table_row : entry.table_row + entry.reach].view(-1)


def _page_batches(storage: Storage, first: int, last: int) -> Iterator[tuple[int, int]]:
    size = max(1, BATCH_ELEMENTS // (storage.pages.shape[1] * PAGE * storage.record.head_dim))
    return ((start, min(start + size, last)) for start in range(first, last, size))


def _page_ids(storage: Storage, pages: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
    """Entries of the table, and which of them name a page of the pool."""
    ids = pages[first:last]
    if len(ids) < last - first:
        ids = torch.nn.functional.pad(ids, (0, last - first - len(ids)), value=-1)
    return ids, (ids >= 0) & (ids < len(storage.pages))


def read_pages(storage: Storage, pages: Tensor, first: int, last: int) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Pages [first, last) a few at a time: fp32 k and v [heads, tokens, head_dim], and their first position."""
    for start, end in _page_batches(storage, first, last):
        ids, valid = _page_ids(storage, pages, start, end)
        data = storage.pages.index_select(0, ids * valid)
        if not valid.all():
            data[~valid] = 0xFF  # NaN scales
        k, v = codec.decode(data.transpose(0, 1).contiguous(), storage.record)
        yield k.flatten(1, 2), v.flatten(1, 2), start * PAGE


def ring_slots(start: int, end: int, device: torch.device) -> Tensor:
    return torch.arange(start, end, device=device) % RING


def read_recent(storage: Storage, slot: int, start: int, end: int) -> Tensor:
    """[heads, 2, tokens, head_dim] in the model's dtype."""
    return storage.recent[slot].index_select(2, ring_slots(start, end, storage.recent.device))


def exact_tokens(storage: Storage, entry: Entry, k: Tensor, v: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """fp32 k and v [heads, tokens, head_dim] at positions [start, end), from the ring and the step's inputs."""
    split = min(max(start, entry.length), end)
    recent = read_recent(storage, entry.slot, start, split)
    rows = slice(entry.row + split - entry.length, entry.row + end - entry.length)
    keys, values = (torch.cat([recent[:, i], x[rows].transpose(0, 1)], 1).float() for i, x in enumerate((k, v)))
    return keys, values


def write(k: Tensor, v: Tensor, storage: Storage, entry: Entry) -> None:
    end = entry.length + entry.tokens
    for first, last in _page_batches(storage, entry.length // PAGE, end // PAGE):
        ids, kept = _page_ids(storage, pages_of(storage, entry), first, last)
        if kept.any():
            keys, values = (
                x.unflatten(1, (-1, PAGE)) for x in exact_tokens(storage, entry, k, v, first * PAGE, last * PAGE)
            )
            storage.pages[ids[kept]] = codec.encode(keys, values, storage.record).transpose(0, 1)[kept]
    start = max(entry.length, end - RING)
    rows = slice(entry.row + start - entry.length, entry.row + entry.tokens)
    newest = torch.stack([k[rows], v[rows]]).permute(2, 0, 1, 3)
    storage.recent[entry.slot].index_copy_(2, ring_slots(start, end, k.device), newest)


def store(k: Tensor, v: Tensor, storage: Storage, schedule: Schedule) -> None:
    entries, append = read_plan(schedule.plan, len(k))
    with torch.no_grad():
        for entry in entries if append else ():
            write(k, v, storage, entry)
    count_call(schedule.plan, len(k))
