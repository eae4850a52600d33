"""Random transformers models that are small enough for any test."""

import torch
from harness import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

COMMON = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.12,  # sharp enough attention that a wrong mask or scale shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": MIXED["layer_types"] * 2,
    "sliding_window": 150,
    "vocab_size_per_layer_input": 97,
}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 150},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 16},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": {"num_key_value_heads": 2, "scale_attn_by_inverse_layer_idx": True},
    "gemma3n_text": SHARING | {"activation_sparsity_pattern": [0.0] * 4, "initializer_range": 0.02},
    "gemma4_text": SHARING | {"global_head_dim": 512, "hidden_size_per_layer_input": 0, "initializer_range": 0.02},
    "llama4_text": {
        "attention_chunk_size": 128,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 32},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def tiny(kind="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **COMMON | ARCHITECTURES.get(kind, {}) | changes)
    model = (
        AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(DEVICE).eval().requires_grad_(False)
    )
    if kind in ("gemma3n_text", "gemma4_text"):  # they do not scale their scores, so random ones would be far too sharp
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.fill_(layer.self_attn.head_dim**-0.5)
    return model


def tiny_with_vision():
    """Token 95 stands for a part of an image, between 94 and 96."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    vision = {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 64, "patch_size": 2}
    ids = {"vision_start_token_id": 94, "image_token_id": 95, "vision_end_token_id": 96, "video_token_id": 93}
    config = AutoConfig.for_model(
        "qwen2_vl", text_config=COMMON | {"rope_parameters": rope}, vision_config=vision, **ids
    )
    return AutoModelForImageTextToText.from_config(config).to(DEVICE).eval().requires_grad_(False)


def tokens(batch, length):
    return torch.randint(2, 97, (batch, length), device=DEVICE)
