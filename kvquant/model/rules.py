"""The rules that turn a config's fields into an Architecture. They look at fields, never at a model's name."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

from kvquant.format import checks
from kvquant.model import fields, identity
from kvquant.model.architecture import Architecture, Attention, Extra
from kvquant.model.configs import open_model
from kvquant.model.fields import (
    CHUNKED,
    FULL,
    HEAD_DIM,
    HIDDEN,
    KV_HEADS,
    Q_HEADS,
    SLIDING,
    WINDOW,
    PlainConfig,
    field,
    first,
    listed,
    not_understood,
    optional,
    size,
    whole,
)

TYPE_LISTS = "layer_types", "layers_block_type", "attention_layers"


class Kind(NamedTuple):
    layer_type: str | None  # FULL, SLIDING or CHUNKED, or None without attention
    recurrent: bool = False  # it keeps a state of fixed size
    indexed: bool = False  # an indexer chooses the tokens that it attends to


RECURRENT, NOTHING, INDEXED = Kind(None, recurrent=True), Kind(None), Kind(FULL, indexed=True)
KINDS = {
    **dict.fromkeys([FULL, "attention", "global"], Kind(FULL)),
    **dict.fromkeys([SLIDING, "local", "heavily_compressed_attention"], Kind(SLIDING)),
    **dict.fromkeys(["linear_attention", "mamba", "recurrent", "conv"], RECURRENT),
    **dict.fromkeys(["moe", "mlp"], NOTHING),
    **dict.fromkeys(
        ["indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"], INDEXED
    ),
    CHUNKED: Kind(CHUNKED),
    "compressed_sparse_attention": Kind(SLIDING, indexed=True),
    "hybrid": Kind(FULL, recurrent=True),
    "hybrid_sliding": Kind(SLIDING, recurrent=True),
}
# Fields with a code for each layer. Those before `layer_types` win, since a class fills that one with its default.
CODES: dict[str, dict[Any, Kind]] = {
    "hybrid_layer_pattern": {0: Kind(FULL), 1: Kind(SLIDING)},
    **dict.fromkeys(TYPE_LISTS, KINDS),
    "hybrid_override_pattern": {"*": Kind(FULL), "M": RECURRENT, "-": NOTHING, "E": NOTHING},
    "attn_type_list": {0: RECURRENT, 1: Kind(FULL)},
    "sparse_attention_config.sparse_attention_freq": {0: Kind(FULL), 1: INDEXED},
    "compress_ratios": {0: Kind(SLIDING), 4: Kind(SLIDING, indexed=True), 128: Kind(SLIDING)},
}


def stated_kinds(config: Any, count: int) -> list[Kind] | None:
    """Each layer's kind, if the config has a field that tells its layers apart."""
    for name, codes in CODES.items():
        if given := listed(config, name, length=count):
            for code in given:
                if not isinstance(code, str | int) or code not in codes:
                    raise not_understood(config, f"its {name} has layers of the type {code!r:.60}")
            if first(config, "attention_window_size"):  # all its attention has this one window
                codes = codes | {"attention": Kind(SLIDING)}
            return [codes[code] for code in given]
    if (attending := _among_recurrent(config, count)) is not None:
        return [Kind(FULL) if index in attending else RECURRENT for index in range(count)]
    return None


def _among_recurrent(config: Any, count: int) -> Any:
    """The numbers of the attention layers, in a config that says that the others are recurrent."""
    if numbers := listed(config, "linear_attn_config.full_attn_layers"):
        return [whole("full_attn_layers", number) - 1 for number in numbers]
    if period := optional(config, "full_attention_interval"):
        return range(period - 1, count, period)
    if period := optional(config, "attn_layer_period"):
        return range(optional(config, "attn_layer_offset"), count, period)
    return listed(config, "attn_layer_indices", "full_attn_idxs")


def _slides(layer: Any, index: int) -> bool:
    if not isinstance(layer, PlainConfig):  # a class that mixes its layers gives their types
        return bool(first(layer, "sliding_window") and getattr(layer, "use_sliding_window", True))
    if not first(layer, *WINDOW) or field(layer, "use_sliding_window") is False:
        return False
    pattern = field(layer, "sliding_window_pattern")
    if pattern and isinstance(pattern, str):  # such as LLLG, for local and global
        return pattern[index % len(pattern)] == "L"
    if period := optional(layer, "sliding_window_pattern", "global_attn_every_n_layers"):
        return (index + 1) % period != 0
    return index >= size(layer, "max_window_layers", default=0, low=0)


def layer_kinds(config: Any, layers: list[Any]) -> list[Kind]:
    """`layers` are the config as each layer sees it."""
    if stated := stated_kinds(config, len(layers)):
        return stated
    kinds = []
    for index, layer in enumerate(layers):
        if field(layer, "no_attention"):
            kinds.append(NOTHING)
        elif _slides(layer, index):
            kinds.append(Kind(SLIDING))
        elif first(layer, "attention_chunk_size"):
            kinds.append(Kind(CHUNKED))
        else:
            kinds.append(Kind(FULL, indexed=bool(first(layer, "index_head_dim", "indexer_head_dim"))))
    return kinds


