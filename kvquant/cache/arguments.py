"""From the arguments of PagedQuantCache to the shape of what it allocates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from kvquant.format import checks
from kvquant.format.layout import PAGE
from kvquant.format.sizes import CacheShape, LayerShape
from kvquant.ops import inputs

SCRATCH_SHARE = 16  # a budget's scratch has fewer workers where it would take more than this part of it
WORKSPACE_SHARE = 32  # the same for the tokens that are widened at once


class LayerRole(NamedTuple):
    """What a layer does besides its share of the cache's shape."""

    kv_source: int  # the entry of `CacheShape.layers` whose keys it reads
    owns_keys: bool  # or else they are an earlier layer's
    aligned: bool  # whether its window is a fixed chunk of positions
    q_heads: int | None


def _kv_sources(reads_from: Any, num_layers: int) -> tuple[int | None, ...]:
    kv_sources = checks.per_layer("reads_from", reads_from, num_layers, lambda x: x)
    for index, kv_source in enumerate(kv_sources):
        if kv_source is not None and (
            checks.whole("reads_from", kv_source, 0) >= index or kv_sources[kv_source] is not None
        ):
            raise ValueError(f"reads_from[{index}] must be an earlier layer with keys of its own, got {kv_source}")
    return kv_sources


def parse_layers(num_layers: Any, dtype: Any, **given: Any) -> tuple[CacheShape, list[LayerRole]]:
    """The smallest cache with these layers. `given` are the constructor's arguments that may differ by layer."""
    num_layers = checks.whole("num_layers", num_layers, 1, checks.MAX_LAYERS)
    inputs.check_dtype(dtype)
    kv_sources = _kv_sources(given.pop("reads_from"), num_layers)
    lists = {name: checks.per_layer(name, value, num_layers, lambda x: x) for name, value in given.items()}
    shapes: list[LayerShape] = []
    roles: list[LayerRole] = []
    for index, kv_source in enumerate(kv_sources):
        own = {name: values[index] for name, values in lists.items()}
        if kv_source is None:
            owner, aligned = len(shapes), own["attention_chunk"] is not None
            kv_heads = checks.whole("num_kv_heads", own["num_kv_heads"], 1, checks.MAX_HEADS)
            record = checks.parse_record(own["head_dim"], own["format"], dtype.itemsize)
            shapes.append(LayerShape(kv_heads, record, checks.parse_window(own["window"], own["attention_chunk"])))
        else:
            owner, aligned = roles[kv_source].kv_source, roles[kv_source].aligned
        q_heads, kv_heads = own["num_q_heads"], shapes[owner].kv_heads
        if given["num_q_heads"] is not None:
            q_heads = checks.whole("num_q_heads", q_heads, 1, checks.MAX_HEADS)
            if q_heads % kv_heads:
                raise ValueError(f"num_q_heads must be a multiple of num_kv_heads={kv_heads}, got {q_heads}")
        roles.append(LayerRole(owner, kv_source is None, aligned, q_heads))
    return CacheShape(tuple(shapes), max_tokens=1, max_seqs=1, max_context=None, element_bytes=dtype.itemsize), roles


def resized(shape: CacheShape, longest: int, tokens: Any, seqs: Any, context: Any, rollback: Any) -> CacheShape:
    """With the sizes that are not None. None may shrink, and the `longest` sequence must still fit."""

    def size(name: str, value: Any, limit: int) -> Any:
        old = getattr(shape, name)
        return old if value is None else checks.whole(name, value, old or max(1, longest), limit)

    return replace(
        shape,
        max_tokens=size("max_tokens", tokens, checks.MAX_TOKENS),
        max_seqs=size("max_seqs", seqs, checks.MAX_SEQS),
        max_context=size("max_context", context, checks.MAX_CONTEXT),
        max_rollback=size("max_rollback", rollback, checks.MAX_CONTEXT),
    )


def within_budget(shape: CacheShape, max_bytes: Any, scratch_floats: Callable[[CacheShape], int]) -> CacheShape:
    """With the most tokens that fit."""
    max_bytes = checks.whole("max_bytes", max_bytes)
    one, two = (4 * scratch_floats(replace(shape, max_workers=workers, max_workspace=0)) for workers in (1, 2))
    if two > one:
        shape = replace(shape, max_workers=max(1, max_bytes // SCRATCH_SHARE // (two - one)))
    page_bytes = replace(shape, max_workspace=PAGE).workspace_bytes()
    workspace = max(1, max_bytes // WORKSPACE_SHARE // page_bytes) * PAGE
    shape = replace(shape, max_workspace=min(shape.max_workspace, workspace))
    return shape.fitted(max_bytes, lambda x: x.storage_bytes() + x.plan_bytes() + 4 * scratch_floats(x))


def check_graph_step(graph_rows: Any, counts: list[int]) -> None:
    if len(counts) > checks.whole("graph_rows", graph_rows):
        raise ValueError(f"counts must have at most graph_rows={graph_rows} sequences, got {len(counts)}")
    if sum(counts) != len(counts):
        raise ValueError(f"counts must all be 1 when graph_rows is given, got {max(counts)}")
