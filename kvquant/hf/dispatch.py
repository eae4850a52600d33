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
from kvquant.hf.masks import Mask

NAME = "kvquant"


class _Thread(threading.local):
    """The config and the cache of the forward pass that this thread is in."""

    def __init__(self) -> None:
        self.serving: tuple[Any, QuantCache] | None = None


_thread = _Thread()
_stock_attribute = PreTrainedConfig.__getattribute__


def _attribute(config: Any, name: str) -> Any:
    """A property would not do: torch.compile reads a config's properties once, outside the pass."""
    if name == "_attn_implementation" and _thread.serving is not None and _thread.serving[0] is config:
        return NAME
    return _stock_attribute(config, name)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    if _thread.serving is None:
        raise ValueError(f"attn_implementation must not be {NAME!r}: pass make_cache(model) to the model instead")
    config, cache = _thread.serving
    eager = _stock_attribute(config, "_attn_implementation") == "eager"
    return attend(cache, eager, module, q, k, v, attention_mask, **kwargs)


def _mask(**arguments: Any) -> Tensor | None:
    serving = _thread.serving
    return None if serving is not None and serving[1].traced is not None else Mask(arguments).lazy()


PreTrainedConfig.__getattribute__ = _attribute
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


def is_serving(cache: QuantCache) -> bool:
    return _thread.serving is not None and _thread.serving[1] is cache


def serve(config: Any, cache: QuantCache, run_pass: Callable[[], Any]) -> Any:
    """Run one pass over the cache."""
    outer = _thread.serving
    try:
        try:
            _thread.serving = config, cache
            return run_pass()
        finally:
            _thread.serving = outer
    finally:  # Ctrl-C may have come just before the line above
        _thread.serving = outer
