"""From the arguments of PagedQuantCache to the shape of what it allocates."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvquant.cache.scratch import Scratch
from kvquant.format import checks
from kvquant.format.layout import PAGE
from kvquant.format.sizes import CacheShape, LayerShape
from kvquant.ops import inputs

_LIMITS = {
    "max_tokens": checks.MAX_TOKENS,
    "max_seqs": checks.MAX_SEQS,
    "max_context": checks.MAX_CONTEXT,
    "max_rollback": checks.MAX_CONTEXT,
}
SCRATCH_SHARE = 16  # a budget's scratch has fewer workers where it would take more than this part of it
WORKSPACE_SHARE = 32  # the same for the tokens that are widened at once


def parse_shape(
    num_layers: Any, num_kv_heads: Any, head_dim: Any, format: Any, num_q_heads: Any, window: Any, dtype: Any
) -> CacheShape:
    """The smallest cache with these layers."""
    num_layers = checks.whole("num_layers", num_layers, 1, checks.MAX_LAYERS)
    num_kv_heads = checks.whole("num_kv_heads", num_kv_heads, 1, checks.MAX_HEADS)
    records = checks.per_layer("format", format, num_layers, lambda spec: checks.parse_record(head_dim, spec))
    windows = checks.per_layer("window", window, num_layers, checks.parse_window)
    if num_q_heads is not None and checks.whole("num_q_heads", num_q_heads, 1, checks.MAX_HEADS) % num_kv_heads:
        raise ValueError(f"num_q_heads must be a multiple of num_kv_heads={num_kv_heads}, got {num_q_heads}")
    inputs.check_dtype(dtype)
    layers = tuple(LayerShape(num_kv_heads, *layer) for layer in zip(records, windows, strict=True))
    return CacheShape(layers, max_tokens=1, max_seqs=1, max_context=None, element_bytes=dtype.itemsize)


def resized(shape: CacheShape, longest: int, **sizes: Any) -> CacheShape:
    """With those of `sizes` that are not None. None may shrink, and the `longest` sequence must still fit."""
    changes: dict[str, Any] = {
        name: checks.whole(name, value, getattr(shape, name) or max(1, longest), _LIMITS[name])
        for name, value in sizes.items()
        if value is not None
    }
    return replace(shape, **changes)


def within_budget(shape: CacheShape, max_bytes: Any, scratch: Scratch) -> CacheShape:
    """With the most tokens that fit."""
    max_bytes = checks.whole("max_bytes", max_bytes)
    one, two = (4 * scratch.partial_floats(replace(shape, max_workers=workers)) for workers in (1, 2))
    if two > one:
        shape = replace(shape, max_workers=max(1, max_bytes // SCRATCH_SHARE // (two - one)))
    page_bytes = replace(shape, max_workspace=PAGE).workspace_bytes()
    workspace = max(1, max_bytes // WORKSPACE_SHARE // page_bytes) * PAGE
    shape = replace(shape, max_workspace=min(shape.max_workspace, workspace))
    return shape.fitted(max_bytes, lambda x: x.storage_bytes() + x.plan_bytes() + 4 * scratch.floats(x))


def check_graph_step(graph_rows: Any, counts: list[int]) -> None:
    if len(counts) > checks.whole("graph_rows", graph_rows):
        raise ValueError(f"counts must have at most graph_rows={graph_rows} sequences, got {len(counts)}")
    if sum(counts) != len(counts):
        raise ValueError(f"counts must all be 1 when graph_rows is given, got {max(counts)}")