def kv_sources(config: Any, kinds: list[Any]) -> dict[int, int | None]:
    """For each layer that reads another's keys, that layer's number, or None if the model has no such layer."""
    count = len(kinds)
    if sources := listed(config, "kv_source_layers", length=count):
        numbers = [whole("kv_source_layers", source, 0) for source in sources]
        return {index: source for index, source in enumerate(numbers) if source != index}
    if modes := listed(config, "kv_sharing_modes", length=count):
        readers = [str(mode).startswith("reuse") for mode in modes]
    else:
        own = count - optional(config, "num_kv_shared_layers")
        readers = [index >= own for index in range(count)]
    found: dict[int, int | None] = {}
    latest: dict[Any, int] = {}  # a layer reads the last one of its own kind that has keys
    for index, kind in enumerate(kinds):
        if readers[index]:
            found[index] = latest.get(kind)
        else:
            latest[kind] = index
    return found


def _names(kind: Kind, *names: str) -> tuple[str, ...]:
    """Sliding layers may have sizes of their own, which win."""
    own = f"swa_{names[0]}", f"attention_other_setting.{names[0]}"
    return (*own, *names) if kind.layer_type == SLIDING else names


def _size(config: Any, kind: Kind, *names: str, default: int | None = None) -> int:
    if default is None and all(field(config, name) is None for name in _names(kind, *names)):
        raise ValueError(f"the config lacks the field {names[0]}")
    return size(config, *_names(kind, *names), default=default)


def _kv_heads(config: Any, kind: Kind, q_heads: int) -> int:
    if field(config, "multi_query") and not field(config, "new_decoder_architecture"):
        return 1
    if field(config, "multi_query_attention"):
        return size(config, "multi_query_group_num", default=1)
    if field(config, "attn_config.attn_type") == "multiquery_attention":
        return 1
    return _size(config, kind, *KV_HEADS, "attn_config.kv_n_heads", default=q_heads)


def _entry(config: Any, name: str, index: int) -> Any:
    entries = listed(config, name) or []
    return entries[index] if index < len(entries) else None


def _compression(config: Any, index: int) -> int | None:
    """The tokens that one compressed key stands for: 0 if the layer has none, and None if the model has none."""
    if first(config, "compress_rates"):
        return optional(config, f"compress_rates.{_entry(config, 'layer_types', index)}")
    if first(config, "compress_ratios"):
        return whole("compress_ratios", _entry(config, "compress_ratios", index), 0)
    return None


def _indexer(config: Any, kind: Kind, index: int, compression: int | None) -> Extra | None:
    if not kind.indexed or _entry(config, "indexer_types", index) == "shared":
        return None
    width = optional(config, "index_head_dim", "indexer_head_dim", "sparse_attention_config.sparse_index_dim")
    if not width:
        raise not_understood(config, "it has an indexer, but does not state the width of its keys")
    shared = first(config, "index_topk_pattern") or optional(config, "index_topk_freq") > 1
    if shared and not first(config, "indexer_types"):
        raise not_understood(config, "its layers share indexers, but it does not list them in indexer_types")
    stride = compression or size(config, "indexer_compress_ratio", "index_kpool", default=1)
    return Extra(width * size(config, "indexer_kv_heads", default=1), stride)


