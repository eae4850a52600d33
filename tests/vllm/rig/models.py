"""Tiny models with random weights. Their vocabulary is small, so that drafts are sometimes right."""

import torch
import transformers

SIZES = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 64, "max_position_embeddings": 32768}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
COMMON = SIZES | HEADS | {"initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
SLIDING, FULL = "sliding_attention", "full_attention"
CONFIGS = {
    "plain": ("qwen3", {"num_hidden_layers": 2}),
    "draft": ("qwen3", {"num_hidden_layers": 1, "head_dim": 48}),
    "eagle": ("llama", {"num_hidden_layers": 1}),
    "options": ("qwen3", {"num_hidden_layers": 6}),
    "deep": ("qwen3", {"num_hidden_layers": 32, "head_dim": 128}),
    "windows": ("qwen3", {"num_hidden_layers": 3}),
    "gemma4": (
        "gemma4_text",
        {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "sliding_window": 100,
            "num_kv_shared_layers": 2,
            "global_head_dim": 512,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", FULL],
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
    ),
}


def save(name, folder):
    kind, fields = CONFIGS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | fields)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    if name == "gemma4":  # it does not scale its scores, and random ones would be far sharper than trained ones
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight.data.fill_(layer.self_attn.head_dim**-0.5)
    weights = model.state_dict()
    if name == "eagle":  # one layer without its first norm, fed with a token and the main model's state
        weights = {
            key.removeprefix("model."): x for key, x in weights.items() if "layers" in key and "input_" not in key
        }
        weights["fc.weight"] = (torch.randn(128, 256) / 16).bfloat16()
    model.save_pretrained(folder / name, state_dict=weights)
    return str(folder / name)


def give_each_layer_an_option():
    """The models that really have these need kernels that the CUDA wheel lacks on a CPU."""
    from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
    from vllm.model_executor.models import qwen3
    from vllm.model_executor.models.utils import extract_layer_index

    def layer(heads, head_dim, scale, *, prefix, num_kv_heads, cache_config, **unused):
        common = {"num_kv_heads": num_kv_heads, "cache_config": cache_config}
        index = extract_layer_index(prefix)
        if index == 0:
            return ChunkedLocalAttention(heads, head_dim, scale, 128, prefix=prefix, **common)
        options = {
            1: {"sinks": torch.linspace(2, 6, heads), "per_layer_sliding_window": 70},
            2: {"logits_soft_cap": 1.0},
            3: {"alibi_slopes": [0.3, 0.1, 0.01, 0.001]},
            4: {"kv_sharing_target_layer_name": prefix.replace("layers.4", "layers.2")},
        }
        return Attention(heads, head_dim, scale, prefix=prefix, **options.get(index, {}), **common)

    qwen3.Attention = layer


def give_two_layers_a_window():
    """vLLM's Qwen3 ignores `layer_types`. A draft model's one layer keeps all tokens."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models import qwen3

    def layer(*args, prefix, **kwargs):
        slides = prefix.startswith(("model.layers.0", "model.layers.2"))
        return Attention(*args, prefix=prefix, **kwargs | {"per_layer_sliding_window": 100 if slides else None})

    qwen3.Attention = layer


def save_looped(name, folder):
    """Only a config, of a model that vLLM does not run layer by layer as it was built."""
    from vllm.transformers_utils.configs.dory import DoryConfig

    sizes = SIZES | HEADS | {"dtype": "bfloat16"}
    if name == "dory":
        rope = {FULL: {"rope_type": "default", "rope_theta": 1e4}}
        fields = {"num_hidden_layers": 9, "layer_types": [FULL] * 9, "n_recurrent_loops": 2, "rope_parameters": rope}
        config = DoryConfig(architectures=["DoryForCausalLM"], **fields, **sizes)
    else:
        fields = sizes | {"num_hidden_layers": 2, "head_dim": 32}
        config = transformers.LlamaConfig(architectures=["IQuestLoopCoderForCausalLM"], **fields)
    config.save_pretrained(folder / name)
    return str(folder / name)


def fill_weights(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(0, 0.08) if weight.dim() == 2 else weight.data.fill_(0.02)


def skip_linear_attention():
    """The same holds for it. Its blocks are still allocated, which is what the pages must live beside."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention._cpu_gdn_attention_nonspec = lambda *args, **kwargs: None
    # With these instructions vLLM would pack the convolution's weight, by an operation that its CUDA wheel lacks.
    torch.cpu._is_avx512_bf16_supported = lambda: False
