"""The transformers Cache whose attention layers live in kvquant's pools."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from kvquant.cache.memory import MemoryReport
from kvquant.cache.static import StaticDecode, static_tensor
from kvquant.format import checks
from kvquant.hf.attention import Call
from kvquant.hf.layers import QuantLayer
from kvquant.hf.pool import BatchPool
from kvquant.model.architecture import Attention
from kvquant.ops import inputs

CACHES: WeakValueDictionary[int, QuantCache] = WeakValueDictionary()  # by their handles


class Observer(Protocol):
    """Sees a cache's traffic, in order to measure it. The model goes on with what `attended` returns."""

    def updated(self, k: Tensor, v: Tensor, layer_idx: int) -> None: ...

    def attended(self, call: Call, out: Tensor) -> Tensor: ...


class QuantCache(Cache):
    """What `make_cache` returns. `fused_calls` and `dense_calls` count the quantized layers' attention calls."""

    def __init__(
        self, layers: list[Any], sharing: dict[int, QuantLayer], max_cache_len: int | None, model: str
    ) -> None:
        """`sharing` are the model's layers that read another layer's keys. transformers gives them no cache."""
        super().__init__(layers=layers)
        self.sharing, self.bound, self.model = sharing, max_cache_len, model
        self.host_calls = self.dense_calls = 0
        self.current: Any = None  # the ForwardPass under way
        self.observer: Observer | None = None
        self.model_state: dict[str, Tensor | None] = {}  # what the model itself keeps of this cache's prompt
        self.traceable = False  # whether a decode step needs nothing but the kernels
        self.on_device = False  # whether static decoding is under way, of whose steps the pools do not know
        self.preparing = False  # while `generate` prepares a step's inputs
        self.static: Any = None  # the StaticDecode, once there is one
        self._static_sizes: list[Any] = []
        self._warned: set[str] = set()
        self._unsound = False  # set while the pools and layers are changed, so that it stays set if that stops short
        self._compiled_pass = False  # such a pass cannot undo itself, so the cache's next call does
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        CACHES[id(self)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([id(self)], device="cpu")

    @property
    def quantized(self) -> dict[int, QuantLayer]:
        """The layers that the kernels serve, by their number in the model."""
        return {layer.number: layer for layer in self.layers if isinstance(layer, QuantLayer)} | self.sharing

    @property
    def stock(self) -> list[Any]:
        """The layers with state that transformers keeps."""
        return [layer for layer in self.layers if type(layer) is not QuantLayer]

    @property
    def pools(self) -> list[BatchPool]:
        return list(dict.fromkeys(layer.pool for layer in self.layers if isinstance(layer, QuantLayer)))

    @property
    def fused_calls(self) -> int:
        steps = int(self.static.progress.position) - self.pools[0].real.shape[1] if self.on_device else 0
        return self.host_calls + steps * len(self.quantized)

    @property
    def is_compileable(self) -> bool:
        """`generate` then compiles its decode step. It would also build dense masks, so it is not told there."""
        return self.bound is not None and not self.preparing and all(x.is_compileable for x in self.stock)

    @property
    def in_decode_pass(self) -> bool:
        return self.current is not None and self.current.decodes

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self.in_decode_pass:
            return self.current.position + getattr(self.layers[layer_idx], "added", 0)
        return int(self.static.progress.position) if self.on_device else super().get_seq_length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> Any:
        if self.in_decode_pass:
            return query_length, 0
        with self.on_host():
            return super().get_mask_sizes(query_length, layer_idx)

    def warn(self, message: str, topic: str = "serving") -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"kvquant: {message}", stacklevel=3)

    def _leave_device(self) -> None:
        """It may be repeated."""
        if self.on_device:
            self.static.stop()
            position, begun, _ = map(int, self.static.progress)
            self._unsound |= begun > position and bool(self.stock)
            self.host_calls = self.fused_calls
            for pool in self.pools:
                pool.real = np.pad(pool.real, ((0, 0), (0, position - pool.real.shape[1])), constant_values=True)
            self.on_device = False

    def _return_to_device(self) -> None:
        """After the host has changed anything, say whether and how the next decode step can be traced."""
        pools = self.pools
        self.traceable = self.traceable and all(pool.can_decode(1) for pool in pools)
        if not self.traceable or self.bound is None:
            return
        batch, position = pools[0].real.shape
        if not all(pool.can_decode(self.bound - position) for pool in pools):  # no host will look between the steps
            return
        sizes = [(x.paged, batch, x.paged.max_seqs, x.paged.max_tokens, x.rollback) for x in pools]
        if sizes != self._static_sizes:
            self.shown = static_tensor((batch, self.bound), torch.bool, pools[0].paged.device)
            self.static, self._static_sizes = StaticDecode([pool.paged for pool in pools], batch), sizes
        self.shown.fill_(True)[:, :position] = torch.from_numpy(pools[0].real)
        # Forks may leave a window's pool too few pages.
        self.on_device = self.static.start([pool.rows for pool in pools], position, self.bound)

    def _enter_host(self) -> None:
        if self._compiled_pass:
            self.undo_pass()
        self._leave_device()

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Within this block the pools know of every step."""
        self._enter_host()
        try:
            yield
        finally:
            if not self._unsound:
                self._return_to_device()

    def memory(self) -> MemoryReport:
        """The quantized layers over all devices, and the keys and values of any attention layer left as it was."""
        with self.on_host():
            total = sum((pool.cache.memory() for pool in self.pools if pool.cache is not None), MemoryReport())
        for layer in self.stock:
            for x in getattr(layer, "keys", None), getattr(layer, "values", None):
                if x is not None and x.numel():
                    size, dense = x.untyped_storage().nbytes(), 2 * x[..., 0, :].numel() * layer.get_seq_length()
                    total += MemoryReport(size, size, dense, 2 * x.numel(), recent_bytes=size)
        return total

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        layer, current = self.layers[layer_idx], self.current
        if current is None:
            return layer.update(key_states, value_states, *args, **kwargs)
        if isinstance(layer, QuantLayer) and not (current.decodes or layer.pool.rows):
            if not layer.pool.can_reuse(value_states):
                self.static, self._static_sizes = None, []  # it would keep the old tensors beside the new ones
            if why := _obstacle(key_states, value_states):
                self.warn(f"layers with {why} fit no page and stay unquantized")
                self.unquantize(layer.pool)
                layer = self.layers[layer_idx]
        if not isinstance(layer, QuantLayer):
            return layer.update(*current.update(None, key_states, value_states), *args, **kwargs)
        if self.observer is not None:
            self.observer.updated(key_states, value_states, layer_idx)
        layer.is_initialized = True
        return current.update(layer, key_states, value_states)

    def unquantize(self, pool: BatchPool) -> None:
        for number, layer in self.quantized.items():
            if layer.pool is pool and self.sharing.pop(number, None) is None:
                self.layers[number] = layer.unquantized()

    def require_sound(self) -> None:
        if self._unsound:
            raise RuntimeError(
                "a call that changes this cache failed part of the way, or is still running in another thread:"
                " call reset(), or use a new cache"
            )

    def accepts(self, mask: Tensor | None) -> Tensor:
        """Whether static decoding can go on, with a mask that shows exactly the cached tokens and the new one."""
        position, begun, limit = self.static.progress
        fine = (position < limit) & (begun == position) if self.stock else position < limit
        shown = self.shown if mask is None else self.shown[:, : mask.shape[1]]
        given = True if mask is None else mask[:, : shown.shape[1]].to(shown.device, torch.bool)
        past = torch.arange(shown.shape[1], device=shown.device) <= position
        return fine & (position < shown.shape[1]) & ~((shown != given) & past).any()

    def begin_pass(self, compiled: bool = False) -> None:
        self._enter_host()
        self.require_sound()
        self._unsound, self._compiled_pass = True, compiled

    def begin_static_pass(self, mask: Tensor | None) -> Tensor:
        """Returns the positions that were cached before."""
        self.require_sound()
        message = (
            "the cache must be below max_cache_len, and attention_mask must show exactly its tokens and the new one."
            " If a step with recurrent layers has failed, call reset()"
        )
        torch._assert_async(self.accepts(mask), message)
        self._unsound = True
        self.static.begin()
        return self.static.progress.position.long()

    def leave_pass(self) -> None:
        self.current = None
        for layer in self.quantized.values():
            layer.added = 0

    def undo_pass(self) -> None:
        """transformers' own layers cannot be undone, so with those the cache refuses further use."""
        self.leave_pass()
        self._leave_device()
        for pool in self.pools:
            pool.undo()
        self._unsound, self._compiled_pass = bool(self.stock), False
        if not self._unsound:
            self._return_to_device()

    def keep_pass(self) -> None:
        if self.on_device:
            self.static.finish()
        else:
            self._compiled_pass = False
            for pool in self.pools:
                pool.keep()
            self._return_to_device()
        self._unsound = False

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
        for name, x in self.model_state.items():
            self.model_state[name] = x[rows] if x is not None and len(x) == batch else x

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
        self._unsound, self._compiled_pass = True, False
        self.leave_pass()
        self._leave_device()
        for part in *self.stock, *self.pools:
            part.reset()
        self.model_state, self.traceable, self._unsound = {}, False, False

    def offload(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        raise NotImplementedError("a kvquant cache does not offload layers")


def _obstacle(k: Tensor, v: Tensor) -> str | None:
    """By what a layer really caches, which for latent attention is not what its config describes."""
    if v.dtype not in inputs.DTYPES or k.shape[:-1] != v.shape[:-1]:
        return f"{v.dtype} keys {list(k.shape)} and values {list(v.shape)}"
    return Attention(k.shape[1], k.shape[1], k.shape[-1], v.shape[-1]).obstacle
