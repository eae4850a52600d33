"""The transformers Cache whose attention layers live in kvquant's pools."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from kvquant.cache.memory import MemoryReport
from kvquant.format import checks
from kvquant.hf.passes import ForwardPass
from kvquant.hf.pool import BatchPool
from kvquant.ops import inputs


class Observer(Protocol):
    """Sees a cache's traffic, in order to measure it. The model goes on with what `attended` returns."""

    def updated(self, k: Tensor, v: Tensor, layer_idx: int) -> None: ...

    def attended(self, module: Any, q: Tensor, mask: Tensor | None, out: Tensor, kwargs: dict[str, Any]) -> Tensor: ...


class QuantLayer(CacheLayerMixin):
    """One layer of a pool. The cache updates, reorders and crops the pools."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, pool: BatchPool, index: int, stock: Any) -> None:
        super().__init__()
        self.pool, self.index, self.stock = pool, index, stock
        self.is_sliding = pool.window is not None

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
        return self.pool.real.shape[1] + self.pool.current.added.get(self.index, 0)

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
        self.current: ForwardPass | None = None
        self.observer: Observer | None = None
        self._warned = False
        self._unsound = False  # set while the pools and layers are changed, so that it stays set if that stops short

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
        layer, current = self.layers[layer_idx], self.current
        if current is None:
            return layer.update(key_states, value_states, *args, **kwargs)
        if isinstance(layer, QuantLayer) and layer.pool.cache is None and not _storable(key_states, value_states):
            self._unquantize(layer.pool, key_states, value_states)
            layer = self.layers[layer_idx]
        if not isinstance(layer, QuantLayer):
            current.updated = None
            return layer.update(key_states, value_states, *args, **kwargs)
        if self.observer is not None:
            self.observer.updated(key_states, value_states, layer_idx)
        layer.is_initialized = True
        return current.update(layer, key_states, value_states)

    def _unquantize(self, pool: BatchPool, k: Tensor, v: Tensor) -> None:
        self.warn(
            f"layers with {v.dtype} keys {list(k.shape)} and values {list(v.shape)} fit no page and stay unquantized"
        )
        self.layers[:] = [
            layer.stock if isinstance(layer, QuantLayer) and layer.pool is pool else layer for layer in self.layers
        ]

    def _require_sound(self) -> None:
        if self._unsound:
            raise RuntimeError(
                "a call that changes this cache failed part of the way, or is still running in another thread:"
                " call reset(), or use a new cache"
            )

    def run_pass(self, forward: Callable[[], Any]) -> Any:
        """A pass that fails anywhere is undone. transformers' own layers cannot be, so with those the cache refuses."""
        self._require_sound()
        self._unsound = True
        current = self.current = ForwardPass(self.pools)
        try:
            result = forward()
            if current.served < len(self._quantized):
                raise NotImplementedError(
                    "kvquant cannot serve this model: some of its layers bypass the cache or attention"
                )
        except BaseException:
            current.undo()
            self.current, self._unsound = None, bool(self._stock)
            raise
        current.keep()
        self.current, self._unsound = None, False
        return result

    def _change(self, stock: Callable[[Any], object], pool: Callable[[BatchPool], object]) -> None:
        self._require_sound()
        self._unsound = True
        for layer in self._stock:
            stock(layer)
        for each in self.pools:
            pool(each)
        self._unsound = False

    def _select(self, indices: Tensor, stock: Callable[[Any], object]) -> None:
        batch = max((len(pool.rows) for pool in self.pools), default=0)
        rows = torch.arange(batch, device="cpu")[torch.as_tensor(indices).cpu()].tolist() if batch else []
        self._change(stock, lambda pool: pool.select(rows))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(indices, lambda layer: layer.batch_select_indices(indices))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx, lambda layer: layer.reorder_cache(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        repeats = checks.whole("repeats", repeats)
        self._change(
            lambda layer: layer.batch_repeat_interleave(repeats),
            lambda pool: pool.select([row for row in range(len(pool.rows)) for _ in range(repeats)]),
        )

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """A negative number removes tokens, 0 removes none, and a positive one is the length to keep."""
        self._require_sound()
        number = int(tokens_to_remove)
        kept = {pool: number if number > 0 else max(0, pool.real.shape[1] + number) for pool in self.pools}
        for pool, positions in kept.items() if number else ():
            pool.kept_by_crop(positions)
        self._change(lambda layer: layer.crop(number), lambda pool: pool.crop(kept[pool]) if number else None)

    def reset(self) -> None:
        self._unsound = True
        for part in *self._stock, *self.pools:
            part.reset()
        self.current, self._unsound = None, False

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        raise NotImplementedError("a kvquant cache does not offload layers")


def _storable(k: Tensor, v: Tensor) -> bool:
    return k.shape == v.shape and v.dtype in inputs.DTYPES and checks.storable_head_dim(k.shape[-1])
