"""How transformers comes to notice a kvquant cache. Without one, a model computes what it did before.

Methods are wrapped on the class, so that a copy of a model runs its own modules. Hooks would not do: they miss direct
calls of `forward`, and PyTorch skips even an `always_call` one on Ctrl-C.

transformers asks a config which attention to use, for the mask and in every layer. The answer is ours for the one
config whose model the asking thread is running with a kvquant cache, so nothing that two threads share is switched.
"""

from __future__ import annotations

import inspect
import threading
import uuid
import warnings
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvquant.hf import passes
from kvquant.hf.attention import Call
from kvquant.hf.cache import QuantCache
from kvquant.hf.masks import Mask

NAME = "kvquant"
KEYWORDS = "past_key_values", "cache"
POSITIONAL = "dropout", "scaling", "is_causal"  # what follows the mask in transformers' SDPA function
MODEL_STATE = ("rope_deltas",)  # attributes in which a model keeps something of its latest prompt
_lock = threading.Lock()


class _Thread(threading.local):
    """The config and the cache of the pass that this thread is in, and whether the model's own attention is eager."""

    def __init__(self) -> None:
        self.serving: tuple[Any, QuantCache, bool] | None = None


class _Tag:
    """It tells a model from all others. A copy of the model gets a new one."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Tag, ()


_thread = _Thread()


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if _thread.serving is None:
        raise ValueError(f"attn_implementation must not be {NAME!r}: pass make_cache(model) to the model instead")
    _, cache, eager = _thread.serving
    kwargs.update(zip(POSITIONAL[: len(args)], args, strict=True))
    return cache.current.attend(Call(module, query, key, value, attention_mask, kwargs, eager))


def _mask(**arguments: Any) -> Tensor | None:
    return None if _thread.serving is not None and _thread.serving[1].in_decode_pass else Mask(arguments).lazy()


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


def cache_keyword(model: Any) -> str:
    """Newer transformers renames `past_key_values` to `cache`, and warns of the old name."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def is_for(cache: QuantCache, model: Any) -> bool:
    return hasattr(model, "_kvquant_tag") and model._kvquant_tag.name == cache.model


def _state_holders(model: Any) -> dict[str, Any]:
    return {name: x for name in MODEL_STATE for x in (model, model.base_model) if name in vars(x)}


def _hand_back_state(model: Any, cache: QuantCache) -> None:
    """The model may have served another cache since, or be another process's."""
    for name, holder in _state_holders(model).items() if cache.model_state else ():
        state = cache.model_state.get(name)
        setattr(holder, name, None if state is None else state.to(model.device))


