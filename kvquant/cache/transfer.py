"""Copying a sequence's bytes out of a cache's layers and back."""

from __future__ import annotations

from collections.abc import Sequence as Many
from typing import Any

import torch
from torch import Tensor

from kvquant.cache.layer import Layer
from kvquant.cache.saved import SavedSequence
from kvquant.cache.sequences import PageList, Sequence
from kvquant.format.layout import PAGE, RING
from kvquant.kernels.reference.tokens import ring_slots
from kvquant.ops.plan import to_device


def _full_pages(sequence: Sequence, device: torch.device) -> list[Tensor]:
    """Per group."""
    return [to_device(pages.full(sequence.length), device) for pages in sequence.lists]


def export(sequence: Sequence, layers: Many[Layer], layout: dict[str, Any]) -> SavedSequence:
    device, floor = layers[0].storage.pages.device, sequence.ring_floor
    ids = _full_pages(sequence, device)
    unused = ring_slots(sequence.length, floor * PAGE + RING, device)
    pages = [layer.storage.pages[ids[layer.group.index]].cpu() for layer in layers]
    recent = [layer.storage.recent[sequence.slot].index_fill(2, unused, 0).cpu() for layer in layers]
    return SavedSequence(layout, sequence.length, floor, pages, recent, sequence.cuts)


def fill(sequence: Sequence, layers: Many[Layer], saved: SavedSequence, shared: list[int]) -> None:
    """All but the leading pages that are `shared`, per group."""
    device = layers[0].storage.pages.device
    ids = _full_pages(sequence, device)
    for layer, pages, recent in zip(layers, saved.pages, saved.recent, strict=True):
        skipped = shared[layer.group.index]
        layer.storage.pages.index_copy_(0, ids[layer.group.index][skipped:], pages[skipped:].to(device))
        layer.storage.recent[sequence.slot] = recent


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
