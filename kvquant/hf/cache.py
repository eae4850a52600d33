"""The transformers Cache whose attention layers live in kvquant's pools."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from kvquant.cache.memory import MemoryReport
from kvquant.format import checks
from kvquant.hf.bounded import OnDevice, sizes_of
from kvquant.hf.layers import QuantLayer
from kvquant.hf.passes import ForwardPass
from kvquant.hf.pool import BatchPool
from kvquant.hf.traced import TracedPass, handle_for
from kvquant.model.architecture import Attention
from kvquant.ops import inputs


class Observer(Protocol):
    """Sees a cache's traffic, in order to measure it. The model goes on with what `attended` returns."""

    def updated(self, k: Tensor, v: Tensor, layer_idx: int) -> None: ...

    def attended(self, module: Any, q: Tensor, mask: Tensor | None, out: Tensor, kwargs: dict[str, Any]) -> Tensor: ...


class QuantCache(Cache):
    """What `make_cache` returns. `fused_calls` and `dense_calls` count the quantized layers' attention calls."""

    def __init__(self, layers: list[Any], borrowers: dict[int, QuantLayer], max_cache_len: int | None) -> None:
        """`borrowers` are the model's layers that read another layer's keys. transformers gives them no cache."""
        super().__init__(layers=layers)
        self.borrowers, self.bound = borrowers, max_cache_len
        self.host_calls = self.dense_calls = 0
        self.current: ForwardPass | None = None
        self.traced: TracedPass | None = None
        self.observer: Observer | None = None
        self.on_device: OnDevice | None = None
        self.traceable = False  # whether a decode step needs nothing but the kernels
        self.handle = handle_for(self)
        self.preparing = False  # while `generate` prepares a step's inputs
        self._warned: set[str] = set()
        self._unsound = False  # set while the pools and layers are changed, so that it stays set if that stops short

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.handle = handle_for(self)

    @property
    def readers(self) -> dict[int, QuantLayer]:
        """The layers that the kernels serve, by their number in the model."""
        return {layer.number: layer for layer in self.layers if isinstance(layer, QuantLayer)} | self.borrowers

    @property
    def stock(self) -> list[Any]:
        """The layers with state that transformers keeps."""
        return [layer for layer in self.layers if type(layer) is not QuantLayer]

    @property
    def pools(self) -> list[BatchPool]:
        return list(dict.fromkeys(layer.pool for layer in self.layers if isinstance(layer, QuantLayer)))

    @property
    def fused_calls(self) -> int:
        return self.host_calls + (0 if self.on_device is None else self.on_device.steps() * len(self.readers))

    @property
    def decodes_on_device(self) -> bool:
        return self.on_device is not None and self.on_device.active

    @property
    def is_compileable(self) -> bool:
        """`generate` then compiles its decode step. It would also build dense masks, so it is not told there."""
        return self.bound is not None and not self.preparing and all(x.is_compileable for x in self.stock)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self.traced is not None:
            return self.traced.positions(layer_idx)
        if self.on_device is not None and self.on_device.active:
            return int(self.on_device.position)
        return super().get_seq_length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> Any:
        if self.traced is not None:
            return query_length, 0
        with self.on_host():
            return super().get_mask_sizes(query_length, layer_idx)

    def warn(self, message: str, topic: str = "serving") -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"kvquant: {message}", stacklevel=3)

    def _leave_device(self) -> None:
        if self.on_device is not None and self.on_device.active:
            self.host_calls = self.fused_calls
            self.on_device.stop()

    def _return_to_device(self) -> None:
        """After the host has changed anything, say whether and how the next decode step can be traced."""
        pools = self.pools
        self.traceable &= all(x.rows and not x.obstacle(np.ones((len(x.rows), 1), bool)) for x in pools)
        if self.traceable and self.bound is not None:
            if self.on_device is None or self.on_device.sizes != sizes_of(pools):
                self.on_device = OnDevice(pools, self.bound)
            self.on_device.start()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Within this block the pools know of every step."""
        if self.current is not None and self.current.compiled:
            self.undo_pass()
        self._leave_device()
        try:
            yield
        finally:
            if self.current is None and not self._unsound:
                self._return_to_device()

    def memory(self) -> MemoryReport:
        """The quantized layers over all devices, and the keys and values of any attention layer left as it was."""
        with self.on_host():
            held = [pool.cache or pool.emptied for pool in self.pools]
            total = sum((cache.memory() for cache in held if cache is not None), MemoryReport())
        for layer in self.stock:
            for x in getattr(layer, "keys", None), getattr(layer, "values", None):
                if x is not None and x.numel():
                    size, dense = x.untyped_storage().nbytes(), 2 * x[..., 0, :].numel() * layer.get_seq_length()
                    total += MemoryReport(size, size, dense, 2 * x.numel(), recent_bytes=size)
        return total

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer = self.layers[layer_idx]
        if self.traced is not None:
            return self.traced.update(layer, key_states, value_states)
        current = self.current
        if current is None:
            return layer.update(key_states, value_states, *args, **kwargs)
        if isinstance(layer, QuantLayer) and layer.pool.cache is None and not layer.pool.can_reuse(value_states):
            self.on_device = None  # it would keep the old tensors beside the new ones
            if why := _obstacle(key_states, value_states):
                self.warn(f"layers with {why} fit no page and stay unquantized")
                self.unquantize(layer.pool)
                layer = self.layers[layer_idx]
        if not isinstance(layer, QuantLayer):
            current.updated = None
            return layer.update(key_states, value_states, *args, **kwargs)
        if self.observer is not None:
            self.observer.updated(key_states, value_states, layer_idx)
        layer.is_initialized = True
        return current.update(layer, key_states, value_states)

    def reader_of(self, module: Any) -> QuantLayer | None:
        """The layer that an attention call is about: that of the last update, unless the module makes none."""
        if (number := getattr(module, "layer_idx", None)) in self.borrowers:
            return self.borrowers[number]
        forward_pass = self.current if self.traced is None else self.traced
        return None if forward_pass is None else forward_pass.updated

    def unquantize(self, pool: BatchPool) -> None:
        for layer in self.readers.values():
            if layer.pool is not pool:
                continue
            if layer.number in self.borrowers:
                del self.borrowers[layer.number]
            else:
                self.layers[layer.number] = layer.unquantized()

    def require_sound(self) -> None:
        if self._unsound:
            raise RuntimeError(
                "a call that changes this cache failed part of the way, or is still running in another thread:"
                " call reset(), or use a new cache"
            )

    def begin_pass(self, compiled: bool = False) -> ForwardPass:
        if self.current is not None and self.current.compiled:
            self.undo_pass()
        self.require_sound()
        self._leave_device()
        self._unsound = True
        self.current = ForwardPass(self.pools, compiled)
        return self.current

    def undo_pass(self) -> None:
        """transformers' own layers cannot be undone, so with those the cache refuses further use."""
        assert self.current is not None
        self.current.undo()
        self.current, self._unsound = None, bool(self.stock)

    def keep_pass(self) -> None:
        assert self.current is not None
        self.current.keep()
        all_served = not any(isinstance(x, CacheLayerMixin) and not isinstance(x, QuantLayer) for x in self.layers)
        self.traceable = all_served and not self.current.dense_calls and self.observer is None
        self._return_to_device()
        self.current, self._unsound = None, False

    def _require_served(self, layers: int) -> None:
        if layers < len(self.readers):
            raise NotImplementedError(
                "kvquant cannot serve this model: some of its layers bypass the cache or attention"
            )

    def run_pass(self, forward: Callable[[], Any]) -> Any:
        """A pass that fails anywhere is undone."""
        current = self.begin_pass()
        try:
            result = forward()
            self._require_served(current.served)
        except BaseException:
            self.undo_pass()
            if not self._unsound:
                self._return_to_device()
            raise
        self.keep_pass()
        return result

    def run_traced(self, forward: Callable[[], Any], mask: Tensor | None, like: Tensor) -> Any:
        traced = TracedPass(self.handle, self.on_device if self.decodes_on_device else None, mask, like)
        self.traced = traced
        try:
            result = forward()
        finally:
            self.traced = None
        self._require_served(traced.served)
        traced.keep()
        return result

    def _change(self, stock: Callable[[Any], object], pool: Callable[[BatchPool], object]) -> None:
        with self.on_host():
            self.require_sound()
            self._unsound = True
            for layer in self.stock:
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

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        with self.on_host():
            super().activate_past_recording(*args, **kwargs)

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """A negative number removes tokens, 0 removes none, and a positive one is the length to keep."""
        number = int(tokens_to_remove)
        if number == 0:  # `generate` may do this after every step, to trim what its own layers have recorded
            self.require_sound()
            for layer in self.stock:
                layer.crop(0)
            return
        with self.on_host():
            self.require_sound()
            kept = {pool: number if number > 0 else max(0, pool.real.shape[1] + number) for pool in self.pools}
            for pool, positions in kept.items():
                pool.kept_by_crop(positions)
        self._change(lambda layer: layer.crop(number), lambda pool: pool.crop(kept[pool]))

    def reset(self) -> None:
        self._unsound = True
        self._leave_device()
        for part in *self.stock, *self.pools:
            part.reset()
        self.current = None
        self.traceable = self._unsound = False

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        raise NotImplementedError("a kvquant cache does not offload layers")


def _obstacle(k: Tensor, v: Tensor) -> str | None:
    """By what a layer really caches, which for latent attention is not what its config describes."""
    if v.dtype not in inputs.DTYPES or k.shape[:-1] != v.shape[:-1]:
        return f"{v.dtype} keys {list(k.shape)} and values {list(v.shape)}"
    return Attention(k.shape[1], k.shape[1], k.shape[-1], v.shape[-1]).obstacle
