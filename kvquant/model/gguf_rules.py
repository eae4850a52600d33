"""A GGUF model's metadata, restated as the config that the other rules read."""

from __future__ import annotations

import re
from typing import Any

from kvquant.format.checks import MAX_LAYERS
from kvquant.model.fields import CHUNKED, FULL, SLIDING, PlainConfig, listed, not_understood, optional, size

# GGUF's keys, after the architecture's name and with _ for each dot, and their names in a config.
NAMES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "rope_freq_base": "rope_theta",
    "attention_key_length": "head_dim",
    "attention_value_length": "v_head_dim",
    "attention_key_length_swa": "swa_head_dim",
    "attention_value_length_swa": "swa_v_head_dim",
    "attention_sliding_window": "sliding_window",
    "attention_shared_kv_layers": "num_kv_shared_layers",
    "attention_indexer_key_length": "index_head_dim",
    "attention_compress_ratios": "compress_ratios",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "ssm_state_size": "mamba_d_state",
    "ssm_inner_size": "mamba_d_ssm",
    "ssm_group_count": "mamba_n_groups",
    "ssm_conv_kernel": "mamba_d_conv",
    "kda_head_dim": "linear_head_dim",
    "shortconv_l_cache": "conv_L_cache",
}
# The files of these architectures do not say which layers slide: llama.cpp knows that every n-th layer is full.
PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4, "llama4": 4, "gemma3n": 5, "gemma3": 6}
CHUNKS = {"llama4": 8192}  # nor do they give this size


def _per_layer(keys: dict[str, Any], name: str, count: int) -> list[Any]:
    """A key that has one value for all layers, or a list."""
    if isinstance(keys.get(name), list):
        return listed(keys, name, length=count) or [None] * count
    return [keys.get(name)] * count


def _sliding(keys: dict[str, Any], architecture: str, count: int) -> list[Any] | None:
    """For each layer, whether it has the window. None if that is not known."""
    pattern = "attention_sliding_window_pattern"
    if isinstance(keys.get(pattern), list):
        return _per_layer(keys, pattern, count)
    period = optional(keys, pattern) or PERIODS.get(architecture)
    return [(index + 1) % period != 0 for index in range(count)] if period else None


def _latent(keys: dict[str, Any]) -> dict[str, Any]:
    """Newer files give the latent's width as the key length, and the heads' widths under keys of their own."""
    rope = size(keys, "rope_dimension_count", low=0)
    return {
        "kv_lora_rank": keys["attention_kv_lora_rank"],
        "qk_rope_head_dim": rope,
        "qk_nope_head_dim": size(keys, "attention_key_length_mla", "attention_key_length") - rope,
        "v_head_dim": size(keys, "attention_value_length_mla", "attention_value_length"),
        "head_dim": None,
    }


def _layer_type(parts: set[str], has_heads: bool, layer_type: str) -> str:
    """`parts` are the names of the layer's tensors. A hybrid's metadata may give heads to its recurrent layers too."""
    recurrent = any(part.startswith(("ssm_", "shortconv")) for part in parts)
    if recurrent:
        return "hybrid" if has_heads and "attn_output" in parts else "linear_attention"
    if not has_heads:
        return "mlp"
    return "indexed_attention" if "indexer" in parts else layer_type


def config_of(metadata: dict[str, Any], tensor_names: frozenset[str]) -> tuple[PlainConfig, tuple[str, ...]]:
    """The config, and notes on what the file leaves open."""
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    keys = {x.removeprefix(prefix).replace(".", "_"): value for x, value in metadata.items() if x.startswith(prefix)}
    keys = {x: int(value) if isinstance(value, float) and value.is_integer() else value for x, value in keys.items()}
    stated = {"model_type": architecture} | {NAMES[key]: value for key, value in keys.items() if key in NAMES}
    if "block_count" not in keys or keys.get("attention_causal") is False or "decoder_start_token_id" in keys:
        raise not_understood(stated, "it is not a decoder-only language model")
    blocks = size(keys, "block_count", high=MAX_LAYERS)
    count = size({"block_count": blocks - optional(stated, "num_nextn_predict_layers")}, "block_count")
    keys["num_nextn_predict_layers"] = blocks - count

    sliding, layer_type, notes = _sliding(keys, architecture, count), SLIDING, []
    if architecture in CHUNKS and stated.get("sliding_window") != 0:
        stated["attention_chunk_size"], layer_type = CHUNKS[architecture], CHUNKED
    elif not stated.get("sliding_window"):
        sliding = None
    elif sliding is None:
        notes.append("The file has a sliding window but does not say for which layers, so all are counted as full.")

    parts: dict[int, set[str]] = {index: set() for index in range(count)}
    for name in tensor_names:
        if (match := re.match(r"blk\.(\d{1,4})\.(\w+)", name)) and int(match[1]) < count:
            parts[int(match[1])].add(match[2])
    heads = _per_layer(keys, "attention_head_count", count)
    kv_heads = _per_layer(keys, "attention_head_count_kv", count)
    types = [
        _layer_type(parts[i], bool(heads[i]) and kv_heads[i] != 0, layer_type if sliding and sliding[i] else FULL)
        for i in range(count)
    ]
    stated |= {
        "num_hidden_layers": count,
        "num_attention_heads": [number or max(filter(None, heads), default=0) for number in heads],
        "num_key_value_heads": kv_heads,
        "swa_num_key_value_heads": None,  # the list above has them
        "linear_conv_kernel_dim": stated.get("mamba_d_conv"),
        "layer_types": None if stated.get("compress_ratios") else types,
    }
    if keys.get("attention_kv_lora_rank"):
        stated |= _latent(keys)
    return PlainConfig(stated), tuple(notes)
