"""Attention over a layer's pages, its ring and a step's own tokens, by online softmax in fp32."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from kvquant.format.layout import PAGE
from kvquant.kernels.calls import Entry, Inputs, Options, Results, Storage
from kvquant.kernels.reference.tokens import exact_tokens, read_pages

EXACT_TOKENS = 1024  # unquantized keys scored at once
SCORES = 1 << 20  # scores held at once


def _key_blocks(inputs: Inputs, storage: Storage, entry: Entry, end: int) -> Iterator[tuple[Tensor, Tensor, int]]:
    yield from read_pages(storage, entry.pages_in(storage.table), entry.first_page, entry.paged)
    for start in range(entry.paged * PAGE, end, EXACT_TOKENS):
        yield *exact_tokens(inputs, storage, entry, start, min(start + EXACT_TOKENS, end)), start


def _scores(q: Tensor, k: Tensor, positions: range | list[int], start: int, options: Options) -> Tensor:
    """[KV heads, queries, group, keys] in the units of q.k, for keys from position `start`."""
    score = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3])
    score.add_(score, alpha=0)  # 0 * inf is NaN: an infinite key must show, not vanish as a weight of zero
    if options.softcap is not None:
        cap = options.softcap / options.scale
        score.div_(cap).tanh_().mul_(cap)
    end = start + k.shape[1]
    if end - 1 <= positions[0] and options.window is None and options.slopes is None:
        return score
    position = torch.tensor(positions, device=q.device)[:, None, None]
    distance = position - torch.arange(start, end, device=q.device)
    if options.slopes is not None:
        score -= options.slopes.float().view(len(q), 1, -1, 1) / options.scale * distance
    hidden = distance < 0
    if options.window is not None:
        hidden |= distance > (position % options.window if options.aligned else options.window - 1)
    return score.masked_fill_(hidden, -torch.inf)


def _attend_sequence(
    q: Tensor, blocks: Iterator[tuple[Tensor, Tensor, int]], positions: range | list[int], options: Options
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp for q [KV heads, queries, group, head_dim]."""
    peak = q.new_full((*q.shape[:3], 1), torch.finfo(torch.float32).min)
    total, acc = torch.zeros_like(peak), torch.zeros_like(q)
    if options.sinks is not None:
        sink = options.sinks.float().view(len(q), 1, -1, 1) / options.scale
        peak = torch.maximum(peak, sink)
        total = ((sink - peak) * options.scale).exp()
    for k, v, start in blocks:
        tile = max(16, SCORES // (k.shape[1] * q.shape[0] * q.shape[2]))
        for first in range(0, len(positions), tile):
            some = slice(first, first + tile)
            behind = options.window is not None and positions[first] - options.window >= start + k.shape[1] - 1
            if behind or positions[some][-1] < start:
                continue
            score = _scores(q[:, some], k, positions[some], start, options)
            new_peak = torch.maximum(peak[:, some], score.amax(-1, keepdim=True))
            alpha = ((peak[:, some] - new_peak) * options.scale).exp_()
            weight = score.sub_(new_peak).mul_(options.scale).exp_()
            total[:, some].mul_(alpha).add_(weight.sum(-1, keepdim=True))
            acc[:, some].mul_(alpha).add_((weight.flatten(1, 2) @ v).unflatten(1, weight.shape[1:3]))
            peak[:, some] = new_peak
    total = total + (acc * 0).sum(-1, keepdim=True)  # any non-finite number makes its row NaN
    empty = total == 0
    return (acc / total).masked_fill_(empty, 0), (peak * options.scale + total.log()).masked_fill_(empty, -torch.inf)


def attend(inputs: Inputs, storage: Storage, entry: Entry, append: bool, options: Options, results: Results) -> None:
    """Fill one sequence's rows of the results."""
    assert inputs.q is not None
    rows = slice(entry.row, entry.row + entry.tokens)
    positions = range(entry.length, entry.length + entry.tokens) if append else [entry.length - 1] * entry.tokens
    grouped = inputs.q[rows].float().unflatten(1, (storage.pages.shape[1], -1)).transpose(0, 1).contiguous()
    out, lse = _attend_sequence(grouped, _key_blocks(inputs, storage, entry, positions[-1] + 1), positions, options)
    results.out[rows] = out.transpose(0, 1).flatten(1, 2)
    if results.lse is not None:
        results.lse[rows] = lse.transpose(0, 1).flatten(1)
