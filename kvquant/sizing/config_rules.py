"""The rules that turn a config's fields into an Architecture. They look at fields, never at a model's name."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from kvquant.format import checks
from kvquant.sizing import fields
from kvquant.sizing.architecture import Architecture, Attention
from kvquant.sizing.attention_rules import attention_of
from kvquant.sizing.configs import open_model
from kvquant.sizing.fields import PlainConfig, field, first, not_understood, size
from kvquant.sizing.layer_kinds import CHUNKED, TYPE_LISTS, Kind, layer_kinds, lenders, stated_kinds
from kvquant.sizing.recurrent import recurrent_shape, state_bytes

# Fields of mechanisms that change the cache in ways that the rules do not cover.
NOT_UNDERSTOOD = re.compile("cross_att|_cycles$|loop_num|_loops$|ut_steps|lsh_|mem_len|^use_cla$|kv_reuse")
# Fields that betray layers of several kinds. Without a class, only the config can say which layer is which.
MIXED_LAYERS = re.compile(
    "mamba|^ssm_|rwkv|lstm|linear_(attn|conv|key|num)|hybrid|^layer_group_size|interleaved_sliding|sliding_window_layers"
    "|^swa_|full_att|global_attn_(idx|layers)|local_attention|compress_ra|block_types|mixer_types"
)


def _layer_count(config: Any) -> int:
    return size(config, *fields.LAYERS, high=checks.MAX_LAYERS)


def _check_understood(whole: Any, config: Any) -> None:
    guessing = isinstance(config, PlainConfig) and stated_kinds(config, _layer_count(config)) is None
    for name, value in config.to_dict().items():
        if value and NOT_UNDERSTOOD.search(name):
            raise not_understood(whole, f"it has the field {name}")
        if value and guessing and MIXED_LAYERS.search(name):
            raise not_understood(whole, f"it has the field {name}, but does not say which layers that applies to")


def _attention_layers(config: Any, per_layer: list[Any], kinds: list[Kind]) -> tuple[Attention, ...]:
    lender_of = lenders(config, kinds)
    layers: list[Attention] = []
    positions: dict[int | None, int] = {}  # of the layers with keys of their own, by their number in the model
    for index, kind in enumerate(kinds):
        if kind.reach is None:
            continue
        layer = attention_of(per_layer[index], kind, index)
        if index not in lender_of:
            positions[index] = len(layers)
        elif lender_of[index] in positions:
            position = positions[lender_of[index]]
            lender = layers[position]
            layer = replace(lender, q_heads=layer.q_heads, index=index, indexer=layer.indexer, reads_from=position)
        else:
            raise not_understood(config, f"its layer {index} reads keys that no earlier layer makes")
        layers.append(layer)
    return tuple(layers)


def _state(per_layer: list[Any], kinds: list[Kind]) -> tuple[int, tuple[str, ...]]:
    """One sequence's recurrent state in bytes, and a note if some is left out."""
    total = unknown = 0
    for layer, kind in zip(per_layer, kinds, strict=True):
        if not kind.recurrent:
            continue
        if shape := recurrent_shape(layer, beside_attention=kind.reach is not None):
            total += state_bytes(layer, shape)
        else:
            unknown += 1
    note = f"The recurrent state of {unknown} layers is not counted, since the config does not give its size."
    return total, (note,) if unknown else ()


def _context(config: Any) -> int | None:
    """The positions that the model is made for. YaRN stretches them, whether or not the main field follows."""
    stated = first(config, *fields.CONTEXT)
    if not isinstance(stated, int) or stated < 1:
        return None
    rope = first(config, "rope_parameters", "rope_scaling")
    factor, original = field(rope, "factor"), field(rope, "original_max_position_embeddings")
    if first(rope, "rope_type", "type") == "yarn" and isinstance(factor, int | float) and isinstance(original, int):
        return int(max(stated, min(factor * original, fields.MAX_SIZE)))
    return stated


def identity(config: Any) -> dict[str, Any]:
    """Fields that saved sequences are compared on. A fine-tuned model has its base's."""
    names = "model_type", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
    stated = config.to_dict()
    found = {name: stated.get(name) for name in names}
    found["rope_theta"] = field(stated.get("rope_parameters") or stated, "rope_theta")
    return {name: value for name, value in found.items() if value and isinstance(value, str | int | float)}


def layers_of(config: Any) -> tuple[list[Any], list[Kind]]:
    """For each layer of a text config: the config as that layer sees it, and its kind."""
    per_layer = fields.layer_configs(config, _layer_count(config))
    return per_layer, layer_kinds(config, per_layer)


def read_architecture(source: Any) -> Architecture:
    """What a model must cache.

    Args:
        source: an Architecture, or anything that `configs.open_model` takes.

    Raises:
        ValueError: a field is missing or out of range.
        NotImplementedError: the model caches in a way that the rules do not cover.
    """
    if isinstance(source, Architecture):
        return source
    model = open_model(source)
    whole = model.config
    if field(whole, "is_encoder_decoder"):
        raise not_understood(whole, "it is an encoder-decoder")
    config = whole.get_text_config(decoder=True)
    _check_understood(whole, config)
    per_layer, kinds = layers_of(config)
    # A recurrent model's class may count its own heads under one of the other names.
    names = fields.Q_HEADS if isinstance(config, PlainConfig) else fields.Q_HEADS[:1]
    if config.model_type and not any(hasattr(per_layer[0], name) for name in names):
        raise not_understood(whole, "it has no attention heads")
    layers = _attention_layers(config, per_layer, kinds)
    if not layers:
        raise not_understood(whole, "none of its layers caches keys and values")
    hidden = size(per_layer[0], *fields.HIDDEN, default=layers[0].q_heads * layers[0].key_dim)
    intermediate = first(per_layer[0], *fields.INTERMEDIATE)
    state, notes = _state(per_layer, kinds)
    return Architecture(
        str(whole.model_type or "this config"),
        len(kinds),
        layers,
        hidden,
        intermediate if isinstance(intermediate, int) else 4 * hidden,
        identity(config),
        state_bytes=state,
        max_context=_context(per_layer[0]),
        notes=model.notes + notes,
    )


def layer_links(config: Any) -> dict[int, tuple[bool, int | None]]:
    """For each layer's number: whether its attention is chunked, and the number of the layer whose keys it reads.

    `config` is a transformers text config. It is never refused: layers of unknown types are neither chunked nor
    readers, and a config that states no layers gives an empty dict.
    """
    reaches = first(config, *TYPE_LISTS)
    try:
        reaches = reaches or [kind.reach for kind in layers_of(config)[1]]
        lender_of = lenders(config, reaches)
    except (ValueError, NotImplementedError):
        lender_of = {}
    return {index: (reach == CHUNKED, lender_of.get(index)) for index, reach in enumerate(reaches or ())}
