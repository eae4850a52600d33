"""Truncating into a page whose tokens have left the ring: they are read back from the page and put there again."""

from __future__ import annotations

from collections.abc import Sequence as Many

import torch
from torch import Tensor

from kvquant.cache.layer import Layer
from kvquant.cache.sequences import MOST_REOPENED, ReopenedPage, Sequence
from kvquant.format.layout import PAGE, RING, SAMPLE_STRIDE
from kvquant.ops import storage


def ring_parts(sequence: Sequence, length: int, layers: Many[Layer]) -> list[Tensor]:
    """The slots of the tokens that a truncation keeps of its page, per layer, and then those of their queries."""
    half, count = length // PAGE % 2, length % PAGE
    rings = [layer.storage.recent[sequence.slot] for layer in layers]
    tokens = [ring[:, :, half * PAGE : half * PAGE + count] for ring in rings]
    return tokens + [ring[:, half, RING : RING + count // SAMPLE_STRIDE] for ring in rings]


def reopens_page(sequence: Sequence, length: int) -> bool:
    return bool(length % PAGE) and sequence.ring_floor > length // PAGE


def after_truncation(sequence: Sequence, length: int, layers: Many[Layer]) -> tuple[ReopenedPage, ...]:
    """The sequence's reopened pages at its new length. If that reopens one, it comes last."""
    page, count = length // PAGE, length % PAGE
    reopens = reopens_page(sequence, length)
    if not reopens and all(x.length <= length for x in sequence.reopened):
        return sequence.reopened
    oldest = min(pages.first for pages in sequence.lists)  # windows have dropped the pages before it
    others = tuple(x for x in sequence.reopened if oldest <= x.length // PAGE < page)[1 - MOST_REOPENED :]
    earlier = next((x for x in sequence.reopened if x.length // PAGE == page), None)
    if earlier is not None and earlier.length >= length:
        return (*others, ReopenedPage(length, tuple(x[:, :, :count] for x in earlier.tokens))) if count else others
    if not reopens:
        return others if earlier is None else (*others, earlier)
    tokens = []
    for index, layer in enumerate(layers):
        read = storage.read_page(layer.storage, sequence.lists[layer.pool].ids[page])[:, :, :count].cpu()
        known = read[:, :, :0] if earlier is None else earlier.tokens[index]
        tokens.append(torch.cat([known, read[:, :, known.shape[2] :]], 2))
    return (*others, ReopenedPage(length, tuple(tokens)))


def write(parts: list[Tensor], contents: Many[Tensor]) -> None:
    """A part that `contents` lacks is zeroed, as the queries of a reopened page are."""
    for index, part in enumerate(parts):
        part.copy_(contents[index] if index < len(contents) else part.new_zeros(()))
