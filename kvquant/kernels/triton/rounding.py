"""Rounding a page's keys so that its own queries see the least error. `reference.rounding` is the plain twin."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.format import layout
from kvquant.kernels.triton.arguments import SAMPLES
from kvquant.kernels.triton.codec import round_to_even
from kvquant.kernels.triton.numerics import clamp, power_of_two

ROUNDS = tl.constexpr(layout.ROUNDS)
DAMPING = tl.constexpr(layout.DAMPING)


@triton.jit
def _neighbours(exact: tl.tensor, RECORD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The point between the two codes around each number, and half the way from the nearer one to the other."""
    FORMAT: tl.constexpr = RECORD.keys
    if FORMAT.floating:
        within = clamp(exact, -FORMAT.top, FORMAT.top)
        gap, inverse = power_of_two(tl.maximum(tl.abs(within), 2.0**-6) * 0.125)
        nearest = round_to_even(within * inverse) * gap
    else:
        within, gap = clamp(exact, -FORMAT.mid, FORMAT.top - FORMAT.mid), 1.0
        nearest = round_to_even(within)
    half = tl.where(within > nearest, 0.5, tl.where(within < nearest, -0.5, 0.0)) * gap
    return nearest + half, half


@triton.jit
def round_for_queries(exact: tl.tensor, folded: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """Numbers that codes stand for, near `exact` [tokens, places]. `folded` is [samples, places].

    The state is fp16, which holds every code and every point between two codes exactly.
    """
    place = tl.arange(0, RECORD.width)[None, :]
    _, inverse = power_of_two(tl.max(tl.abs(folded)))
    folded *= inverse
    spread = folded - tl.sum(folded, 0, keep_dims=True) * (1 / SAMPLES)
    ridge = tl.sum(spread * spread) * (DAMPING * SAMPLES / (SAMPLES - 1) / RECORD.head_dim)
    own = tl.sum(folded * folded, 0, keep_dims=True) + ridge
    folded = folded.to(tl.float16)

    middle, half = _neighbours(exact, RECORD)
    error, middle, half = (middle - half - exact).to(tl.float16), middle.to(tl.float16), half.to(tl.float16)
    for _round in range(ROUNDS):
        seen = tl.dot(error, tl.trans(folded)).to(tl.float16)
        slope = tl.dot(seen, folded, error.to(tl.float32) * ridge)
        gain = -half.to(tl.float32) * tl.fma(half.to(tl.float32), own, slope)
        # The place rides in the gain's last bits, so that one maximum finds exactly one element.
        ranked = (gain.to(tl.int32, bitcast=True) & -RECORD.width) | place
        moves = ranked == tl.maximum(tl.max(ranked, 1, keep_dims=True), RECORD.width)
        error = tl.where(moves, error + half + half, error)
        half = tl.where(moves, -half, half)
    return (middle - half).to(tl.float32)
