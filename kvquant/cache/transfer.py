"""Copying a sequence's bytes out of a cache's layers and back."""

from __future__ import annotations

from collections.abc import Sequence as Many
from typing import Any

import torch
from torch import Tensor

from kvquant.cache.layer import Layer
from kvquant.cache.saved import SavedSequence
from kvquant.cache.sequences import PageList, Sequence
from kvquant.format.layout import PAGE, RING_ROWS
from kvquant.kernels.reference.tokens import ring_slots, sample_slots
from kvquant.ops.plan import to_device


def _full_pages(sequence: Sequence, device: torch.device) -> list[Tensor]:
    """Per group."""
    return [to_device(pages.full(sequence.length), device) for pages in sequence.lists]


def _unused_rows(sequence: Sequence, device: torch.device) -> Tensor:
    """[2, RING_ROWS, 1]: the rows of the ring that hold nothing of the sequence."""
    unused = torch.ones(2, RING_ROWS, 1, dtype=torch.bool, device="cpu")
    start = sequence.ring_floor * PAGE
    _, halves, rows = sample_slots(start, sequence.length, unused.device)
    unused[:, ring_slots(start, sequence.length, unused.device)] = False
    unused[halves, rows] = False
    return unused.to(device, non_blocking=True)


def export(sequence: Sequence, layers: Many[Layer], layout: dict[str, Any]) -> SavedSequence:
    """A GPU's copies go to pinned memory and are queued together, so the host waits once."""
    device = layers[0].storage.pages.device
    ids, unused, queued = _full_pages(sequence, device), _unused_rows(sequence, device), device.type == "cuda"
    pages = [layer.storage.pages[ids[layer.group.index]].to("cpu", non_blocking=queued) for layer in layers]
    recent = [x.storage.recent[sequence.slot].masked_fill(unused, 0).to("cpu", non_blocking=queued) for x in layers]
    if queued:
        torch.cuda.current_stream(device).synchronize()
    return SavedSequence(layout, sequence.length, sequence.ring_floor, pages, recent, sequence.cuts)


def fill(sequence: Sequence, layers: Many[Layer], saved: SavedSequence, shared: list[int]) -> None:
    """All but the leading pages that are `shared`, per group."""
    device = layers[0].storage.pages.device
    ids = _full_pages(sequence, device)
    for layer, pages, recent in zip(layers, saved.pages, saved.recent, strict=True):
        skipped = shared[layer.group.index]
        uploaded = pages[skipped:].to(device, non_blocking=pages.is_pinned())
        layer.storage.pages.index_copy_(0, ids[layer.group.index][skipped:], uploaded)
        layer.storage.recent[sequence.slot].copy_(recent, non_blocking=recent.is_pinned())


def share_prefix(starts: list[PageList], prefix: Sequence, layers: Many[Layer], saved: SavedSequence) -> None:
    """Add to `starts` the leading pages whose bytes `prefix` holds too, in every layer."""
    ids = _full_pages(prefix, layers[0].storage.pages.device)
    common = [len(x) * (start.first == pages.first) for x, start, pages in zip(ids, starts, prefix.lists, strict=True)]
    for layer, pages in zip(layers, saved.pages, strict=True):
        group = layer.group.index
        theirs = layer.storage.pages[ids[group][: min(common[group], len(pages))]]
        equal = (theirs == pages[: len(theirs)].to(theirs.device)).flatten(1).all(1)
        common[group] = int(equal.cumprod(0).sum())
    for start, held, count in zip(starts, prefix.lists, common, strict=True):
        start.ids = held.ids[: start.first + count] if count else []
