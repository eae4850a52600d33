"""Making a cache for a model, and switching the model to our attention for just the passes that use one."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.hf.attention import attend, dense_attention
from kvquant.hf.cache import QuantCache, QuantLayer
from kvquant.hf.masks import deferred_mask
from kvquant.hf.pool import BatchPool

NAME = "kvquant"


class _Thread(threading.local):
    """The forward pass that this thread is in."""

    cache: QuantCache | None = None
    eager = False


_thread = _Thread()
_lock = threading.Lock()
_switched: dict[int, tuple[str, int]] = {}  # by a config's id: its own back end, and the passes under way


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    if _thread.cache is None:  # another thread has switched the model
        return dense_attention(module, q, k, v, attention_mask, False, **kwargs)
    return attend(_thread.cache, _thread.eager, module, q, k, v, attention_mask, **kwargs)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, deferred_mask)


@contextmanager
def _switched_to_ours(config: Any, cache: QuantCache) -> Iterator[None]:
    with _lock:
        own, passes = _switched.get(id(config), (config._attn_implementation, 0))
        _switched[id(config)] = own, passes + 1
        config._attn_implementation_internal = NAME  # the public setter would switch a vision tower too
    try:
        _thread.cache, _thread.eager = cache, own == "eager"
        yield
    finally:
        _thread.cache = None
        with _lock:
            _, passes = _switched.pop(id(config))
            if passes > 1:
                _switched[id(config)] = own, passes - 1
            else:
                config._attn_implementation_internal = own


@torch.compiler.disable
def _forward_with(cache: QuantCache, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    if _thread.cache is not None:  # an outer module has begun the pass
        return forward(*args, **kwargs)
    with cache.forward_pass(), _switched_to_ours(module.config.get_text_config(decoder=True), cache):
        return forward(*args, **kwargs)


def _forward(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, QuantCache):
            return _forward_with(value, module, forward, args, kwargs)
    return forward(*args, **kwargs)


def _wrap_forwards(model: Any) -> None:
    """Hooks would not do: PyTorch skips even an `always_call` one on Ctrl-C, which would leave the model switched."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and getattr(module.forward, "func", None) is not _forward:
            module.forward = update_wrapper(partial(_forward, module, module.forward), module.forward)


def layer_devices(decoder: Any) -> dict[int, torch.device]:
    modules = (module for module in decoder.modules() if isinstance(getattr(module, "layer_idx", None), int))
    return {
        module.layer_idx: weight.device
        for module in modules
        for weight in [next(module.parameters(), None)]
        if weight is not None
    }


def _unservable(config: Any, layers: list[Any]) -> dict[int, str]:
    """The attention layers that must stay as they are, and why."""
    kinds = {i: getattr(layer, "is_sliding", None) for i, layer in enumerate(layers) if isinstance(layer, DynamicLayer)}
    names = getattr(config, "layer_types", None) or ()
    reasons = {
        i: "keep other state beside their keys"
        for i in kinds
        if type(layers[i]) not in (DynamicLayer, DynamicSlidingWindowLayer)
    }
    reasons |= {i: "attend in chunks" for i, name in enumerate(names) if name == "chunked_attention"}
    if getattr(config, "num_kv_shared_layers", 0) or "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        last_of_each_kind = {sliding: i for i, sliding in kinds.items()}
        reasons |= dict.fromkeys(last_of_each_kind.values(), "lend their keys to later layers")
    return reasons


def make_cache(model: Any, format: FormatSpec | list[FormatSpec] = "int8", *, backend: str | None = None) -> QuantCache:
    """A cache to pass as `past_key_values`. It grows as needed, and the model is unchanged for any other cache."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if model.config.is_encoder_decoder:
        raise NotImplementedError(f"kvquant serves decoder-only models, got the encoder-decoder {type(model).__name__}")
    if not model._can_set_attn_implementation():
        raise NotImplementedError(f"kvquant cannot serve {type(model).__name__}: its attention cannot be replaced")
    config = model.config.get_text_config(decoder=True)
    layers = DynamicCache(config=model.config).layers  # transformers chooses each layer's kind
    formats = checks.per_layer("format", format, max(len(layers), config.num_hidden_layers), checks.parse_format)
    reasons, devices = _unservable(config, layers), layer_devices(model.get_decoder())
    pools: dict[Any, BatchPool] = {}
    for i, stock in enumerate(layers):
        if isinstance(stock, DynamicLayer) and i not in reasons:
            window = getattr(stock, "sliding_window", None)
            pool = pools.setdefault((devices.get(i), window), BatchPool([], window, backend))
            layers[i] = QuantLayer(pool, len(pool.formats), stock)
            pool.formats.append(formats[i])
    if not pools:
        raise NotImplementedError(f"kvquant cannot serve {type(model).__name__}: it has no plain attention layer")
    _wrap_forwards(model)
    cache = QuantCache(layers)
    if reasons:
        cache.warn(f"layers {sorted(reasons)} {' or '.join(sorted(set(reasons.values())))}, and stay unquantized")
    return cache
