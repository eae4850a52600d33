"""Rounding a page's keys so that its own queries see the least error. docs/format.md has the method."""

from __future__ import annotations

import torch
from torch import Tensor

from kvquant.format.layout import DAMPING, ROUNDS, SAMPLES, Format


def _neighbours(exact: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """The point between the two codes around each number, and half the way from the nearer one to the other.

    That is zero for a number that lies on a code or beyond the last.
    """
    if fmt.floating:
        within = exact.clamp(-fmt.top, fmt.top)
        exponent = within.abs().clamp_min(2.0**-6).view(torch.int32) & 0x7F800000
        gap = exponent.view(torch.float32) / 8
    else:
        within, gap = exact.clamp(-fmt.mid, fmt.top - fmt.mid), exact.new_ones(())
    nearest = (within / gap).round() * gap
    half = (within - nearest).sign() * gap / 2
    return nearest + half, half


def ridge_of(folded: Tensor) -> Tensor:
    """It stands for the queries that were not seen, so it follows the samples' spread and not their mean."""
    return DAMPING * SAMPLES * folded.var(-2, keepdim=True).mean(-1, keepdim=True)


def round_for_queries(exact: Tensor, folded: Tensor, fmt: Format) -> Tensor:
    """Numbers that codes stand for, near `exact` [..., PAGE, places]. `folded` is [..., SAMPLES, places].

    A key's cost is |folded @ error|^2 + ridge * |error|^2. In each round, every key moves the one element to its other
    neighbour that lowers the cost most. So the cost never rises, and an exact key stays exact.
    """
    folded = folded / folded.abs().amax((-1, -2), keepdim=True).clamp_min(1e-30)
    ridge = ridge_of(folded)
    own = folded.square().sum(-2, keepdim=True) + ridge
    middle, half = _neighbours(exact, fmt)
    miss = middle - exact
    for _ in range(ROUNDS):
        error = miss - half
        slope = (error @ folded.mT @ folded).addcmul_(error, ridge)
        change, place = slope.addcmul_(half, own).mul_(half).min(-1, keepdim=True)
        chosen = half.gather(-1, place)
        half.scatter_(-1, place, torch.where(change < 0, -chosen, chosen))
    return middle - half
