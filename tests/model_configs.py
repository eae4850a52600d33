"""The fields that decide the cache sizes of some well-known models."""


def config(kind, layers, heads, kv_heads, hidden, **more):
    sizes = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": hidden,
    }
    return {"model_type": kind} | sizes | more


LLAMA_70B = config("llama", 80, 64, 8, 8192)
DEEPSEEK = config(
    "deepseek_v3", 61, 128, 128, 7168, kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128
)
GEMMA_4 = config(
    "gemma4_text", 6, 32, 16, 5376, head_dim=256, global_head_dim=512, num_global_key_value_heads=4,
    attention_k_eq_v=True, sliding_window=1024, layer_types=["sliding_attention"] * 5 + ["full_attention"],
)  # fmt: skip
