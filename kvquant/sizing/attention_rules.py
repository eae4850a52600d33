"""The shape of one attention layer, from the config as that layer sees it."""

from __future__ import annotations

from typing import Any

from kvquant.format import checks
from kvquant.sizing.architecture import Attention, Extra
from kvquant.sizing.fields import (
    HEAD_DIM,
    HIDDEN,
    KV_HEADS,
    Q_HEADS,
    WINDOW,
    field,
    first,
    listed,
    not_understood,
    optional,
    size,
    whole,
)
from kvquant.sizing.layer_kinds import CHUNKED, FULL, SLIDING, Kind


def _names(kind: Kind, *names: str) -> tuple[str, ...]:
    """Sliding layers may have sizes of their own, which win."""
    own = f"swa_{names[0]}", f"attention_other_setting.{names[0]}"
    return (*own, *names) if kind.reach == SLIDING else names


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
    if kind.reach != FULL:
        window = size(config, "attention_chunk_size") if kind.reach == CHUNKED else size(config, *WINDOW)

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
        if kind.reach == SLIDING and value_dim != key_dim and not hasattr(config, "swa_num_key_value_heads"):
            raise not_understood(config, "its sliding layers have a shape of their own, which it does not state")
    if q_heads % kv_heads:
        raise ValueError(f"the config's {q_heads} query heads must be a multiple of its KV heads, got {kv_heads}")

    compression = _compression(config, index)
    if compression is not None:  # such a model uses one vector as both key and value
        latent = kv_heads * key_dim
    compressed = Extra(kv_heads * key_dim, compression) if compression else None
    indexer = _indexer(config, kind, index, compression)
    chunked = kind.reach == CHUNKED
    return Attention(
        q_heads, kv_heads, key_dim, value_dim, window, chunked, latent, index, indexer=indexer, compressed=compressed
    )
