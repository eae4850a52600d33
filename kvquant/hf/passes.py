"""One forward pass over a cache. It alone knows how far the pass has come, and either keeps all of it or none."""

from __future__ import annotations

import torch
from torch import Tensor

from kvquant.hf.layers import QuantLayer
from kvquant.hf.lazy import LazyTensor
from kvquant.hf.pool import BatchPool, PoolPass


class ForwardPass:
    def __init__(self, pools: list[BatchPool], compiled: bool = False) -> None:
        """Compiled code cannot undo a pass that fails, so the cache's next call does."""
        self._pools, self.compiled = pools, compiled
        self.new: dict[QuantLayer, tuple[Tensor, Tensor]] = {}  # keys and values that attention has not yet taken
        self._lenders_queries: dict[QuantLayer, Tensor] = {}
        self.updated: QuantLayer | None = None  # the layer whose keys the next attention call is about
        self.served = self.dense_calls = 0
        for pool in pools:
            pool.current = PoolPass()

    def update(self, layer: QuantLayer, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Hold the new keys and values. What it returns stands for all of the layer's."""
        batch, heads, tokens, head_dim = k.shape
        pool = layer.pool
        if layer.index in pool.current.added:
            raise NotImplementedError("kvquant cannot serve a model that updates a layer twice in one forward pass")
        if pool.rows and batch != len(pool.rows):
            raise ValueError(f"the batch must have the cache's {len(pool.rows)} rows, got {batch}: use a new cache")
        shape = batch, heads, layer.get_mask_sizes(tokens)[0], head_dim
        self.new[layer], self.updated, pool.current.added[layer.index] = (k, v), layer, tokens
        both: list[Tensor] = []

        def dense(which: int) -> Tensor:
            if not both:  # reading a page gives keys and values together
                if layer not in self.new:
                    raise NotImplementedError(
                        "kvquant cannot serve a model that uses a layer's keys again after its attention"
                    )
                both.extend(layer.dense(self.new[layer]))
            return both[which]

        return (
            LazyTensor((layer, 0), lambda: dense(0), shape, k.dtype, k.device),
            LazyTensor((layer, 1), lambda: dense(1), shape, v.dtype, v.device),
        )

    def all_queries(self, layer: QuantLayer, q: Tensor) -> Tensor:
        """A layer that reads another's keys may have queries for only the last tokens, but a step needs them all.

        That other layer's fill the gap, so that its pages are still rounded for real queries.
        """
        if layer.kv_source is None:
            if layer.last_reader != layer.number:
                self._lenders_queries[layer] = q
            return q
        lenders = self._lenders_queries[layer.kv_source]
        missing = lenders.shape[2] - q.shape[2]
        return torch.cat([lenders[:, :, :missing].to(q), q], 2) if missing else q

    def attended(self, layer: QuantLayer) -> None:
        if layer.owner.last_reader == layer.number:
            del self.new[layer.owner]
            self._lenders_queries.pop(layer.owner, None)
        self.updated = None
        self.served += 1

    def keep(self) -> None:
        for pool in self._pools:
            pool.keep()

    def undo(self) -> None:
        self.new.clear()
        for pool in self._pools:
            pool.undo()
