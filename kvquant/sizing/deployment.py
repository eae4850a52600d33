"""Whether a model and its cache fit a card, and which lever would help."""

from __future__ import annotations

import itertools
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kvquant.sizing.architecture import Architecture
from kvquant.sizing.estimation import MAX_COUNT, estimate

DENSE = "16-bit"
GPU_MEBIBYTES = {  # the totals that nvidia-smi reports
    "a10g-24gb": 23_028,
    "l4-24gb": 23_034,
    "rtx4090-24gb": 24_564,
    "a100-40gb": 40_960,
    "l40s-48gb": 46_068,
    "a100-80gb": 81_920,
    "h100-80gb": 81_559,
    "h200-141gb": 143_771,
}
GQA_HEADS = 8  # for comparing a model that has no groups of its own


def parse_gpu(name: str) -> int:
    """A card's bytes, from its name or from a size such as 48GiB."""
    key = name.strip().lower()
    if size := re.fullmatch(r"([1-9]\d{0,5}(?:\.\d+)?) ?(gi?b)", key):
        return int(float(size[1]) * (2**30 if size[2] == "gib" else 10**9))
    matches = [card for card in GPU_MEBIBYTES if key in (card, card.split("-")[0])]
    if len(matches) != 1:
        raise ValueError(f"--gpu must be one of {', '.join(GPU_MEBIBYTES)} or a size such as 48GiB, got {name!r}")
    return GPU_MEBIBYTES[matches[0]] << 20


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
    def storable(self) -> list[str]:
        return [DENSE, *(self.formats if any(not layer.obstacle for layer in self.model.layers) else ())]

    def cache_bytes(self, format: str, **changes: Any) -> int:
        this = replace(self, **changes)
        result = estimate(this.model, this.context, this.batch, "int8" if format == DENSE else format, this.tp)
        return result.dense_bytes if format == DENSE or result.quantized_bytes is None else result.quantized_bytes

    def sizes(self, context: int) -> dict[str, int]:
        formula = estimate(self.model, context, self.batch, tp=self.tp).formula_bytes
        return {"formula": formula} | {name: self.cache_bytes(name, context=context) for name in self.storable}

    def fits(self, format: str, **changes: Any) -> bool:
        this = replace(self, **changes)
        return this.weights + this.cache_bytes(format) <= (self.usable_bytes or 0)

    def cards_needed(self, format: str) -> int | None:
        """The fewest tensor-parallel ranks that hold it, among those that divide the query heads."""
        heads = min(layer.q_heads for layer in self.model.layers)
        return next((tp for tp in range(1, heads + 1) if heads % tp == 0 and self.fits(format, tp=tp)), None)

    def fit(self, format: str) -> dict[str, Any]:
        result: dict[str, Any] = {"total_bytes": self.weights + self.cache_bytes(format)}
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
        tokens, heads = self.batch * self.context, max(x.q_heads for x in self.model.per_rank(self.tp).layers)
        fused = 2 * tokens * (4 * self.model.hidden_size + 3 * self.model.intermediate_size // self.tp)
        return {"fused": fused, "materialized": fused + 2 * tokens * heads * self.context}

    def levers(self, window: int, average: int) -> dict[str, dict[str, int]]:
        """The cache if one thing were different."""
        first = self.model.layers[0]
        groups = first.kv_heads if 1 < first.kv_heads < first.q_heads else min(GQA_HEADS, first.q_heads)

        def variant(kv_heads: int) -> Architecture:
            return self.model.with_layers(kv_heads=kv_heads, latent=None)

        windowed = tuple(replace(x, window=min(window, x.window or window)) for x in self.model.layers)
        changes: dict[str, dict[str, Any]] = {
            "as it is, reserved at the full context": {},
            f"paged, at an average of {average:,} tokens": {"context": average},
            f"sliding window of {window:,}": {"model": replace(self.model, layers=windowed)},
            f"MHA, {first.q_heads} KV heads": {"model": variant(first.q_heads)},
            f"GQA, {groups} KV heads": {"model": variant(groups)},
            "MQA, 1 KV head": {"model": variant(1)},
        }
        return {
            label: {name: self.cache_bytes(name, **change) for name in self.storable}
            for label, change in changes.items()
        }
