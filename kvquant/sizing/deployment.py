"""Whether a model and its cache fit a card, and which lever would help."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from kvquant.model.architecture import Architecture
from kvquant.sizing.estimation import MAX_COUNT, estimate

DENSE = "16-bit"
GQA_HEADS = 8  # for comparing a model that has no groups of its own


@lru_cache(maxsize=16)
def _one_rank(model: Architecture, tp: int) -> Architecture:
    """The searches below size one rank hundreds of times, and splitting the layers is most of that work."""
    return model.per_rank(tp)


def _largest(fits: Callable[[int], bool]) -> int | None:
    """The largest count that fits, or None if memory sets no limit."""
    if fits(MAX_COUNT):
        return None
    limit = next(16**power for power in itertools.count(1) if not fits(16**power))
    return bisect_right(range(1, limit), False, key=lambda n: not fits(n))


@dataclass(frozen=True)
class Deployment:
    """Figures are bytes per GPU. A format is one of the cache's, or DENSE."""

    model: Architecture
    context: int
    batch: int
    tp: int
    formats: tuple[str, ...]
    weight_bytes: int | None  # of the whole model
    usable_bytes: int | None  # of one card

    @property
    def weights(self) -> int:
        return (self.weight_bytes or 0) // self.tp

    @property
    def state_bytes(self) -> int:
        """The whole batch's recurrent state."""
        return self.batch * _one_rank(self.model, self.tp).state_bytes

    @property
    def storable(self) -> list[str]:
        return [DENSE, *(self.formats if any(not layer.obstacle for layer in self.model.layers) else ())]

    def cache_bytes(self, format: str, **changes: Any) -> int:
        this = replace(self, **changes)
        rank = _one_rank(this.model, this.tp)
        if format == DENSE:
            return this.batch * rank.dense_bytes(this.context)
        result = estimate(rank, this.context, this.batch, format)
        return result.dense_bytes if result.quantized_bytes is None else result.quantized_bytes

    def sizes(self, context: int) -> dict[str, int]:
        formula = estimate(self.model, context, self.batch, tp=self.tp).formula_bytes
        return {"formula": formula} | {name: self.cache_bytes(name, context=context) for name in self.storable}

    def total_bytes(self, format: str) -> int:
        return self.weights + self.state_bytes + self.cache_bytes(format)

    def fits(self, format: str, **changes: Any) -> bool:
        return replace(self, **changes).total_bytes(format) <= (self.usable_bytes or 0)

    def cards_needed(self, format: str) -> int | None:
        """The fewest tensor-parallel ranks that hold it, among those that the heads can be split over."""
        return next((tp for tp in self.model.rank_counts() if self.fits(format, tp=tp)), None)

    def fit(self, format: str) -> dict[str, Any]:
        result: dict[str, Any] = {"total_bytes": self.total_bytes(format)}
        if self.weight_bytes is not None:
            below = _largest(lambda n: self.cache_bytes(format, context=n) <= self.weights)
            result["passes_weights_at"] = None if below is None else below + 1
        if self.usable_bytes is not None:
            result["fits"] = self.fits(format)
            result["largest_batch"] = _largest(lambda n: self.fits(format, batch=n))
            result["largest_context"] = _largest(lambda n: self.fits(format, context=n))
            result["cards_needed"] = self.cards_needed(format)
        return result

    def prefill_peak(self) -> dict[str, int]:
        """A rough count of one layer's 16-bit activations, if the whole batch is prefilled at once."""
        tokens, heads = self.batch * self.context, max(x.q_heads for x in _one_rank(self.model, self.tp).layers)
        fused = 2 * tokens * (4 * self.model.hidden_size + 3 * self.model.intermediate_size // self.tp)
        return {"fused": fused, "materialized": fused + 2 * tokens * heads * self.context}

    def levers(self, window: int, average: int) -> dict[str, dict[str, int]]:
        """The cache if one thing were different."""
        first = self.model.layers[0]
        groups = first.kv_heads if 1 < first.kv_heads < first.q_heads else min(GQA_HEADS, first.q_heads)

        # The variants start from one rank, since their made-up heads need not split evenly.
        ranked = _one_rank(self.model, self.tp)

        def variant(kv_heads: int) -> Architecture:
            return ranked.with_layers(kv_heads=-(-kv_heads // self.tp), latent=None)

        windowed = tuple(replace(x, window=min(window, x.window or window)) for x in self.model.layers)
        changes: dict[str, dict[str, Any]] = {
            "as it is, reserved at the full context": {},
            f"paged, at an average of {average:,} tokens": {"context": average},
            f"sliding window of {window:,}": {"model": replace(self.model, layers=windowed)},
            f"MHA, {first.q_heads} KV heads": {"model": variant(first.q_heads), "tp": 1},
            f"GQA, {groups} KV heads": {"model": variant(groups), "tp": 1},
            "MQA, 1 KV head": {"model": variant(1), "tp": 1},
        }
        return {
            label: {name: self.cache_bytes(name, **change) for name in self.storable}
            for label, change in changes.items()
        }
