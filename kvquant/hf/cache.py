"""The transformers Cache whose attention layers live in kvquant's pools."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from kvquant.cache.memory import MemoryReport
from kvquant.format import checks
from kvquant.hf.deferred import Deferred
from kvquant.hf.pool import BatchPool
from kvquant.ops import inputs


class Observer(Protocol):
    """Sees a cache's traffic, in order to measure it."""

    def updated(self, k: Tensor, v: Tensor, layer_idx: int) -> None: ...

    def attended(self, module: Any, q: Tensor, mask: Tensor | None, out: Tensor, kwargs: dict[str, Any]) -> None: ...


class QuantLayer(CacheLayerMixin):
    """Holds a forward pass's keys and values until attention takes them. The cache reorders and crops the pools."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, pool: BatchPool, index: int, stock: Any) -> None:
        super().__init__()
        self.pool, self.index, self.stock = pool, index, stock
        self.is_sliding = pool.window is not None
        self.new: tuple[Tensor, Tensor] | None = None
        self.added = 0  # positions given to `update` in the forward pass under way
        self.served = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.is_initialized = True

    def _first_visible(self) -> int:
        return 0 if self.pool.window is None else max(0, self.pool.real.shape[1] - self.pool.window + 1)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        batch, heads, tokens, head_dim = key_states.shape
        if self.added:
            raise NotImplementedError("kvquant cannot serve a model that updates a layer twice in one forward pass")
        if self.pool.rows and batch != len(self.pool.rows):
            raise ValueError(
                f"the batch must have the cache's {len(self.pool.rows)} rows, got {batch}: use a new cache"
            )
        self.lazy_initialization(key_states, value_states)
        shape = batch, heads, self.get_mask_sizes(tokens)[0], head_dim
        self.new, self.added = (key_states, value_states), tokens
        both: list[Tensor] = []

        def dense(which: int) -> Tensor:
            if not both:
                both.extend(self._dense())  # reading a page gives keys and values together
            return both[which]

        return (
            Deferred((self, 0), lambda: dense(0), shape, key_states.dtype, key_states.device),
            Deferred((self, 1), lambda: dense(1), shape, value_states.dtype, value_states.device),
        )

    def _dense(self) -> list[Tensor]:
        if self.new is None:
            raise NotImplementedError("kvquant cannot serve a model that uses a layer's keys again after its attention")
        past = self.pool.past(self.index, self._first_visible(), self.new)
        return [torch.cat(parts, 2) for parts in zip(past, self.new, strict=True)]

    def get_seq_length(self) -> int:
        return self.pool.real.shape[1] + self.added

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.pool.real.shape[1] - self._first_visible() + query_length, self._first_visible()

    def get_max_length(self) -> int:
        return self.pool.window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.pool.allow_drafts()
        if hasattr(self.stock, "activate_past_recording"):
            self.stock.activate_past_recording(**kwargs)


class QuantCache(Cache):
    """What `make_cache` returns. `fused_calls` and `dense_calls` count the quantized layers' attention calls."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(layers=layers)
        self.fused_calls = self.dense_calls = 0
        self.running = False
        self.updated: QuantLayer | None = None  # the layer whose keys the next attention call is about
        self.observer: Observer | None = None
        self._warned = self._spoiled = False

    @property
    def _quantized(self) -> list[QuantLayer]:
        return [layer for layer in self.layers if isinstance(layer, QuantLayer)]

    @property
    def _stock(self) -> list[Any]:
        return [layer for layer in self.layers if not isinstance(layer, QuantLayer)]

    @property
    def pools(self) -> list[BatchPool]:
        return list(dict.fromkeys(layer.pool for layer in self._quantized))

    def warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"kvquant: {message}", stacklevel=3)

    def memory(self) -> MemoryReport:
        """The quantized layers over all devices, and the keys and values of any attention layer left as it was."""
        total = sum((pool.cache.memory() for pool in self.pools if pool.cache is not None), MemoryReport())
        for layer in self._stock:
            for x in getattr(layer, "keys", None), getattr(layer, "values", None):
                if x is not None and x.numel():
                    held, dense = x.untyped_storage().nbytes(), 2 * x[..., 0, :].numel() * layer.get_seq_length()
                    total += MemoryReport(held, held, dense, 2 * x.numel(), recent_bytes=held)
        return total

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx]
        if isinstance(layer, QuantLayer):
            if not self.running:
                raise RuntimeError("this cache must be passed to a call of the model that make_cache was given")
            if layer.pool.cache is None and not _storable(key_states, value_states):
                self._unquantize(layer.pool, key_states, value_states)
        layer = self.layers[layer_idx]
        self.updated = layer if isinstance(layer, QuantLayer) else None
        if self.observer is not None and self.updated is not None:
            self.observer.updated(key_states, value_states, layer_idx)
        return layer.update(key_states, value_states, *args, **kwargs)

    def _unquantize(self, pool: BatchPool, k: Tensor, v: Tensor) -> None:
        self.warn(
            f"layers with {v.dtype} keys {list(k.shape)} and values {list(v.shape)} fit no page and stay unquantized"
        )
        self.layers[:] = [
            layer.stock if isinstance(layer, QuantLayer) and layer.pool is pool else layer for layer in self.layers
        ]

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        if self._spoiled:
            raise RuntimeError("a forward pass failed between this cache's layers: call reset(), or use a new cache")
        self.running = True
        try:
            yield
        finally:
            whole = self._end_pass()
        if not whole:
            raise NotImplementedError(
                "kvquant cannot serve this model: some of its layers bypass the cache or attention"
            )

    def _end_pass(self) -> bool:
        """A pass that stopped short is undone if no pool has finished it. Otherwise the cache refuses further use."""
        layers, pools = self._quantized, self.pools
        whole = all(layer.served for layer in layers)
        if not whole:
            undone = [pool.step is None or pool.paged.abort_step() for pool in pools]
            self._spoiled = not all(undone) or bool(self._stock)
        for pool in pools:
            pool.end(keep=whole)
            if not whole and not pool.real.size:
                pool.reset()
        for layer in layers:
            layer.new, layer.added, layer.served = None, 0, False
        self.running, self.updated = False, None
        return whole

    def batch_select_indices(self, indices: Tensor) -> None:
        for layer in self._stock:
            layer.batch_select_indices(indices)
        self._select(indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for layer in self._stock:
            layer.reorder_cache(beam_idx)
        self._select(beam_idx)

    def _select(self, indices: Tensor) -> None:
        on_host = torch.as_tensor(indices).cpu()
        for pool in self.pools:
            if pool.rows:
                pool.select(torch.arange(len(pool.rows), device="cpu")[on_host].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        for layer in self._stock:
            layer.batch_repeat_interleave(repeats)
        for pool in self.pools:
            pool.select([row for row in range(len(pool.rows)) for _ in range(repeats)])

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """A negative number removes tokens, 0 removes none, and a positive one is the length to keep."""
        number = int(tokens_to_remove)
        kept = {pool: number if number > 0 else max(0, pool.real.shape[1] + number) for pool in self.pools if number}
        for pool, positions in kept.items():
            pool.kept_by_crop(positions)
        for layer in self._stock:
            layer.crop(number)
        for pool, positions in kept.items():
            pool.crop(positions)

    def reset(self) -> None:
        for part in *self._stock, *self.pools:
            part.reset()
        self._spoiled = False

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        raise NotImplementedError("a kvquant cache does not offload layers")


def _storable(k: Tensor, v: Tensor) -> bool:
    return k.shape == v.shape and v.dtype in inputs.DTYPES and checks.storable_head_dim(k.shape[-1])
