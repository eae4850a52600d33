"""The fastest dense step that PyTorch has here, which is what kvquant's speed is given against.

On a GPU that is SDPA in bf16. On a CPU, two matrix products often beat it twofold, and the best dtype and layout for
them differ between processors and between shapes.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvquant.measure.timing import Workload, measure
from kvquant.measure.workloads import Problem, causal_rows, fastest_sdpa_step

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MATMUL_WAYS = "matmul", "matmul, values transposed"
MAX_SCORES = 2**28  # of a step. Unlike SDPA, the products hold them all
HOPELESS = 4  # a way whose single call takes this many times the best one's is not timed further


class Baseline(NamedTuple):
    workload: Workload
    error: float
    way: str


def _attend_by_matmul(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, transposed: bool) -> Tensor:
    """q [batch, KV heads, rows, head_dim] is scaled. Transposed, both products run along the cache's rows."""
    scores = (k @ q.mT).mT if transposed else q @ k.mT
    weights = (scores if hidden is None else scores + hidden).softmax(-1)
    return (v.mT @ weights.mT).mT if transposed else weights @ v


def _matmul_call(problem: Problem, way: str, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Append and attend, on a cache of its own."""
    batch, tokens, transposed = len(problem.lengths), problem.tokens, way == MATMUL_WAYS[1]
    keys, values = (x.transpose(0, 1).expand(batch, -1, -1, -1) for x in problem.context)
    own = partial(Tensor.to, dtype=dtype, memory_format=torch.contiguous_format, copy=True)
    keys, values = own(keys), own(values.mT).mT if transposed else own(values)
    q, k, v = (x.unflatten(0, (batch, tokens)).transpose(1, 2).to(dtype) for x in problem.inputs)
    group = problem.q_heads // problem.kv_heads
    hidden = causal_rows(tokens, group, problem.lengths[0], problem.device).to(dtype) if tokens > 1 else None

    def call() -> Tensor:
        keys[:, :, -tokens:], values[:, :, -tokens:] = k, v
        rows = (q * problem.head_dim**-0.5).reshape(batch, problem.kv_heads, -1, problem.head_dim)
        return _attend_by_matmul(rows, keys, values, hidden, transposed).reshape(q.shape).transpose(1, 2)

    return call


def matmul_step(problem: Problem, way: str, dtype: torch.dtype) -> tuple[Workload, float]:
    """A step in one of MATMUL_WAYS on a dense cache of this dtype, and its error."""
    size = problem.dense_bytes * dtype.itemsize // 2
    calls = [_matmul_call(problem, way, dtype) for _ in range(problem.copies(size))]
    return Workload(lambda: [call() for call in calls], len(calls), size), problem.error(calls[0]())


def _microseconds(workload: Workload, problem: Problem) -> float:
    return measure(workload, problem.device, steps=1, samples=3).low


def _one_call(problem: Problem, way: str, dtype: torch.dtype, limit: float) -> float:
    """Microseconds. The first call may set a kernel up, so there is a second unless it took far too long."""
    call, best = _matmul_call(problem, way, dtype), float("inf")
    for _ in range(2):
        start = time.perf_counter()
        call()
        best = min(best, 1e6 * (time.perf_counter() - start))
        if best > max(limit, 1e6):
            break
    return best


def fastest_dense_step(problem: Problem, sdpa: tuple[Workload, float, str] | None = None) -> Baseline:
    """`sdpa` is the result of `fastest_sdpa_step`, if the caller has it."""
    workload, error, way = sdpa or fastest_sdpa_step(problem)
    best = Baseline(workload, error, f"bf16 SDPA, {way}")
    if problem.device.type != "cpu" or sum(problem.lengths) * problem.q_heads * problem.tokens > MAX_SCORES:
        return best
    least = _microseconds(workload, problem)
    for name, dtype in DTYPES.items():
        for way in MATMUL_WAYS:
            if _one_call(problem, way, dtype, HOPELESS * least) > HOPELESS * least:
                continue
            workload, error = matmul_step(problem, way, dtype)
            if (microseconds := _microseconds(workload, problem)) < least:
                best, least = Baseline(workload, error, f"{name} {way}"), microseconds
    return best
