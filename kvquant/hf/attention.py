"""The attention function that we register: the fused kernels where they are right, the model's own otherwise."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvquant.hf.cache import QuantCache
from kvquant.hf.layers import QuantLayer
from kvquant.hf.lazy import plain, source_of
from kvquant.hf.masks import Mask, real_on_diagonal, shown_before

_UNDERSTOOD = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "softcap", "s_aux", "kwargs"}
_UNDERSTOOD |= {"sliding_window", "is_causal"}


@cache
def _eager_of(kind: type) -> Any:
    """The plain attention function that transformers keeps beside each attention class."""
    for base in kind.__mro__:
        if eager := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            return eager
    return None


@cache
def _foreign_arguments(kind: type) -> frozenset[str]:
    """Arguments that change this class's attention and that the kernels do not have."""
    eager = _eager_of(kind)
    return frozenset({"position_bias", *(inspect.signature(eager).parameters if eager else ())} - _UNDERSTOOD)


def dense_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, eager: bool, **kwargs: Any
) -> Any:
    """The model's own attention. transformers' SDPA function would drop a softcap or sinks, so those go to eager."""
    k, v, description = plain(k), plain(v), source_of(mask)
    special = any(kwargs.get(name) is not None for name in ("softcap", "s_aux", *_foreign_arguments(module.__class__)))
    if not (eager or special or kwargs.get("output_attentions")):
        mask = description.for_sdpa if description else plain(mask)
        return sdpa_attention_forward(module, q, k, v, mask if mask is None else mask.to(q.device), **kwargs)
    if _eager_of(module.__class__) is None:
        raise NotImplementedError(f"kvquant cannot serve {type(module).__name__}: it has no eager_attention_forward")
    mask = description.for_eager.to(q.device) if description else plain(mask)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, torch.finfo(q.dtype).min)
    return _eager_of(module.__class__)(module, q, k, v, mask, **kwargs)


def kernel_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A layer's options, from those that transformers gives an attention function."""
    return {"scale": kwargs.get("scaling"), "softcap": kwargs.get("softcap"), "sinks": kwargs.get("s_aux")}


def _refuse_shown_padding(shown: NDArray[np.bool_], stored: NDArray[np.bool_]) -> None:
    if (shown & ~stored).any():
        raise ValueError(
            "attention_mask must keep masking the earlier padding, which was not stored, but it shows some of it"
        )


def _new_tokens(layer: QuantLayer, mask: Tensor | None, batch: int) -> tuple[NDArray[np.bool_], bool]:
    """Which of the pass's positions are not padding, and whether the mask hides a token that is stored."""
    stored, description = layer.pool.real, source_of(mask)
    added = layer.pool.current.added[layer.owner.index]
    past, end = stored.shape[1], stored.shape[1] + added
    if mask is not None and description is None:
        if not stored.all():
            shown = shown_before(plain(mask), added)[:, -past:]
            _refuse_shown_padding(shown, stored[:, past - shown.shape[1] :])
        return real_on_diagonal(plain(mask), batch, added), False
    real = np.ones((batch, end), bool) if description is None or description.real is None else description.real
    if real.shape[0] != batch or real.shape[1] < end:
        raise ValueError(
            f"attention_mask must cover the cached and the new positions, {[batch, end]}, got {list(real.shape)}"
        )
    changed = past > 0 and not np.array_equal(real[:, :past], stored)
    if changed:
        _refuse_shown_padding(real[:, :past], stored)
    return real[:, past:end], changed


def _obstacle(
    layer: QuantLayer, module: Any, k: Tensor, v: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> str | None:
    """Why the kernels would not give this call's right result."""
    description = source_of(mask)
    if source_of(k) != (layer.owner, 0) or source_of(v) != (layer.owner, 1):
        return "the model changes its keys or values after caching them"
    if not isinstance(description, Mask) or not description.is_causal(layer.pool.window, layer.pool.aligned):
        return "the attention mask is not plainly causal"
    if layer.pool.current.obstacle:
        return layer.pool.current.obstacle
    for name in "dropout", "output_attentions":
        if kwargs.get(name):
            return f"{name} is on"
    for name in _foreign_arguments(module.__class__):
        if kwargs.get(name) is not None:
            return f"the model's attention takes {name}"
    return None


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would silently leave attention out."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("a kvquant cache is for inference: its attention has no gradient")


def attend(
    cache: QuantCache, eager: bool, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any
) -> Any:
    if cache.traced is not None:
        return cache.traced.attend(cache.reader_of(module), q, k, v, kernel_options(kwargs)), None
    current, layer = cache.current, cache.reader_of(module)
    if current is None or layer is None or layer.owner not in current.new:
        return dense_attention(module, q, k, v, mask, eager, **kwargs)
    pool, new = layer.pool, current.new[layer.owner]
    if pool.current.real is None:
        real, hides_tokens = _new_tokens(layer, mask, len(q))
        pool.begin(real, new[1])
        hidden = "the attention mask hides tokens that are already cached" if hides_tokens else None
        pool.current.obstacle = hidden or pool.obstacle(real)

    queries = current.all_queries(layer, q)
    if obstacle := _obstacle(layer, module, k, v, mask, kwargs):
        cache.warn(f"{obstacle}, so such calls dequantize the cache for the model's own attention, which is slow")
        meets_stored_keys = source_of(k) == (layer.owner, 0)
        result = dense_attention(module, q, k, v, mask, eager, **kwargs)
        pool.store(layer.index, queries if meets_stored_keys else None, *new)
        cache.dense_calls += 1
        current.dense_calls += 1
    else:
        out = pool.attend(layer.index, queries, *new, kernel_options(kwargs))
        if layer.kv_source is not None:
            out = out[:, -q.shape[2] :].to(q.device)
        result = _NoGradient.apply(out, q, *new) if any(x.requires_grad for x in (q, *new)) else out, None
        cache.host_calls += 1
    current.attended(layer)
    if cache.observer is not None and layer.kv_source is None:
        return cache.observer.attended(module, q, mask, result[0], kwargs), *result[1:]
    return result
