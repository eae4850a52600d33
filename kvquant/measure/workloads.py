"""Attention steps to time and to check: kvquant's, and dense SDPA's for comparison."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvquant import ops
from kvquant.cache.paged import PagedQuantCache
from kvquant.format import checks
from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.format.sizes import dense_bytes
from kvquant.measure.timing import Workload, copies_for
from kvquant.ops.plan import paged_count


@dataclass(frozen=True)
class Problem:
    """`lengths` count the step's own `tokens`. Sequences share one Gaussian context, each in memory of its own."""

    lengths: tuple[int, ...]
    q_heads: int
    kv_heads: int
    head_dim: int
    device: torch.device
    tokens: int = 1

    @property
    def dense_bytes(self) -> int:
        return dense_bytes(1, self.kv_heads, self.head_dim, sum(self.lengths))

    def _random(self, seed: int, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(*shape, self.head_dim, generator=generator, device=self.device, dtype=torch.bfloat16)

    @cached_property
    def context(self) -> Tensor:
        """[2, longest length, KV heads, head_dim]."""
        return self._random(0, 2, max(self.lengths), self.kv_heads)

    @cached_property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The step's q, k and v, packed."""
        new = torch.cat([self.context[:, length - self.tokens : length] for length in self.lengths], 1)
        return self._random(1, new.shape[1], self.q_heads), new[0], new[1]

    @cached_property
    def _expected(self) -> Tensor:
        """Unquantized fp32 attention for each sequence's last token."""
        q = self.inputs[0][self.tokens - 1 :: self.tokens].float().unflatten(1, (self.kv_heads, -1))
        k, v = self.context.float().transpose(1, 2)
        rows = [
            (x @ k[:, :n].mT * self.head_dim**-0.5).softmax(-1) @ v[:, :n] for x, n in zip(q, self.lengths, strict=True)
        ]
        return torch.stack(rows).flatten(1, 2)

    def error(self, out: Tensor) -> float:
        """The relative error of a step's packed output."""
        last = out.reshape(-1, self.q_heads, self.head_dim)[self.tokens - 1 :: self.tokens]
        return float((last - self._expected).norm() / self._expected.norm())


def kvquant_step(problem: Problem, format: str, backend: str | None = None) -> tuple[Workload, float]:
    """A whole step of the real cache, and its error. Decoding runs from 32 tokens before `lengths` to 32 after."""
    batch, tokens = len(problem.lengths), problem.tokens
    page_bytes = problem.kv_heads * checks.parse_record(problem.head_dim, format).size
    cache = PagedQuantCache(
        copies_for(sum(problem.lengths) * page_bytes // PAGE, problem.device),
        problem.kv_heads,
        problem.head_dim,
        format,
        max_tokens=sum(problem.lengths) + 2 * PAGE * batch,
        max_seqs=batch,
        max_context=max(problem.lengths) + 2 * PAGE,
        num_q_heads=problem.q_heads,
        device=problem.device,
        backend=backend,
    )
    past = {cache.add_sequence(): length - tokens for length in problem.lengths}
    for seq, length in past.items():
        if length:
            cache.begin_step({seq: length})
            for layer in cache.layers:
                layer.store(*problem.context[:, :length])
    counts, (q, k, v) = dict.fromkeys(past, tokens), problem.inputs
    paged = sum(paged_count(length, 0) for length in past.values())
    bytes_read = (
        paged * page_bytes + problem.dense_bytes - dense_bytes(1, problem.kv_heads, problem.head_dim, paged * PAGE)
    )
    if tokens > 1:
        # The stateless operation can repeat one step, which a layer would refuse. Its work is the same each time.
        cache.begin_step(counts)
        calls = [
            partial(ops.attend, q, k, v, layer.storage, layer.plan, backend=cache.backend) for layer in cache.layers
        ]
        return Workload(lambda: [call() for call in calls], len(calls), bytes_read), problem.error(
            torch.as_tensor(calls[0]())
        )

    def begin() -> None:
        cache.begin_step(counts, graph_rows=batch)

    def run() -> list[Tensor]:
        return [layer(q, k, v) for layer in cache.layers]

    def rewind() -> None:
        for seq, length in past.items():
            cache.truncate(seq, max(0, length - ROLLBACK))
        begin()
        run()

    begin()
    return Workload(run, len(cache.layers), bytes_read, begin, rewind), problem.error(run()[0])


def sdpa_step(problem: Problem, fold: bool = True) -> tuple[Workload, float]:
    """Append and attend on a dense bf16 cache. `fold` passes a group as query rows, which only one token allows."""
    batch, length, tokens = len(problem.lengths), problem.lengths[0], problem.tokens
    if set(problem.lengths) != {length} or (fold and tokens > 1):
        raise NotImplementedError("dense SDPA takes even batches, and folds only one-token steps")
    copies = copies_for(problem.dense_bytes, problem.device)
    caches = [problem.context.transpose(1, 2)[:, None].repeat(1, batch, 1, 1, 1) for _ in range(copies)]
    q, k, v = (x.unflatten(0, (batch, tokens)).transpose(1, 2) for x in problem.inputs)
    new, mask = torch.stack([k, v]), None
    if tokens > 1:
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(tokens, length)

    def step(cache: Tensor) -> Tensor:
        cache[:, :, :, -tokens:] = new
        if fold:
            return scaled_dot_product_attention(
                q.reshape(batch, problem.kv_heads, -1, problem.head_dim), cache[0], cache[1]
            )
        return scaled_dot_product_attention(q, cache[0], cache[1], mask, enable_gqa=True).transpose(1, 2)

    return Workload(lambda: [step(cache) for cache in caches], copies, problem.dense_bytes), problem.error(
        step(caches[0])
    )
