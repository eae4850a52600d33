"""The layers of a transformers Cache that live in kvquant's pools."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from kvquant.format.checks import FormatSpec
from kvquant.hf.pool import BatchPool


def _no_dense_tensor(layer: Any, *value: Any) -> None:
    """transformers itself only sets them to None."""
    if not value or value[0] is not None:
        raise AttributeError("a kvquant layer keeps quantized pages, so it has no keys and values to read or replace")


class QuantLayer(CacheLayerMixin):
    """One layer of a pool. The cache updates, reorders and crops the pools."""

    is_croppable = True
    supports_early_init = False
    keys = values = property(_no_dense_tensor, _no_dense_tensor)
    last_reader: int  # of its keys

    def __init__(
        self, number: int, pool: BatchPool, format: FormatSpec, stock: Any, reads_from: QuantLayer | None = None
    ) -> None:
        """`number` is the layer's in the model. `stock` is transformers' own, in case no page can hold its keys."""
        CacheLayerMixin.__init__(self)
        self.number, self.pool, self.stock, self.reads_from = number, pool, stock, reads_from
        self.index: int = pool.add_layer(format, None if reads_from is None else reads_from.index)
        self.kv_source.last_reader = number
        self.is_sliding = pool.window is not None
        self.added = 0  # positions, in the pass under way

    @property
    def kv_source(self) -> QuantLayer:
        return self if self.reads_from is None else self.reads_from

    def unquantized(self) -> Any:
        return self.stock

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.is_initialized = True

    def _first_visible(self) -> int:
        return 0 if self.pool.window is None else max(0, self.pool.real.shape[1] - self.pool.window + 1)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raise RuntimeError("this cache must be passed to a call of the model that make_cache was given")

    def dense(self, new: tuple[Tensor, Tensor]) -> list[Tensor]:
        past = self.pool.past(self.index, self._first_visible(), new)
        return [torch.cat(parts, 2) for parts in zip(past, new, strict=True)]

    def get_seq_length(self) -> int:
        return self.pool.real.shape[1] + self.added

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.pool.real.shape[1] - self._first_visible() + query_length, self._first_visible()

    def get_max_length(self) -> int:
        return self.pool.window or self.pool.max_cache_len or -1

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        self.pool.allow_drafts()
        if hasattr(self.stock, "activate_past_recording"):
            self.stock.activate_past_recording(*args, **kwargs)


class HybridLayer(QuantLayer, LinearAttentionAndFullAttentionLayer):
    """Attention and a recurrent state side by side. Its own methods reset, reorder and crop only the state."""

    is_croppable = LinearAttentionLayer.is_croppable
    is_compileable = LinearAttentionLayer.is_compileable
    lazy_initialization = LinearAttentionLayer.lazy_initialization
    reset = LinearAttentionLayer.reset
    reorder_cache = LinearAttentionLayer.reorder_cache
    crop = LinearAttentionLayer.crop

    def __init__(self, number: int, pool: BatchPool, format: FormatSpec, stock: Any) -> None:
        QuantLayer.__init__(self, number, pool, format, stock)
        self._of_attention = {*vars(self), "_of_attention"}
        LinearAttentionLayer.__init__(self, number_of_states=stock.number_of_states)

    def unquantized(self) -> Any:
        vars(self.stock).update({name: value for name, value in vars(self).items() if name not in self._of_attention})
        return self.stock

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        QuantLayer.activate_past_recording(self, *args, **kwargs)
        LinearAttentionLayer.activate_past_recording(self, *args, **kwargs)
