"""Attention steps to time and to check: kvquant's, and dense SDPA's for comparison."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from kvquant import ops
from kvquant.cache.paged import PagedQuantCache
from kvquant.cache.saved import SavedSequence
from kvquant.format import checks
from kvquant.format.layout import PAGE, ROLLBACK, SHORT_STEP
from kvquant.format.sizes import dense_bytes
from kvquant.kernels.planning import paged_count
from kvquant.measure.timing import Workload, measure

# Each call reads data of its own until a run has read this much, as a model's layers do, so that no cache holds it.
ROTATED_BYTES = 256 << 20
MAX_COPIES = 1024
# On a GPU a run should also last about as long as a model's step, so that the host stays ahead as it would there.
GPU_COPIES, GPU_BYTES = 128, 4 << 30
SDPA_WAYS = "enable_gqa", "heads as rows", "heads as padded rows"
PADDED_ROWS = 4  # with fewer, a CPU's BLAS can take a route that is twice as slow


def copies_for(size: int, device: torch.device) -> int:
    copies = min(MAX_COPIES, -(-ROTATED_BYTES // size))
    if device.type != "cuda":
        return copies
    room = min(GPU_BYTES, torch.cuda.get_device_properties(device).total_memory // 8)
    return max(copies, min(GPU_COPIES, -(-room // size)))


@dataclass(frozen=True)
class Problem:
    """`lengths` count the step's own `tokens`. Sequences share one Gaussian context, each in memory of its own."""

    lengths: tuple[int, ...]
    q_heads: int
    kv_heads: int
    head_dim: int
    device: torch.device
    tokens: int = 1
    cold: bool = True  # whether to rotate through more memory than the processor's caches hold

    def copies(self, size: int) -> int:
        """How many copies of `size` bytes to rotate through."""
        return copies_for(size, self.device) if self.cold else 1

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


def _saved(cache: PagedQuantCache, tokens: Tensor) -> SavedSequence:
    """A sequence of these keys and values. They are quantized once, and every layer gets the bytes."""
    _, length, heads, head_dim = tokens.shape
    where: dict[str, Any] = {"device": cache.device, "backend": cache.backend}
    single = PagedQuantCache(1, heads, head_dim, cache.layers[0].format, max_tokens=length + 1, **where)
    seq = single.add_sequence()
    if length:
        single.begin_step({seq: length})
        single.layers[0].store(*tokens)
    one, count = single.offload(seq), len(cache.layers)
    layout = one.layout | {"num_layers": count, "format": one.layout["format"] * count, "window": [None] * count}
    return replace(one, layout=layout, pages=[*one.pages] * count, recent=[*one.recent] * count)


def kvquant_step(problem: Problem, format: str, backend: str | None = None) -> tuple[Workload, float]:
    """A whole step of the real cache, and its error. Decoding runs from 32 tokens before `lengths` to 32 after."""
    batch, tokens = len(problem.lengths), problem.tokens
    page_bytes = problem.kv_heads * checks.parse_record(problem.head_dim, format).size
    ring_bytes = dense_bytes(1, problem.kv_heads, problem.head_dim, PAGE)  # the part of it that a step reads
    cache = PagedQuantCache(
        problem.copies(sum(problem.lengths) * page_bytes // PAGE + batch * ring_bytes),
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
    contexts = {length: _saved(cache, problem.context[:, : length - tokens]) for length in set(problem.lengths)}
    past = {cache.restore(contexts[length]): length - tokens for length in problem.lengths}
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
        storages, plan = [layer.storage for layer in cache.layers], cache.layers[0].plan

        def repeat() -> None:
            for call in calls:
                call(defer_pages=True)
            if plan.fills_pages:
                ops.write_pages(storages, plan, backend=cache.backend)

        workload = Workload(repeat, len(calls), bytes_read, graphed=tokens <= SHORT_STEP)
        return workload, problem.error(torch.as_tensor(calls[0]()))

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
    # In 64 steps every sequence fills one page, as it would in use.
    return Workload(run, len(cache.layers), bytes_read, begin, rewind, steps=PAGE), problem.error(run()[0])


def _dense_caches(problem: Problem) -> list[Tensor]:
    """Copies of [2, batch, KV heads, length, head_dim]."""
    if len(set(problem.lengths)) > 1:
        raise NotImplementedError("dense SDPA takes even batches")
    one = problem.context.transpose(1, 2)[:, None].expand(-1, len(problem.lengths), -1, -1, -1)
    return [one.clone(memory_format=torch.contiguous_format) for _ in range(problem.copies(problem.dense_bytes))]


@lru_cache(maxsize=1)
def causal_rows(tokens: int, group: int, length: int, device: torch.device) -> Tensor:
    """The mask for a group's heads as rows. A model would build it once for all layers."""
    hidden = torch.full((tokens, length), -torch.inf, dtype=torch.bfloat16, device=device)
    return hidden.triu(length - tokens + 1).repeat(group, 1)


def attend_densely(q: Tensor, k: Tensor, v: Tensor, way: str) -> Tensor:
    """SDPA in one of SDPA_WAYS for q [batch, heads, tokens, head_dim]. The result reshapes to the packed rows."""
    batch, _, tokens, head_dim = q.shape
    if way == "enable_gqa":
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(tokens, k.shape[2]) if tokens > 1 else None
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
    rows = q.reshape(batch, k.shape[1], -1, head_dim)
    count = rows.shape[2]
    if tokens > 1:
        hidden = causal_rows(tokens, count // tokens, k.shape[2], q.device)
        return scaled_dot_product_attention(rows, k, v, hidden).reshape(q.shape).transpose(1, 2)
    if way == "heads as rows" or count >= PADDED_ROWS:
        return scaled_dot_product_attention(rows, k, v)
    return scaled_dot_product_attention(pad(rows, (0, 0, 0, PADDED_ROWS - count)), k, v)[:, :, :count]


def sdpa_step(problem: Problem, way: str, caches: list[Tensor] | None = None) -> tuple[Workload, float]:
    """Append and attend on a dense bf16 cache that was allocated beforehand."""
    caches = caches or _dense_caches(problem)
    q, k, v = (x.unflatten(0, (-1, problem.tokens)).transpose(1, 2) for x in problem.inputs)
    new = torch.stack([k, v])

    def step(cache: Tensor) -> Tensor:
        cache[:, :, :, -problem.tokens :] = new
        return attend_densely(q, cache[0], cache[1], way)

    workload = Workload(lambda: [step(cache) for cache in caches], len(caches), problem.dense_bytes)
    return workload, problem.error(step(caches[0]))


def fastest_sdpa_step(problem: Problem) -> tuple[Workload, float, str]:
    """The step in whichever way is fastest here, its error, and the way."""
    caches = _dense_caches(problem)
    pads = problem.tokens == 1 and problem.q_heads < PADDED_ROWS * problem.kv_heads
    ways = SDPA_WAYS if pads else SDPA_WAYS[:2]
    steps = {way: sdpa_step(problem, way, caches) for way in ways}
    best = min(ways, key=lambda way: measure(steps[way][0], problem.device, steps=1, samples=3).low)
    return *steps[best], best
