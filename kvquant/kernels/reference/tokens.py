"""Reading and writing a sequence's tokens in a layer's pages and ring."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kvquant.format.layout import HEADER, PAGE, RING, SAMPLE_STRIDE, SAMPLES
from kvquant.kernels.calls import Entry, Inputs, Storage
from kvquant.kernels.reference import codec

BATCH_ELEMENTS = 1 << 18  # keys widened at once: temporaries stay in cache and never grow with the context


def _entry(row: list[int], header: list[int]) -> Entry:
    entry = Entry(*row)
    entry.max_rows = header[HEADER.max_rows]
    return entry


def read_plan(plan: Tensor, rows: float = math.inf) -> tuple[list[Entry], bool]:
    """The entry of each sequence that has all its tokens within `rows`, and whether the step appends."""
    header = plan[0].tolist()
    entries = (_entry(row, header) for row in plan[1 : header[HEADER.tasks] + 1].tolist())
    return [x for x in entries if x.offset == 0 and x.row + x.tokens <= rows], bool(header[HEADER.append])


def read_entry(plan: Tensor, task: int) -> Entry:
    """A task that the plan lacks has cached nothing."""
    header = plan[0].tolist()
    return _entry(plan[min(task, header[HEADER.tasks]) + 1].tolist(), header)


def nan_if_spoiled(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Zero, or NaN where x has a non-finite number. SDPA would give an infinite key a weight of zero."""
    return 0 * x.sum(dims, keepdim=True, dtype=torch.float32)


def count_call(plan: Tensor, rows: int) -> None:
    plan[0, HEADER.calls] += plan[0, HEADER.tokens] <= rows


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
            data[~valid] = 0xFF  # NaN, as a scale and as an element
        k, v = codec.decode(data.transpose(0, 1).contiguous(), storage.record, storage.recent.dtype)
        yield k.flatten(1, 2), v.flatten(1, 2), start * PAGE


def ring_slots(start: int, end: int, device: torch.device) -> Tensor:
    return torch.arange(start, end, device=device) % RING


def read_recent(storage: Storage, slot: int, start: int, end: int) -> Tensor:
    """[heads, 2, tokens, head_dim] in the model's dtype."""
    return storage.recent[slot].index_select(2, ring_slots(start, end, storage.recent.device))


def read_cached(storage: Storage, slot: int, pages: Tensor, first: int, paged: int, end: int, out: Tensor) -> None:
    """Fill out [2, heads, tokens, head_dim] from page `first` to position `end`. The ring has what follows `paged`."""
    start = first * PAGE
    split = min(max(start, paged * PAGE), end)
    for k, v, position in read_pages(storage, pages, first, split // PAGE):
        tokens = slice(position - start, position - start + k.shape[1])
        out[0, :, tokens], out[1, :, tokens] = k, v
    out[:, :, split - start : end - start] = read_recent(storage, slot, split, end).transpose(0, 1)


def sample_slots(start: int, end: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The positions in [start, end) whose query is sampled, and for each the half and the row of the ring."""
    positions = torch.arange(start // SAMPLE_STRIDE, end // SAMPLE_STRIDE, device=device) * SAMPLE_STRIDE
    return positions + (SAMPLE_STRIDE - 1), positions // PAGE % 2, RING + positions % PAGE // SAMPLE_STRIDE


def _new_samples(inputs: Inputs, entry: Entry, positions: Tensor) -> Tensor:
    """[heads, samples, head_dim]. Tokens without queries give zeros."""
    _, heads, head_dim = inputs.k.shape
    if inputs.q is None:
        return inputs.k.new_zeros(heads, len(positions), head_dim)
    grouped = inputs.q.unflatten(1, (heads, -1))
    group = grouped.shape[2]
    turn = positions // SAMPLE_STRIDE % (-(-group // SAMPLES) * SAMPLES) % group
    return grouped[entry.row + positions - entry.length, :, turn].transpose(0, 1)


def _split(inputs: Inputs | None, entry: Entry, start: int, end: int) -> int:
    """Positions before this one are read from the ring, and the others from the inputs."""
    return end if inputs is None else min(max(start, entry.length), end)


def exact_tokens(inputs: Inputs | None, storage: Storage, entry: Entry, start: int, end: int) -> tuple[Tensor, Tensor]:
    """fp32 k and v [heads, tokens, head_dim] at positions [start, end)."""
    split = _split(inputs, entry, start, end)
    k, v = read_recent(storage, entry.slot_in(storage), start, split).unbind(1)
    if inputs is not None:
        rows = slice(entry.row + split - entry.length, entry.row + end - entry.length)
        k, v = torch.cat([k, inputs.k[rows].transpose(0, 1)], 1), torch.cat([v, inputs.v[rows].transpose(0, 1)], 1)
    return k.float(), v.float()


def _samples(inputs: Inputs | None, storage: Storage, entry: Entry, start: int, end: int) -> Tensor:
    """The fp32 queries [heads, samples, head_dim] that are sampled at positions [start, end)."""
    split, device = _split(inputs, entry, start, end), storage.recent.device
    _, halves, rows = sample_slots(start, split, device)
    q = storage.recent[entry.slot_in(storage)][:, halves, rows]
    if inputs is not None:
        q = torch.cat([q, _new_samples(inputs, entry, sample_slots(split, end, device)[0])], 1)
    return q.float()


def quantize_pages(inputs: Inputs | None, storage: Storage, entry: Entry) -> None:
    """Write the pages that the step fills and the table keeps. Without inputs, the ring has the step's tokens too."""
    for first, last in _page_batches(storage, entry.length // PAGE, (entry.length + entry.tokens) // PAGE):
        ids, kept = _page_ids(storage, entry.pages_in(storage.table), first, last)
        if kept.any():
            span = inputs, storage, entry, first * PAGE, last * PAGE
            q, k, v = (x.unflatten(1, (last - first, -1)) for x in (_samples(*span), *exact_tokens(*span)))
            records = codec.encode(k, v, storage.record, q, storage.recent.dtype)
            storage.pages[ids[kept]] = records.transpose(0, 1)[kept]


def keep_recent(inputs: Inputs, storage: Storage, entry: Entry) -> None:
    end, ring = entry.length + entry.tokens, storage.recent[entry.slot_in(storage)]
    start = max(entry.length, end - RING)
    rows = slice(entry.row + start - entry.length, entry.row + entry.tokens)
    newest = torch.stack([inputs.k[rows], inputs.v[rows]]).permute(2, 0, 1, 3)
    ring.index_copy_(2, ring_slots(start, end, ring.device), newest)
    positions, halves, slots = sample_slots(start, end, ring.device)
    ring[:, halves, slots] = _new_samples(inputs, entry, positions)
