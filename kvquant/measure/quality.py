"""How far a cache moves a model's predictions, from running it beside an unquantized cache."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvquant.cache.memory import MemoryReport
from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.hf import QuantCache, attention, make_cache
from kvquant.measure.models import logits_of

CONTROL = "unquantized"
PLAIN = "bf16"
BATCH = 4  # windows run together
BLOCK = 64  # neighbouring positions are correlated, so the standard error is taken over blocks of them

CacheFactory = Callable[[], Any]


@dataclass(frozen=True)
class Quality:
    name: str
    kl: float  # mean KL(unquantized || this cache), in nats
    kl_error: float | None  # its standard error, given two blocks or more
    top1: float  # share of positions with the same most likely token
    perplexity_ratio: float
    bits_per_element: float | None  # all that the sequences hold at the end, with recent tokens at 16 bits
    page_bits: float | None  # the same within full pages, which long contexts approach
    layer_errors: dict[int, float]  # relative error of each layer's attention, given the same inputs


class LayerErrors:
    """Shadows a kvquant cache with an exact one, and compares each attention call with the model's own."""

    def __init__(self, config: Any) -> None:
        self._exact = DynamicCache(config=config)
        self.scoring = False
        self.squares: dict[int, Any] = defaultdict(float)  # per layer: those of the error and of the output

    def updated(self, k: Tensor, v: Tensor, layer_idx: int) -> None:
        self._layer, self._both = layer_idx, self._exact.update(k, v, layer_idx)

    def attended(self, call: attention.Call, out: Tensor) -> Tensor:
        if self.scoring:
            k, v = self._both
            want = attention.dense(call._replace(k=k, v=v, eager=False))[0].float()
            self.squares[self._layer] += torch.stack([(out - want).square().sum(), want.square().sum()])
        return out


class _RoundedCache(DynamicCache):
    """A plain cache of bf16 numbers, whatever the model's dtype."""

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(k.bfloat16().to(k.dtype), v.bfloat16().to(v.dtype), *args, **kwargs)


def kvquant_caches(
    model: Any, formats: Iterable[str] | Mapping[str, Any], by_layer: bool = False, backend: str | None = None
) -> dict[str, CacheFactory]:
    """A maker of caches for each format, or for each name and its format. CONTROL and PLAIN may stand among them."""

    def make(name: str) -> Any:
        if name == CONTROL:
            return DynamicCache(config=model.config)
        if name == PLAIN:
            return _RoundedCache(config=model.config)
        cache = make_cache(model, formats[name] if isinstance(formats, Mapping) else name, backend=backend)
        cache.observer = LayerErrors(model.config) if by_layer else None
        return cache

    return {name: partial(make, name) for name in formats}


def step_edges(first: int, tokens: int, stepwise: bool) -> list[int]:
    """Where each forward pass starts and ends. Position `first` is the first one decoded.

    The pages that a step reads quantized change only when the length reaches 32 past a multiple of
    64. So one step from there to the next such length sees just what its tokens would see one by one.
    """
    later = (n for n in range(first + 1, tokens) if stepwise or n % PAGE == ROLLBACK)
    return [0, first, *later, tokens]


def score(base: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """[3, batch, positions]: the KL, agreement on the top token, and the rise in the next token's loss."""
    gap = base - logits.float().log_softmax(-1)
    rise = gap[:, : targets.shape[1]].gather(-1, targets[..., None])[..., 0]
    agree = (base.argmax(-1) == (base - gap).argmax(-1)).float()
    last = gap.shape[1] - rise.shape[1]  # the window's last position has no next token
    return torch.stack([(base.exp() * gap).sum(-1), agree, torch.nn.functional.pad(rise, (0, last))]).cpu()


def _bits_in_a_16_bit_model(memory: MemoryReport, dtype: torch.dtype) -> float:
    """A model is measured in fp32 for the sake of a clean baseline, but nobody serves it so."""
    pages = memory.codes_bytes + memory.scales_bytes + memory.slack_bytes
    unquantized = (memory.used_bytes - pages) * 2 / dtype.itemsize
    return 16 * (pages + unquantized) / memory.windowed_dense_bytes


def summarize(name: str, scores: Tensor, cache: Any, observers: list[LayerErrors], dtype: torch.dtype) -> Quality:
    kl, agree, rise = scores.double()
    blocks = torch.cat([block.mean(1) for block in kl.split(BLOCK, 1)])
    squares = {
        layer: torch.stack([o.squares[layer] for o in observers]).sum(0) for o in observers[:1] for layer in o.squares
    }
    bits = page_bits = 16.0 if name == CONTROL else None
    if isinstance(cache, QuantCache):
        records = [
            layer.storage.record for pool in cache.pools for layer in pool.paged.layers if layer.member.owns_keys
        ]
        if not records:
            raise NotImplementedError("kvquant can quantize none of this model's layers")
        bits = _bits_in_a_16_bit_model(cache.memory(), dtype)
        page_bits = 8 * sum(x.size for x in records) / sum(x.elements for x in records)
    return Quality(
        name,
        max(float(kl.mean()), 0.0),
        float(blocks.std()) / math.sqrt(len(blocks)) if len(blocks) > 1 else None,
        float(agree.mean()),
        float(rise[:, :-1].mean().exp()),
        bits,
        page_bits,
        {layer: float((pair[0] / pair[1]).sqrt()) for layer, pair in squares.items()},
    )


@torch.inference_mode()
def compare(
    model: Any,
    windows: Tensor,
    factories: Mapping[str, CacheFactory],
    *,
    first: int = 256,
    stepwise: bool = False,
    advance: Callable[[float], object] = lambda share: None,
) -> list[Quality]:
    """Score the positions of `windows` [count, tokens] from `first` on. `advance` is told each share of the work."""
    if not 0 < first < windows.shape[1] - 1:
        raise ValueError(f"windows must have more than {first + 1} tokens, got {windows.shape[1]}")
    scores: dict[str, list[Tensor]] = defaultdict(list)
    observers: dict[str, list[LayerErrors]] = defaultdict(list)
    for batch in windows.to(model.device).split(BATCH):
        exact, caches = DynamicCache(config=model.config), {name: make() for name, make in factories.items()}
        pieces: dict[str, list[Tensor]] = defaultdict(list)
        for start, end in pairwise(step_edges(first, batch.shape[1], stepwise)):
            ids, keep = batch[:, start:end], 0 if start else 1
            base = logits_of(model, ids, exact, keep).float().log_softmax(-1)
            for name, cache in caches.items():
                logits = logits_of(model, ids, cache, keep)
                if start:
                    pieces[name].append(score(base, logits, batch[:, start + 1 : end + 1]))
                elif observer := getattr(cache, "observer", None):
                    observer.scoring = True
                    observers[name].append(observer)
                advance(len(batch) * (end - start) / windows.numel() / len(caches))
        for name in caches:
            scores[name].append(torch.cat(pieces[name], 2))
    return [
        summarize(name, torch.cat(scores[name], 1), caches[name], observers[name], model.dtype) for name in factories
    ]
