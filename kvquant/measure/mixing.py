"""Choosing each layer's format so that the error is least within a number of bits."""

from __future__ import annotations

import math
from collections.abc import Mapping

from kvquant.measure.sensitivity import Cost

CHOICES = "int4", "int8/int4", "int4/int8", "int8"  # FP8 is INT8's size and less exact


def best_mix(costs: Mapping[int, Mapping[str, Cost]], bits: float) -> dict[int, str]:
    """The exact minimum of the summed KL, with at most `bits` per element in the mean of the layers' full pages."""
    if not all(math.isfinite(cost.kl) for layer in costs.values() for cost in layer.values()):
        raise ValueError("the model's attention or its gradient is not finite in this dtype: pass --dtype float32")
    elements = sum(next(iter(layer.values())).page_elements for layer in costs.values())
    best: dict[int, tuple[float, tuple[str, ...]]] = {0: (0.0, ())}  # by the bytes that the layers so far take
    for layer in costs.values():
        longer: dict[int, tuple[float, tuple[str, ...]]] = {}
        for size, (kl, names) in best.items():
            for name, cost in layer.items():
                mix = kl + cost.kl, (*names, name)
                longer[size + cost.page_bytes] = min(mix, longer.get(size + cost.page_bytes, mix))
        best = longer
    within = [mix for size, mix in best.items() if 8 * size <= bits * elements]
    if not within:
        raise ValueError(f"--bits must be at least this model's {8 * min(best) / elements:g} at INT4, got {bits:g}")
    return dict(zip(costs, min(within)[1], strict=True))
