"""Scoring a page's packed keys by folding its scales into a few queries.

    q.k = q.zero + (step * rotate(gain * q)).(code - mid)

The queries are held "stacked", as [blocks * queries, 16], where the rotation is one product. Every
reshape here is chosen so that it only renames one warp's registers: `kernels/budget.py` notices if
one starts to move data.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvquant.kernels.triton.arguments import BLOCK, PAGE
from kvquant.kernels.triton.codec import code_scale, load_key_codes, load_key_scales, rotation_matrix, stack_blocks
from kvquant.kernels.triton.numerics import multiply_add, power_of_two, split_fp16


class Stacked(NamedTuple):
    """The result of `normalize_queries`, stacked, and the rotation with its rows in product order."""

    unit: Any
    high: Any
    low: Any
    matrix: Any


@triton.jit
def _product_order(x: tl.tensor) -> tl.tensor:
    """Reorder [rows, 16] so that the four results that a thread gets from a product are neighbouring channels."""
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], 4, 2, 2)), (0, 2, 1, 3)), x.shape)


@triton.jit
def _unstack(x: tl.tensor, QUERIES: tl.constexpr, FROM_PRODUCT_ORDER: tl.constexpr) -> tl.tensor:
    """To [channels, queries]."""
    x = tl.reshape(x, (x.shape[0] // QUERIES, QUERIES, 2, 4, 2))
    x = tl.permute(x, (0, 3, 2, 4, 1)) if FROM_PRODUCT_ORDER else tl.permute(x, (0, 2, 3, 4, 1))
    return tl.reshape(x, (x.shape[0] * BLOCK, QUERIES))


@triton.jit
def _per_query(x: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """[blocks, 16] to the stacked shape."""
    return tl.reshape(tl.broadcast_to(x[:, None, :], (x.shape[0], QUERIES, BLOCK)), (x.shape[0] * QUERIES, BLOCK))


@triton.jit
def _row_product(row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """row @ columns, in each of the 16 rows that a product has."""
    return tl.dot(tl.broadcast_to(row[None, :], (16, row.shape[0])), columns)


@triton.jit
def _in_parts(x: tl.tensor, QUERIES: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Stacked fp32 queries as fp16. With two parts, what the rounding loses follows as further queries."""
    high, low = split_fp16(x)
    if PARTS == 2:
        SHAPE: tl.constexpr = (x.shape[0] // QUERIES, 1, QUERIES, BLOCK)
        both = tl.where(tl.arange(0, 2)[None, :, None, None] == 0, tl.reshape(high, SHAPE), tl.reshape(low, SHAPE))
        high = tl.reshape(both, (2 * x.shape[0], BLOCK))
    return high


@triton.jit
def _add_parts(x: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """[rows, PARTS * queries] to [rows, queries]."""
    if PARTS == 2:
        high, low = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        x = high + low
    return x


@triton.jit
def stack_queries(unit: tl.tensor, high: tl.tensor, low: tl.tensor) -> Stacked:
    # Multiplying by the identity leaves them in the tensor cores' layout, so the loop need not convert them.
    identity = (tl.arange(0, BLOCK)[:, None] == tl.arange(0, BLOCK)[None, :]).to(tl.float16)
    high, low = tl.dot(stack_blocks(high), identity), tl.dot(stack_blocks(low), identity)
    matrix = tl.dot(tl.trans(_product_order(rotation_matrix())), identity)
    return Stacked(unit, high.to(tl.float16), low.to(tl.float16), matrix.to(tl.float16))


@triton.jit
def page_scores(ptr: tl.tensor, q: Stacked, SLAB: tl.constexpr, FP32: tl.constexpr, RECORD: tl.constexpr) -> tl.tensor:
    """q.k as [tokens, queries], over the places of slab number SLAB, which q has."""
    QUERIES: tl.constexpr = q.unit.shape[0]
    BLOCKS: tl.constexpr = q.high.shape[0] // QUERIES
    FIRST: tl.constexpr = SLAB * BLOCKS * BLOCK
    END: tl.constexpr = FIRST + BLOCKS * BLOCK
    zero, gain, step = load_key_scales(ptr, FIRST, END, 1, RECORD)
    step = step.to(tl.float32)

    # With q below 8, gains up to 1024 and steps scaled below 2, the folded queries fit fp16.
    unit, inverse = power_of_two(tl.maximum(tl.max(step, 0), 2.0**-15))
    gain = _per_query(tl.reshape(gain, (BLOCKS, BLOCK)), QUERIES)
    gained = q.high * gain
    # Real queries are large in a few channels, where the rounding of this product would show. It is added back.
    lost = multiply_add(q.high, gain, -gained)
    if FP32:
        lost = multiply_add(q.low, gain, lost)
    matrix = _unstack(q.matrix * inverse.to(tl.float16), BLOCK, False)
    rotated = tl.dot(gained, matrix, tl.dot(lost, matrix))
    folded = rotated * _per_query(_product_order(tl.reshape(step, (BLOCKS, BLOCK))), QUERIES)
    # Where keys cancel a large query, rounding it to fp16 would show beside an 8-bit format's error.
    PARTS: tl.constexpr = 2 if FP32 or RECORD.keys.bits == 8 else 1
    folded = _in_parts(folded, QUERIES, PARTS)

    # This 1 is new in each iteration. Without it, the compiler keeps a second copy of the queries for this product.
    one = (unit > 0).to(tl.float16) if RECORD.width * QUERIES > 1024 else 1
    offset = _row_product(zero, _unstack(q.high * one, QUERIES, False))
    if FP32:
        offset += _row_product(zero, _unstack(q.low, QUERIES, False))
    if RECORD.keys.mid != 0:
        # The centre is removed with the rounded operand that the codes meet, so that the roundings cancel.
        centre = tl.full(zero.shape, -RECORD.keys.mid, tl.float16)
        centred = _row_product(centre, _unstack(folded, PARTS * QUERIES, False))
        offset = tl.fma(_add_parts(centred, PARTS), unit, offset)
    offset = tl.broadcast_to((offset * q.unit[None, :])[None, :, :], (PAGE // 16, 16, QUERIES))
    scale = code_scale(False, RECORD)[:, None] * (q.unit * unit)[None, :]
    score = tl.dot(load_key_codes(ptr, FIRST, END, RECORD), _unstack(folded, PARTS * QUERIES, True))
    return tl.fma(_add_parts(score, PARTS), scale, tl.reshape(offset, (PAGE, QUERIES)))
