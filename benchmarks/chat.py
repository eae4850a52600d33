"""Chat traffic: one eager step in which many short prompts arrive, each of a length of its own."""

from __future__ import annotations

import random

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from kvquant import PagedQuantCache
from kvquant.measure.timing import Workload
from kvquant.measure.workloads import Problem

PROMPTS, LONGEST, LAYERS = 40, 400, 36


def prompt_lengths(count: int, longest: int) -> list[int]:
    return random.Random(0).choices(range(20, longest + 1), k=count)


def steps(problem: Problem, format: str, layers: int) -> tuple[Workload, Workload, float]:
    """kvquant's step, one SDPA call on the prompts padded to the longest, and the distance between their results."""
    lengths, heads = problem.lengths, [problem.q_heads, problem.kv_heads, problem.kv_heads]
    inputs = torch.randn(sum(lengths), sum(heads), problem.head_dim, device=problem.device).bfloat16().split(heads, 1)
    padded = [pad_sequence(x.split(lengths), batch_first=True).transpose(1, 2) for x in inputs]
    sizes = {"max_tokens": len(lengths) * (max(lengths) + 64), "max_seqs": len(lengths)}
    cache = PagedQuantCache(layers, problem.kv_heads, problem.head_dim, format, backend="triton", **sizes)

    def begin() -> None:
        for seq in cache.sequences:
            cache.free(seq)
        cache.begin_step({cache.add_sequence(): length for length in lengths})

    def ours() -> torch.Tensor:
        begin()
        return [layer(*inputs) for layer in cache.layers][-1]

    def dense() -> torch.Tensor:
        return [scaled_dot_product_attention(*padded, is_causal=True, enable_gqa=True) for _ in range(layers)][-1]

    want = torch.cat([x[:length] for x, length in zip(dense().transpose(1, 2), lengths, strict=True)]).float()
    size = sum(x.nbytes for x in inputs)
    workloads = (Workload(run, layers, size, steps=2, graphed=False) for run in (ours, dense))
    return next(workloads), next(workloads), float((ours() - want).norm() / want.norm())
