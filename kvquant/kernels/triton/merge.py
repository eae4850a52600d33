"""Turning the decode workers' partial results into rows of the output."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import Outputs
from kvquant.kernels.triton.decode import partial_ptr
from kvquant.kernels.triton.numerics import FP32_MAX
from kvquant.kernels.triton.softmax import Queries, Softmax, decay, empty_softmax, store_outputs
from kvquant.kernels.triton.tasks import TOKENS, Task


@triton.jit
def merge(
    task: Task,
    index: tl.tensor,
    token: tl.tensor,
    heads: tl.tensor,
    share: tl.tensor,
    options: Options,
    outputs: Outputs,
    scratch_ptr: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """One token of task number `index`, for a tile of query heads."""
    HEAD_DIM: tl.constexpr = SPEC.record.head_dim
    PARTS: tl.constexpr = 64 // SPEC.merge_heads
    channel, live = tl.arange(0, SPEC.record.width), heads < SPEC.q_heads
    first = task.first_unit // share
    end = tl.where(task.end_unit > task.first_unit, tl.cdiv(task.end_unit, share), first)
    peak, total, acc = empty_softmax(SPEC.merge_heads, SPEC.record.width, 1)
    for start in range(first, end, PARTS):
        worker = start + tl.arange(0, PARTS)[:, None]
        ptr = partial_ptr(scratch_ptr, worker + index, token, heads[None, :], SPEC)
        mask = (worker < end) & live[None, :]
        part_peak = tl.load(ptr + HEAD_DIM, mask=mask, other=-FP32_MAX)
        part_total = tl.load(ptr + HEAD_DIM + 1, mask=mask, other=0.0)
        part_mask = mask[:, :, None] & (channel < HEAD_DIM)[None, None, :]
        part_acc = tl.load(ptr[:, :, None] + channel[None, None, :], mask=part_mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(part_peak, 0))
        alpha, weight = decay(peak, new_peak, options), decay(part_peak, new_peak[None, :], options)
        total = total * alpha + tl.sum(part_total * weight, 0)
        acc = acc * alpha[:, None] + tl.sum(part_acc * weight[:, :, None], 0)
        peak = new_peak
    store_outputs(outputs, Softmax(peak, total, acc), Queries(task.row + token, heads, 0, live), options, SPEC)


@triton.jit
def clear_padding(
    plan_ptr: tl.tensor,
    outputs: Outputs,
    rows: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Zeros, and a log-sum-exp of -inf, for this program's share of the padding's (row, query head) pairs."""
    channel, end = tl.arange(0, SPEC.record.width)[None, :], rows * SPEC.q_heads
    for start in range(tl.load(plan_ptr + TOKENS) * SPEC.q_heads + program * 8, end, programs * 8):
        pair = start + tl.arange(0, 8)
        mask = (pair < end)[:, None] & (channel < SPEC.record.head_dim)
        tl.store(outputs.out_ptr + pair.to(tl.int64)[:, None] * SPEC.record.head_dim + channel, 0.0, mask=mask)
        if outputs.lse_ptr is not None:
            tl.store(outputs.lse_ptr + pair, float("-inf"), mask=pair < end)
