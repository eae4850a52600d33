"""Sending a forward pass's attention to kvquant. Nothing that two threads share is ever switched.

transformers asks a config which attention to use, for the mask and in every layer. From the import of this module on,
the answer is ours for the one config whose model the asking thread is running with a kvquant cache.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from kvquant.hf.attention import attend
from kvquant.hf.cache import QuantCache
from kvquant.hf.masks import deferred_mask

NAME = "kvquant"


class _Thread(threading.local):
    """The config and the cache of the forward pass that this thread is in."""

    def __init__(self) -> None:
        self.serving: tuple[Any, QuantCache] | None = None


_thread = _Thread()
_stock = PreTrainedConfig._attn_implementation


def _implementation(config: Any) -> Any:
    serving = _thread.serving
    return NAME if serving is not None and serving[0] is config else _stock.fget(config)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    if _thread.serving is None:
        raise ValueError(f"attn_implementation must not be {NAME!r}: pass make_cache(model) to the model instead")
    config, cache = _thread.serving
    return attend(cache, _stock.fget(config) == "eager", module, q, k, v, attention_mask, **kwargs)


PreTrainedConfig._attn_implementation = _stock.getter(_implementation)
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, deferred_mask)


def can_redirect(config: Any) -> bool:
    return type(config)._attn_implementation.fget is _implementation


def is_serving(cache: QuantCache) -> bool:
    return _thread.serving is not None and _thread.serving[1] is cache


def serve(config: Any, cache: QuantCache, forward: Callable[[], Any]) -> Any:
    """Run `forward` as one pass over the cache."""
    outer = _thread.serving
    try:
        try:
            _thread.serving = config, cache
            return cache.run_pass(forward)
        finally:
            _thread.serving = outer
    finally:  # Ctrl-C may have come just before the line above
        _thread.serving = outer
