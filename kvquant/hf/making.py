"""Making a cache for a model: which of its layers go into which pool."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.hf import dispatch, wrappers
from kvquant.hf.cache import QuantCache, QuantLayer
from kvquant.hf.pool import BatchPool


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
    config = model.config.get_text_config(decoder=True)
    if not (model._can_set_attn_implementation() and dispatch.can_redirect(config)):
        raise NotImplementedError(f"kvquant cannot serve {type(model).__name__}: its attention cannot be replaced")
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
    wrappers.wrap(model)
    cache = QuantCache(layers)
    if reasons:
        cache.warn(f"layers {sorted(reasons)} {' or '.join(sorted(set(reasons.values())))}, and stay unquantized")
    return cache
