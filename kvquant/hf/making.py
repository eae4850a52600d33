"""Making a cache for a model: which of its layers go into which pool."""

from __future__ import annotations

from itertools import islice
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers import cache_utils as stock

from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.hf import wrappers
from kvquant.hf.cache import QuantCache
from kvquant.hf.layers import HybridLayer, QuantLayer
from kvquant.hf.pool import BatchPool
from kvquant.model.rules import Link, layer_links, read_architecture

_OURS = {
    stock.DynamicLayer: QuantLayer,
    stock.DynamicSlidingWindowLayer: QuantLayer,
    stock.LinearAttentionAndFullAttentionLayer: HybridLayer,
    stock.LinearAttentionAndSlidingWindowAttentionLayer: HybridLayer,
}


def layer_devices(decoder: Any) -> dict[int, torch.device]:
    modules = [module for module in decoder.modules() if isinstance(getattr(module, "layer_idx", None), int)]
    return {module.layer_idx: weight.device for module in modules for weight in islice(module.parameters(), 1)}


def _shapes(config: Any) -> dict[int, tuple[int, int]]:
    """They only keep layers of different shapes apart. A pool takes its own from the first keys that it sees."""
    try:
        return {layer.index: (layer.kv_heads, layer.key_dim) for layer in read_architecture(config).layers}
    except (NotImplementedError, ValueError):
        return {}


def _obstacle(model: Any, config: Any) -> str | None:
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder, and kvquant serves decoder-only models"
    layers = [module for module in model.modules() if hasattr(module, "layer_idx")]  # attention asks its config
    if not model._can_set_attn_implementation() or (layers and not any(hasattr(x, "config") for x in layers)):
        return "its attention cannot be replaced"
    if not GenerationMixin._supports_default_dynamic_cache.__func__(type(model)):
        return "it needs a cache of its own kind"
    if getattr(config, "cross_attention_layers", None):
        return "some of its layers have cross-attention"
    return None


def unwrapped(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    return model


def make_cache(
    model: Any,
    format: FormatSpec | list[FormatSpec] = "int8",
    *,
    max_cache_len: int | None = None,
    backend: str | None = None,
) -> QuantCache:
    """A cache to pass as `past_key_values`. The model is unchanged for any other cache.

    Args:
        model: A decoder-only transformers model.
        format: As for `PagedQuantCache`. A list has an entry for each of the model's layers.
        max_cache_len: The most positions in a row, padding included. The first pass then allocates all pages, and a
            decode step can be replayed as a CUDA graph. Without it, the cache grows as needed.
        backend: As for `PagedQuantCache`.

    Raises:
        NotImplementedError: If the kernels can serve none of the model's layers.
    """
    model = unwrapped(model)
    config, refusal = model.config.get_text_config(decoder=True), f"kvquant cannot serve {type(model).__name__}"
    if obstacle := _obstacle(model, config):
        raise NotImplementedError(f"{refusal}: {obstacle}")
    if max_cache_len is not None:
        max_cache_len = checks.whole("max_cache_len", max_cache_len, 1, checks.MAX_CONTEXT)
    layers = DynamicCache(config=model.config).layers  # transformers chooses each layer's kind
    formats = checks.per_layer("format", format, max(len(layers), config.num_hidden_layers), checks.parse_format)
    links, shapes, devices = layer_links(config), _shapes(model.config), layer_devices(model.get_decoder())
    pools: dict[Any, BatchPool] = {}
    sharing, others = {}, []
    for number, own_format in enumerate(formats):
        aligned, kv_source, attends = links.get(number, Link())
        own = layers[number] if number < len(layers) else None
        if kv_source is not None:
            if isinstance(layers[kv_source], QuantLayer):
                sharing[number] = QuantLayer(number, layers[kv_source].pool, own_format, None, layers[kv_source])
        elif type(own) in _OURS:
            if not attends:
                raise NotImplementedError(f"{refusal}: it keeps state outside the cache")
            window = getattr(own, "sliding_window", None)
            pool = BatchPool(window, aligned and window is not None, max_cache_len, backend)
            pool = pools.setdefault((devices.get(number), window, aligned, shapes.get(number)), pool)
            layers[number] = _OURS[type(own)](number, pool, own_format, own)
        elif isinstance(own, stock.DynamicLayer):
            others.append(number)
    if not pools:
        raise NotImplementedError(f"{refusal}: it has no plain attention layer")
    cache = QuantCache(layers, sharing, max_cache_len, wrappers.wrap(model))
    if others:
        cache.warn(f"layers {others} keep other state beside their keys, and stay unquantized")
    return cache
