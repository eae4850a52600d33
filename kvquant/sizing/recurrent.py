"""The state that a Mamba, linear-attention or convolution layer keeps for each sequence."""

from __future__ import annotations

from typing import Any, NamedTuple

from kvquant.sizing.fields import HEAD_DIM, HIDDEN, Q_HEADS, first, optional, size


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