def _serve(model: Any, cache: QuantCache, forward: Callable[[], Any], like: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("position_ids") is None:  # or else `generate` has done it, and may have moved on
        _hand_back_state(model, cache)
    outer, config = _thread.serving, model.config.get_text_config(decoder=True)
    try:
        try:
            _thread.serving = config, cache, config._attn_implementation_internal == "eager"
            result = passes.ForwardPass(cache, like).run(forward, kwargs.get("attention_mask"))
        finally:
            _thread.serving = outer
    finally:  # Ctrl-C may have come just before the line above
        _thread.serving = outer
    if like is None:
        cache.model_state = {name: getattr(holder, name) for name, holder in _state_holders(model).items()}
    return result


def _step_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The ids or embeddings of a pass that adds one position, or else None."""
    given = [x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None]
    return given[0] if given and isinstance(given[0], torch.Tensor) and given[0].shape[1:2] == (1,) else None


def _pad_mask(cache: QuantCache, inputs: dict[str, Any]) -> dict[str, Any]:
    """A mask that grew with each step would make `torch.compile` compile twice."""
    mask = inputs.get("attention_mask")
    if cache.bound is None or not isinstance(mask, torch.Tensor) or mask.dim() != 2 or _step_input((), inputs) is None:
        return inputs
    if mask.shape[1] > cache.bound:
        raise ValueError(f"the cache may hold max_cache_len={cache.bound} positions, got {mask.shape[1]}")
    if not cache.on_device:
        return inputs
    return inputs | {"attention_mask": torch.nn.functional.pad(mask, (0, cache.bound - mask.shape[1]), value=1)}


def _prepare_inputs(model: Any, call: Callable[..., Any], cache: QuantCache, kwargs: dict[str, Any]) -> Any:
    """A model may drop its cache in order to compute it anew, as Phi-3 does where its rotary factors change."""
    cache.preparing = True
    try:
        inputs = call(**kwargs)
        if any(value is cache for value in inputs.values()):
            return _pad_mask(cache, inputs)
        inputs = call(**kwargs | {"next_sequence_length": None})
    finally:
        cache.preparing = False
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
    _hand_back_state(model, cache)
    result = call(**kwargs)
    tokens = getattr(result, "sequences", result)
    if (
        isinstance(tokens, torch.Tensor)
        and cache.get_seq_length(min(cache.quantized, default=0)) < tokens.shape[-1] - 1
    ):
        warnings.warn("kvquant: generate set this cache aside, so some of its steps ran unquantized", stacklevel=4)
    return result


@torch.compiler.disable
def _full_pass(model: Any, cache: QuantCache, forward: Callable[[], Any], kwargs: dict[str, Any], warn: bool) -> Any:
    if warn and cache.get_seq_length():
        message = "this decode step runs uncompiled: docs/transformers.md says which ones can be compiled"
        cache.warn(message, "compiling")
    return _serve(model, cache, forward, None, kwargs)


def _forward(model: Any, method: Callable[..., Any], cache: QuantCache, args: Any, kwargs: dict[str, Any]) -> Any:
    if _thread.serving is not None and _thread.serving[1] is cache:  # an outer module has begun the pass
        return method(*args, **kwargs)
    like, forward = _step_input(args, kwargs), partial(method, *args, **kwargs)
    if like is None or model.training or len(args) > 1 or not passes.can_decode(cache, like, kwargs):
        return _full_pass(model, cache, forward, kwargs, warn=like is not None and torch.compiler.is_compiling())
    return _serve(model, cache, forward, like, kwargs)


_HANDLERS: dict[str, Callable[..., Any]] = {
    "prepare_inputs_for_generation": _prepare_inputs,
    "generate": _generate,
    "generate_batch": _refuse_batching,
    "init_continuous_batching": _refuse_batching,
}


def _call(name: str, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, QuantCache)]
    if not given:
        return method(*args, **kwargs)
    if not is_for(given[0], model):
        raise RuntimeError("this cache must be passed to a call of the model that make_cache was given")
    for keyword in KEYWORDS:
        if kwargs.get(keyword) is given[0]:
            kwargs[model._kvquant_keyword] = kwargs.pop(keyword)
    if name == "forward":
        return _forward(model, method, given[0], args, kwargs)
    return _HANDLERS[name](model, partial(method, *args), given[0], kwargs)


def _wrap_on_class(kind: type, name: str) -> None:
    function: Any = getattr(kind, name, None)
    if function is None or getattr(function, "notices_kvquant", None) is function:
        return

    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(name, model, partial(function, model), *args, **kwargs)

    def attribute(config: Any, key: str) -> Any:
        """A property would not do: torch.compile reads a config's properties once, outside the pass."""
        if key == "_attn_implementation" and _thread.serving is not None and _thread.serving[0] is config:
            return NAME
        return function(config, key)

    wrapper: Any = attribute if name == "__getattribute__" else wraps(function)(method)
    wrapper.notices_kvquant = wrapper
    setattr(kind, name, wrapper)


def wrap(model: Any) -> str:
    """Returns the name of its tag, which the parts of the model share."""
    with _lock:
        _wrap_on_class(type(model.config.get_text_config(decoder=True)), "__getattribute__")
        modules = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        tag = next((module._kvquant_tag for module in modules if hasattr(module, "_kvquant_tag")), _Tag())
        for module in modules:
            module._kvquant_tag, module._kvquant_keyword = tag, cache_keyword(module)
            for name in "forward", *_HANDLERS:
                _wrap_on_class(type(module), name)
            # accelerate gives a module a `forward` of its own, which holds the class's from before.
            own = vars(module).get("forward")
            if own is not None and getattr(own, "func", None) is not _call:
                module.forward = update_wrapper(partial(_call, "forward", module, own), own)
    return tag.name
