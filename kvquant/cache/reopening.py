"""Truncating into a page whose tokens have left the ring: they are read back from the page and put there again."""

from __future__ import annotations

from collections.abc import Sequence as Many

import torch
from torch import Tensor

from kvquant.cache.layer import Layer
from kvquant.cache.sequences import ReopenedPage, Sequence
from kvquant.format.layout import PAGE, RING, SAMPLE_STRIDE
from kvquant.ops import storage


def ring_parts(sequence: Sequence, length: int, layers: Many[Layer]) -> list[Tensor]:
    """The slots of the tokens that a cut at `length` keeps of its page, per layer, and then those of their queries."""
    half, count = length // PAGE % 2, length % PAGE
    rings = [layer.storage.recent[sequence.slot] for layer in layers]
    tokens = [ring[:, :, half * PAGE : half * PAGE + count] for ring in rings]
    return tokens + [ring[:, half, RING : RING + count // SAMPLE_STRIDE] for ring in rings]


def reopened(cut: ReopenedPage) -> list[Tensor]:
    """What belongs in `ring_parts`. The queries are gone, and count as zero."""
    return [*cut.tokens, *(x.new_zeros(()) for x in cut.tokens)]


def reopens_page(sequence: Sequence, length: int) -> bool:
    return bool(length % PAGE) and sequence.ring_floor > length // PAGE


def after_truncation(sequence: Sequence, length: int, layers: Many[Layer]) -> tuple[ReopenedPage, ...]:
    """The sequence's cuts at its new length. If that reopens a page, the last one holds its tokens."""
    page, count = length // PAGE, length % PAGE
    reopens = reopens_page(sequence, length)
    if not reopens and (not sequence.reopened or sequence.reopened[-1].length <= length):
        return sequence.reopened
    oldest = min(pages.first for pages in sequence.lists)  # windows have dropped the pages before it
    cuts = tuple(cut for cut in sequence.reopened if oldest <= cut.length // PAGE < page)
    earlier = next((cut for cut in sequence.reopened if cut.length // PAGE == page), None)
    if earlier is not None and earlier.length >= length:
        return (*cuts, ReopenedPage(length, tuple(x[:, :, :count] for x in earlier.tokens))) if count else cuts
    if not reopens:
        return cuts if earlier is None else (*cuts, earlier)
    tokens = []
    for index, layer in enumerate(layers):
        read = storage.read_page(layer.storage, layer.group.pages_of(sequence).ids[page])[:, :, :count].cpu()
        known = read[:, :, :0] if earlier is None else earlier.tokens[index]
        tokens.append(torch.cat([known, read[:, :, known.shape[2] :]], 2))
    return (*cuts, ReopenedPage(length, tuple(tokens)))


def write(parts: list[Tensor], tokens: Many[Tensor]) -> None:
    for part, x in zip(parts, tokens, strict=False):
        part.copy_(x)
