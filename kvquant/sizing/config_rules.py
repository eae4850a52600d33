"""The rules that turn a config's fields into an Architecture. They look at fields, never at a model's name."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from kvquant.format import checks
from kvquant.sizing.architecture import Architecture, Attention
from kvquant.sizing.configs import load_config

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
KINDS = {
    **dict.fromkeys([FULL, "attention", "global", "hybrid"], FULL),
    **dict.fromkeys([SLIDING, "local", "hybrid_sliding"], SLIDING),
    CHUNKED: CHUNKED,
    **dict.fromkeys(["linear_attention", "mamba", "recurrent", "conv", "moe", "mlp"]),  # nothing grows with the context
}
# Fields of mechanisms that change the cache in ways that the rules below do not cover.
NOT_UNDERSTOOD = re.compile(
    "is_encoder_decoder|add_cross_attention|cross_att|block_configs|index(er)?_(head_dim|topk)|compress_ra"
    "|_cycles$|loop_num|_loops$|ut_steps|hybrid_layer_pattern|lsh_|mem_len|attn_layer_|full_attention_interval|hybrid_override"
)
SAID_BY_LAYER_TYPES = ("attn_layer_", "full_attention_interval", "hybrid_override")


def _first(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _size(config: Any, *names: str, default: int | None = None) -> int:
    for name in names:
        if (value := getattr(config, name, None)) is not None:
            return checks.whole(f"the config's {name}", value, 1, 2**31)
    if default is None:
        raise ValueError(f"the config lacks the field {names[0]}")
    return default


def _refuse(config: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"the architecture {config.model_type or 'of this config'!r} is not understood: {reason}"
    )


def _kinds(config: Any, count: int) -> list[str | None]:
    names = _first(config, "layer_types", "layers_block_type", "attention_layers")
    if names is not None:
        if unknown := [name for name in names if name not in KINDS]:
            raise _refuse(config, f"it has layers of the type {unknown[0]!r}")
        if len(names) != count:
            raise ValueError(f"the config must have a type for each of its {count} layers, got {len(names)}")
        windowed = SLIDING if _first(config, "attention_window_size") else FULL  # some name only their one window
        return [windowed if name == "attention" else KINDS[name] for name in names]
    if _first(config, "sliding_window") and getattr(config, "use_sliding_window", True):
        return [SLIDING] * count
    return [CHUNKED if _first(config, "attention_chunk_size") else FULL] * count


def _kv_heads(config: Any, q_heads: int, prefixes: tuple[str, ...]) -> int:
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    nested = _first(getattr(config, "attn_config", None), "kv_n_heads")
    return _size(config, *(f"{p}num_key_value_heads" for p in prefixes), "num_kv_heads", default=nested or q_heads)


def _attention(config: Any, kind: str) -> Attention:
    prefixes = ("swa_", "") if kind == SLIDING else ("",)
    q_heads = _size(config, *(f"{p}num_attention_heads" for p in reversed(prefixes)))
    window = None
    if kind != FULL:
        window = _size(
            config,
            *(
                ["attention_chunk_size"]
                if kind == CHUNKED
                else ["sliding_window", "window_size", "attention_window_size"]
            ),
        )
    if rank := _first(config, "kv_lora_rank"):
        rope = getattr(config, "qk_rope_head_dim", 0)
        key_dim, value_dim = _size(config, "qk_nope_head_dim") + rope, _size(config, "v_head_dim")
        return Attention(q_heads, q_heads, key_dim, value_dim, window, kind == CHUNKED, rank + rope)
    names = *(f"{p}head_dim" for p in prefixes), "attention_head_dim", "kv_channels", "dim_head"
    key_dim = _size(config, *names, default=0) or _size(config, "hidden_size") // q_heads
    value_dim = _size(config, *(f"{p}v_head_dim" for p in prefixes), default=key_dim)
    if kind == SLIDING and value_dim != key_dim and not hasattr(config, "swa_num_key_value_heads"):
        raise _refuse(config, "its sliding layers have a shape of their own, which the config does not state")
    return Attention(q_heads, _kv_heads(config, q_heads, prefixes), key_dim, value_dim, window, kind == CHUNKED)


def _lenders(config: Any, kinds: list[Any]) -> dict[int, int | None]:
    """For each layer that reads another's keys, that layer's number, or None if the model has no such layer."""
    if sources := _first(config, "kv_source_layers"):
        return {index: source for index, source in enumerate(sources) if source != index}
    if modes := _first(config, "kv_sharing_modes"):
        readers = [index for index, mode in enumerate(modes) if str(mode).startswith("reuse")]
    else:
        readers = list(range(len(kinds) - (_first(config, "num_kv_shared_layers") or 0), len(kinds)))
    lenders: dict[int, int | None] = {}
    latest: dict[Any, int] = {}  # a layer reads the last one of its own kind that has keys
    for index, kind in enumerate(kinds):
        if index in readers:
            lenders[index] = latest.get(kind)
        else:
            latest[kind] = index
    return lenders


def _attention_layers(
    whole: Any, per_layer: Any, kinds: list[str | None], lenders: dict[int, int | None]
) -> tuple[Attention, ...]:
    layers: list[Attention] = []
    positions: dict[int | None, int] = {}  # of the layers with keys of their own, by their number in the model
    for index, kind in enumerate(kinds):
        if kind is None:
            continue
        layer = replace(_attention(per_layer[index], kind), index=index)
        if index not in lenders:
            positions[index] = len(layers)
        elif lenders[index] in positions:
            position = positions[lenders[index]]
            layer = replace(layers[position], q_heads=layer.q_heads, index=index, reads_from=position)
        else:
            raise _refuse(whole, f"its layer {index} reads keys that no earlier layer makes")
        layers.append(layer)
    return tuple(layers)


def layer_links(config: Any) -> dict[int, tuple[bool, int | None]]:
    """For each layer's number: whether its attention is chunked, and the number of the layer whose keys it reads.

    `config` is a transformers text config. None is refused: one that states no layers gives an empty dict.
    """
    kinds: list[Any] = _first(config, "layer_types", "layers_block_type", "attention_layers")
    if kinds is None:
        count = _first(config, "num_hidden_layers")
        kinds = _kinds(config, count) if isinstance(count, int) else []
    lenders = _lenders(config, kinds)
    return {index: (kind == CHUNKED, lenders.get(index)) for index, kind in enumerate(kinds)}


def _identity(config: Any) -> dict[str, Any]:
    """Fields that saved sequences are compared on. A fine-tuned model has its base's."""
    names = "model_type", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
    fields = config.to_dict()
    found = {name: fields.get(name) for name in names}
    found["rope_theta"] = (fields.get("rope_parameters") or fields).get("rope_theta")
    return {name: value for name, value in found.items() if value and isinstance(value, str | int | float)}


