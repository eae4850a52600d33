"""A call of an attention function: which of its options the kernels have, and the model's own way to serve it."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvquant.hf.lazy import plain, source_of

_UNDERSTOOD = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "softcap", "s_aux", "kwargs"}
_UNDERSTOOD |= {"sliding_window", "is_causal"}


class Call(NamedTuple):
    module: Any
    q: Tensor  # [batch, heads, tokens, head_dim]
    k: Tensor
    v: Tensor
    mask: Tensor | None
    kwargs: dict[str, Any]
    eager: bool = False  # whether the model itself would take eager attention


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


def dense(call: Call) -> Any:
    """The model's own attention. transformers' SDPA function would drop a softcap or sinks, so those go to eager."""
    module, q, k, v, mask, kwargs, eager = call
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


def foreign_option(call: Call) -> str | None:
    """What of the call's options the kernels lack."""
    for name in "dropout", "output_attentions":
        if call.kwargs.get(name):
            return f"{name} is on"
    for name in _foreign_arguments(call.module.__class__):
        if call.kwargs.get(name) is not None:
            return f"the model's attention takes {name}"
    return None
