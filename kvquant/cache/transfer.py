"""Copying a sequence's bytes out of a cache's layers and back."""

from __future__ import annotations

from collections.abc import Sequence as Many
from typing import Any

import torch
from torch import Tensor

from kvquant.cache.allocator import PageList, Sequence, Step
from kvquant.cache.layer import Layer
from kvquant.cache.saved import SavedSequence
from kvquant.format.layout import PAGE, RING, ROLLBACK
from kvquant.kernels.reference.tokens import ring_slots
from kvquant.ops.plan import to_device
from kvquant.ops.storage import Backup


def _full_pages(sequence: Sequence, windows: list[int | None], device: torch.device) -> dict[int | None, Tensor]:
    return {
        window: to_device(pages.ids[: sequence.length // PAGE - pages.first], device)
        for window, pages in zip(windows, sequence.lists, strict=True)
    }


def export(sequence: Sequence, layers: Many[Layer], windows: list[int | None], layout: dict[str, Any]) -> SavedSequence:
    device, floor = layers[0].storage.pages.device, sequence.ring_floor
    ids = _full_pages(sequence, windows, device)
    unused = ring_slots(sequence.length, floor * PAGE + RING, device)
    pages = [layer.storage.pages[ids[layer.window]].cpu() for layer in layers]
    recent = [layer.storage.recent[sequence.slot].index_fill(2, unused, 0).cpu() for layer in layers]
    return SavedSequence(layout, sequence.length, floor, pages, recent)


def fill(sequence: Sequence, layers: Many[Layer], windows: list[int | None], saved: SavedSequence) -> None:
    device = layers[0].storage.pages.device
    ids = _full_pages(sequence, windows, device)
    for layer, pages, recent in zip(layers, saved.pages, saved.recent, strict=True):
        layer.storage.pages.index_copy_(0, ids[layer.window], pages.to(device))
        layer.storage.recent[sequence.slot] = recent


def share_prefix(
    starts: list[PageList], prefix: Sequence, layers: Many[Layer], windows: list[int | None], saved: SavedSequence
) -> None:
    """Add to `starts` the leading pages whose bytes `prefix` holds too, in every layer."""
    ids = _full_pages(prefix, windows, layers[0].storage.pages.device)
    common = {
        window: len(ids[window]) * (start.first == pages.first)
        for window, start, pages in zip(windows, starts, prefix.lists, strict=True)
    }
    for layer, pages in zip(layers, saved.pages, strict=True):
        theirs = layer.storage.pages[ids[layer.window][: min(common[layer.window], len(pages))]]
        equal = (theirs == pages[: len(theirs)].to(theirs.device)).flatten(1).all(1)
        common[layer.window] = int(equal.cumprod(0).sum())
    for window, start, held in zip(windows, starts, prefix.lists, strict=True):
        start.ids = held.ids[: common[window]]


def back_up(step: Step, layers: Many[Layer], windows: list[int | None]) -> list[Backup]:
    """Decode steps need none: the ring's spare slots take their tokens."""
    targets = []
    if step.append and max(step.counts, default=0) > ROLLBACK:
        steps = zip(step.sequences, step.lengths, step.counts, strict=True)
        if slots := [sequence.slot for sequence, length, count in steps if length and count > ROLLBACK]:
            targets.append((slots, [layer.storage.recent for layer in layers]))
    for window, pages in zip(windows, step.reused, strict=False):
        if pages:
            targets.append((pages, [layer.storage.pages for layer in layers if layer.window == window]))
    backups = []
    for numbers, tensors in targets:
        rows = to_device(numbers, tensors[0].device)
        backups += [Backup(tensor, rows, tensor[rows]) for tensor in tensors]
    return backups