def read_architecture(source: Any) -> Architecture:
    """`source` is an Architecture, or anything that `load_config` takes."""
    if isinstance(source, Architecture):
        return source
    whole = load_config(source)
    if getattr(whole, "is_encoder_decoder", False):
        raise _refuse(whole, "it is an encoder-decoder")
    config = whole.get_text_config(decoder=True)
    typed = _first(config, "layer_types", "layers_block_type") is not None
    for name, value in config.to_dict().items():
        if value and NOT_UNDERSTOOD.search(name) and not (typed and name.startswith(SAID_BY_LAYER_TYPES)):
            raise _refuse(whole, f"it has the field {name}")

    count = checks.whole("the config's num_hidden_layers", _size(config, "num_hidden_layers"), 1, checks.MAX_LAYERS)
    kinds = _kinds(config, count)
    per_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * count
    if config.model_type and not any(hasattr(layer, "num_attention_heads") for layer in per_layer[:1]):
        raise _refuse(whole, "it has no attention heads")
    layers = _attention_layers(whole, per_layer, kinds, _lenders(config, kinds))
    if not layers:
        raise _refuse(whole, "none of its layers caches keys and values")
    hidden = _size(config, "hidden_size", default=layers[0].q_heads * layers[0].key_dim)
    intermediate = getattr(per_layer[0], "intermediate_size", None)
    return Architecture(
        whole.model_type or "this config",
        count,
        layers,
        hidden,
        intermediate if isinstance(intermediate, int) else 4 * hidden,
        _identity(config),
    )
