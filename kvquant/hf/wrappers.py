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
# The arguments that leave a single new token's mask plainly causal.
PLAIN = {*KEYWORDS, "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "use_cache"}
PLAIN |= {"logits_to_keep", "return_dict", "output_hidden_states", "token_type_ids", "mm_token_type_ids"}
_lock = threading.Lock()


@cache
def _keyword_of(forward: Any) -> str:
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


def cache_keyword(model: Any) -> str:
    """Newer transformers renames `past_key_values` to `cache`, and warns of the old name."""
    return _keyword_of(type(model).forward)


def _forward(model: Any, call: Callable[..., Any], cache: QuantCache, kwargs: dict[str, Any]) -> Any:
    if not getattr(model, "_served_by_kvquant", None):
        raise RuntimeError("this cache must be passed to a call of the model that make_cache was given")
    config = model.config.get_text_config(decoder=True)
    return dispatch.serve(config, cache, partial(cache.run_pass, partial(call, **kwargs)))


def _step_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The ids or embeddings of a pass that adds one position, or else None."""
    given = [x for x in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if x is not None]
    return given[0] if given and isinstance(given[0], torch.Tensor) and given[0].shape[1:2] == (1,) else None


def _can_trace(model: Any, cache: QuantCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a pass that adds one position."""
    mask = kwargs.get("attention_mask")
    if not (cache.traceable and getattr(model, "_served_by_kvquant", None)) or model.training or len(args) > 1:
        return False
    if any(name not in PLAIN and value is not None and value is not False for name, value in kwargs.items()):
        return False
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2):
        return False
    if cache.on_device is None or not cache.on_device.active:
        return torch.compiler.is_compiling()
    batch = cache.on_device.batch
    if _step_input(args, kwargs).shape[0] != batch or (mask is not None and mask.shape[0] != batch):
        return False
    if torch.compiler.is_compiling() or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
        return True
    return bool(cache.on_device.accepts(mask))  # if not, a plain pass serves it or says what is wrong


def _pad_mask(cache: QuantCache, inputs: dict[str, Any]) -> dict[str, Any]:
    """A mask that grew with each step would make `torch.compile` compile twice."""
    mask = inputs.get("attention_mask")
    if cache.bound is None or not isinstance(mask, torch.Tensor) or mask.dim() != 2 or _step_input((), inputs) is None:
        return inputs
    if mask.shape[1] > cache.bound:
        raise ValueError(f"the cache may hold max_cache_len={cache.bound} positions, got {mask.shape[1]}")
    if not cache.decodes_on_device:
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
    return _HANDLERS[name](model, partial(method, *args), cache, kwargs)


@torch.compiler.disable
def _plain_pass(model: Any, method: Callable[..., Any], cache: QuantCache, args: Any, kwargs: Any, warn: bool) -> Any:
    if warn and cache.get_seq_length():
        cache.warn(
            "this decode step runs uncompiled: docs/transformers.md says which ones can be compiled", "compiling"
        )
    return _handle("forward", model, method, cache, args, kwargs)


def _run_forward(model: Any, method: Callable[..., Any], cache: QuantCache, args: Any, kwargs: Any) -> Any:
    if dispatch.is_serving(cache):  # an outer module has begun the pass
        return method(*args, **kwargs)
    like = _step_input(args, kwargs)
    if like is None or not _can_trace(model, cache, args, kwargs):
        return _plain_pass(model, method, cache, args, kwargs, like is not None and torch.compiler.is_compiling())
    run_pass = partial(cache.run_traced, partial(method, *args, **kwargs), kwargs.get("attention_mask"), like)
    return dispatch.serve(model.config.get_text_config(decoder=True), cache, run_pass)


def _call(name: str, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, QuantCache)]
    if not given:
        return method(*args, **kwargs)
    for keyword in KEYWORDS:
        if kwargs.get(keyword) is given[0]:
            kwargs[getattr(model, "_served_by_kvquant", None) or cache_keyword(model)] = kwargs.pop(keyword)
    if name == "forward":
        return _run_forward(model, method, given[0], args, kwargs)
    return _handle(name, model, method, given[0], args, kwargs)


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
                module._served_by_kvquant = cache_keyword(module)
                for name in _HANDLERS:
                    _wrap_on_class(type(module), name)
                # accelerate gives a module a `forward` of its own, which holds the class's from before.
                own = vars(module).get("forward")
                if own is not None and getattr(own, "func", None) is not _call:
                    module.forward = update_wrapper(partial(_call, "forward", module, own), own)