def attention_of(config: Any, kind: Kind, index: int) -> Attention:
    """The layer numbered `index`, as if it had keys of its own."""
    q_heads = whole(Q_HEADS[0], _size(config, kind, *Q_HEADS), 1, checks.MAX_HEADS)
    window = None
    if kind.layer_type != FULL:
        window = size(config, "attention_chunk_size") if kind.layer_type == CHUNKED else size(config, *WINDOW)

    latent = None
    if first(config, "kv_lora_rank"):
        rotates = _entry(config, "no_rope_layers", index) != 0  # despite the name, 0 marks a layer without RoPE
        rope = optional(config, *_names(kind, "qk_rope_head_dim")) if rotates else 0
        key_dim = optional(config, *_names(kind, "qk_nope_head_dim")) + rope
        value_dim = _size(config, kind, "v_head_dim", default=size(config, *HIDDEN, default=1) // q_heads)
        kv_heads, latent = q_heads, _size(config, kind, "kv_lora_rank") + rope
    else:
        key_dim = _size(config, kind, *HEAD_DIM, default=0) or whole("head_dim", size(config, *HIDDEN) // q_heads)
        value_dim = _size(config, kind, "v_head_dim", default=key_dim)
        kv_heads = _kv_heads(config, kind, q_heads)
        if kind.layer_type == SLIDING and value_dim != key_dim and not hasattr(config, "swa_num_key_value_heads"):
            raise not_understood(config, "its sliding layers have a shape of their own, which it does not state")
    if q_heads % kv_heads:
        raise ValueError(f"the config's {q_heads} query heads must be a multiple of its KV heads, got {kv_heads}")

    compression = _compression(config, index)
    if compression is not None:  # such a model uses one vector as both key and value
        latent = kv_heads * key_dim
    compressed = Extra(kv_heads * key_dim, compression) if compression else None
    indexer = _indexer(config, kind, index, compression)
    aligned = kind.layer_type == CHUNKED
    return Attention(
        q_heads, kv_heads, key_dim, value_dim, window, aligned, latent, index, indexer=indexer, compressed=compressed
    )


class RecurrentShape(NamedTuple):
    width: int  # of the layer's output, before it is projected back
    depth: int  # numbers of state for each of those channels
    conv_channels: int
    conv_tokens: int  # the last tokens, which a short convolution reads


def _mamba(config: Any, depth: int) -> RecurrentShape:
    width = optional(config, "mamba_d_ssm") or optional(config, "mamba_num_heads") * optional(config, "mamba_head_dim")
    width = width or size(config, "mamba_expand", "expand") * size(config, *HIDDEN)
    groups = optional(config, "mamba_n_groups", "mamba_ngroups", "n_groups")  # the first Mamba has none
    return RecurrentShape(width, depth, width + 2 * groups * depth, size(config, "mamba_d_conv", "conv_kernel"))


def _linear_attention(config: Any) -> RecurrentShape:
    """Heads and widths that the config does not give these layers are those of its attention layers."""
    heads = "linear_num_heads", "linear_attn_config.num_heads", *Q_HEADS
    dims = "linear_head_dim", "linear_attn_config.head_dim", *HEAD_DIM
    usual = size(config, *HIDDEN) // size(config, *Q_HEADS)
    key_dim = size(config, "linear_key_head_dim", *dims, default=usual)
    value_dim = size(config, "linear_value_head_dim", *dims, default=usual)
    keys = size(config, "linear_num_key_heads", *heads) * key_dim
    values = size(config, "linear_num_value_heads", *heads) * value_dim
    kernel = "linear_conv_kernel_dim", "linear_attn_config.short_conv_kernel_size", "short_conv_kernel_size"
    return RecurrentShape(values, key_dim, 2 * keys + values, optional(config, *kernel))


def recurrent_shape(config: Any, beside_attention: bool) -> RecurrentShape | None:
    """None if the config does not say what the layer keeps."""
    if depth := optional(config, "mamba_d_state", "ssm_state_size", "state_size"):
        return _mamba(config, depth)
    if tokens := optional(config, "conv_L_cache"):
        return RecurrentShape(size(config, *HIDDEN), 0, size(config, *HIDDEN), tokens)
    if width := optional(config, "lru_width"):
        return RecurrentShape(width, 1, width, optional(config, "conv1d_width"))
    return None if beside_attention else _linear_attention(config)


def state_bytes(config: Any, shape: RecurrentShape) -> int:
    """The state is a long sum, so it has 32 bits unless the config says otherwise. The convolution's tokens have 16."""
    narrow = str(first(config, "mamba_ssm_dtype", "mamba_ssm_cache_dtype")).endswith("float16")
    return (2 if narrow else 4) * shape.width * shape.depth + 2 * shape.conv_channels * shape.conv_tokens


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
    kv_source_of = kv_sources(config, kinds)
    layers: list[Attention] = []
    positions: dict[int | None, int] = {}  # of the layers with keys of their own, by their number in the model
    for index, kind in enumerate(kinds):
        if kind.layer_type is None:
            continue
        layer = attention_of(per_layer[index], kind, index)
        if index not in kv_source_of:
            positions[index] = len(layers)
        elif kv_source_of[index] in positions:
            position = positions[kv_source_of[index]]
            kv_source = layers[position]
            layer = replace(kv_source, q_heads=layer.q_heads, index=index, indexer=layer.indexer, reads_from=position)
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
        if shape := recurrent_shape(layer, beside_attention=kind.layer_type is not None):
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
        identity.of_config(config),
        state_bytes=state,
        max_context=_context(per_layer[0]),
        notes=model.notes + notes,
    )


class Link(NamedTuple):
    """What a cache must know of a layer besides its shape."""

    aligned: bool = False  # whether it has an attention chunk
    kv_source: int | None = None  # the number of the layer whose keys it reads
    attends: bool = True


def layer_links(config: Any) -> dict[int, Link]:
    """By the layers' numbers, for a transformers text config.

    It is never refused: a layer of an unknown type is a plain one, and a config that states no layers gives none.
    """
    types = first(config, *TYPE_LISTS)
    try:
        types = types or [kind.layer_type for kind in layers_of(config)[1]]
        sources = kv_sources(config, types)
    except (ValueError, NotImplementedError):
        sources = {}
    return {
        index: Link(name == CHUNKED, sources.get(index), attends=KINDS.get(name) != RECURRENT)
        for index, name in enumerate(types or ())
    }
