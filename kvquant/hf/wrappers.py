"""The methods of a model that must notice a kvquant cache. Without one, each is the model's own.

They are wrapped on the class, so that a copy of a model runs its own modules. Hooks would not do: they miss direct
calls of `forward`, and PyTorch skips even an `always_call` one on Ctrl-C.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial, update_wrapper, wraps
from typing import Any

import torch
from transformers import PreTrainedModel

from kvquant.hf import dispatch
from kvquant.hf.cache import QuantCache

KEYWORDS = "past_key_values", "cache"
_lock = threading.Lock()


@cache
def _keyword_of(forward: Any) -> str:
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


def cache_keyword(model: Any) -> str:
    """Newer transformers renames `past_key_values` to `cache`, and warns of the old name."""
    return _keyword_of(type(model).forward)


def _forward(model: Any, call: Callable[..., Any], cache: QuantCache, kwargs: dict[str, Any]) -> Any:
    if dispatch.is_serving(cache):  # an outer module has begun the pass
        return call(**kwargs)
    if not getattr(model, "_served_by_kvquant", False):
        raise RuntimeError("this cache must be passed to a call of the model that make_cache was given")
    return dispatch.serve(model.config.get_text_config(decoder=True), cache, partial(call, **kwargs))


def _prepare_inputs(model: Any, call: Callable[..., Any], cache: QuantCache, kwargs: dict[str, Any]) -> Any:
    """A model may drop its cache in order to compute it anew, as Phi-3 does where its rotary factors change."""
    inputs = call(**kwargs)
    if any(value is cache for value in inputs.values()):
        return inputs
    inputs = call(**kwargs | {"next_sequence_length": None})
    tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
    mask = kwargs.get("attention_mask")
    if mask is not None and mask.shape[-1] != tokens.shape[1]:
        raise NotImplementedError(
            f"kvquant cannot serve this call: {type(model).__name__} drops its cache part of the way"
        )
    cache.reset()
    return inputs | {cache_keyword(model): cache}


def _refuse_batching(model: Any, call: Callable[..., Any], cache: QuantCache, kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError(
        "kvquant cannot serve transformers' continuous batching, which has a dense cache of its own: use generate"
    )


def _generate(model: Any, call: Callable[..., Any], cache: QuantCache, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("cache_implementation") == "paged":
        _refuse_batching(model, call, cache, kwargs)
    result = call(**kwargs)
    tokens = getattr(result, "sequences", result)
    if isinstance(tokens, torch.Tensor) and cache.get_seq_length() < tokens.shape[-1] - 1:
        warnings.warn("kvquant: generate set this cache aside, so some of its steps ran unquantized", stacklevel=5)
    return result


_HANDLERS = {
    "forward": _forward,
    "prepare_inputs_for_generation": _prepare_inputs,
    "generate": _generate,
    "generate_batch": _refuse_batching,
    "init_continuous_batching": _refuse_batching,
}


def _handle(name: str, model: Any, method: Callable[..., Any], cache: QuantCache, args: Any, kwargs: Any) -> Any:
    for keyword in KEYWORDS:
        if kwargs.get(keyword) is cache:
            kwargs[cache_keyword(model)] = kwargs.pop(keyword)
    return _HANDLERS[name](model, partial(method, *args), cache, kwargs)


_handle_uncompiled = torch.compiler.disable(_handle)


def _call(name: str, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        if isinstance(value, QuantCache):
            return (_handle_uncompiled if name == "forward" else _handle)(name, model, method, value, args, kwargs)
    return method(*args, **kwargs)


def _wrap_on_class(kind: type, name: str) -> None:
    function = getattr(kind, name, None)
    if function is None or getattr(function, "notices_kvquant", None) is function:
        return

    @wraps(function)
    def wrapper(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(name, model, partial(function, model), *args, **kwargs)

    wrapper.notices_kvquant = wrapper  # type: ignore[attr-defined]
    setattr(kind, name, wrapper)


def wrap(model: Any) -> None:
    with _lock:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module._served_by_kvquant = True
                for name in _HANDLERS:
                    _wrap_on_class(type(module), name)
                # accelerate gives a module a `forward` of its own, which holds the class's from before.
                own = vars(module).get("forward")
                if own is not None and getattr(own, "func", None) is not _call:
                    module.forward = update_wrapper(partial(_call, "forward", module, own), own)
