"""Configs as they are published: unknown types, other names, flat and nested files, and those that run away."""

import json

import pytest
import torch
from model_configs import DEEPSEEK, LLAMA_70B, config
from transformers import AutoConfig, AutoModel, DynamicCache

from kvquant import estimate
from kvquant.model.architecture import Architecture
from kvquant.model.rules import read_architecture
from kvquant.sizing.deployment import DENSE, Deployment
from kvquant.sizing.gpus import parse_gpu

S, F = "sliding_attention", "full_attention"
NEW = config("brand_new", 4, 8, 2, 512)
LAYER = 4 * 2 * 64  # bytes a token, in one of its layers
LATENT = {"kv_lora_rank": 96, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64}
DELTA = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128}
DELTA |= {"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "full_attention_interval": 4}
BLOCKS = [{"attention": {"n_heads_in_group": group, "no_op": group is None}} for group in (4, None, 8, 1)]
GLM = {"num_layers": 4, "num_attention_heads": 8, "kv_channels": 64, "hidden_size": 256}
CASES = {
    "an unknown type": (NEW, 4000 * LAYER),
    "params.json": ({"dim": 512, "n_layers": 4, "n_heads": 8, "n_kv_heads": 2}, 4000 * LAYER),
    "GPT-2's names": ({"model_type": "new", "n_embd": 128, "n_layer": 4, "n_head": 2, "n_head_kv": None}, 4000 * LAYER),
    "query groups": (GLM | {"multi_query_attention": True, "multi_query_group_num": 2}, 4000 * LAYER),
    "query groups, off": (GLM | {"multi_query_attention": False, "multi_query_group_num": 2}, 16_000 * LAYER),
    "nested in an unknown type": ({"model_type": "new_vl", "llm_config": NEW}, 4000 * LAYER),
    "nested in a flat type": ({"model_type": "mistral", "text_config": NEW}, 4000 * LAYER),
    "unknown in a known type": ({"model_type": "llava", "text_config": NEW}, 4000 * LAYER),
    "flat, of a nesting type": (config("gemma3", 2, 8, 2, 512, head_dim=64, sliding_window=10), 20 * LAYER),
    "flat, beside a vision part": (
        config("gemma3", 2, 8, 2, 512, head_dim=64, sliding_window=10, layer_types=[S, F], vision_config={}),
        1010 * LAYER,
    ),
    "a borrowed class's pattern": (
        NEW | {"architectures": ["Gemma2ForCausalLM"], "head_dim": 64, "sliding_window": 10},
        2020 * LAYER,
    ),
    "a window for all": (NEW | {"sliding_window": 10}, 40 * LAYER),
    "a window, off": (NEW | {"sliding_window": 10, "use_sliding_window": False}, 4000 * LAYER),
    "a window's period": (NEW | {"sliding_window": 10, "sliding_window_pattern": 4}, 1030 * LAYER),
    "a window's letters": (NEW | {"sliding_window": 10, "sliding_window_pattern": "LG"}, 2020 * LAYER),
    "windows that repeat": (NEW | {"sliding_window": [None, 10]}, 2020 * LAYER),
    "types for draft layers too": (
        NEW | {"sliding_window": 10, "layer_types": [F, S, S, S, F], "num_nextn_predict_layers": 1},
        1030 * LAYER,
    ),
    "sliding layers' own heads": (
        NEW | {"sliding_window": 10, "hybrid_layer_pattern": [0, 1, 1, 0], "swa_num_key_value_heads": 4},
        2040 * LAYER,
    ),
    "heads by layer": (NEW | {"num_key_value_heads": [2, 2, 4, 8]}, 8000 * LAYER),
    "pruned blocks": (NEW | {"num_key_value_heads": None, "block_configs": BLOCKS}, 5500 * LAYER),
    "an indexer": (NEW | LATENT | {"index_head_dim": 16}, 2000 * 4 * (128 + 16)),
    "shared indexers": (
        NEW | LATENT | {"index_head_dim": 16, "indexer_types": ["full", "shared"] * 2},
        2000 * (4 * 128 + 2 * 16),
    ),
    "compressed keys": (
        config("brand_new", 3, 8, 1, 512, index_head_dim=16, sliding_window=10, compress_ratios=[0, 4, 128]),
        2 * (3 * 10 * 64 + 250 * (64 + 16) + 7 * 64),
    ),
}


@pytest.mark.parametrize(("fields", "size"), CASES.values(), ids=CASES)
def test_a_file_is_sized_from_its_own_fields(fields, size):
    assert estimate(fields, 1000).dense_bytes == size


def test_a_folder_may_have_params_json(tmp_path):
    (tmp_path / "params.json").write_text(json.dumps(CASES["params.json"][0]))
    assert estimate(tmp_path, 1).dense_bytes == 4 * LAYER


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        (NEW, "does not know 'brand_new'"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "omits num_hidden_layers"),
        (NEW | {"layer_types": ["hybrid"] * 4}, "state of 4 layers is not counted"),
        (NEW | {"max_position_embeddings": 999}, "1,000 is beyond the 999 tokens"),
        (NEW | {"index_head_dim": 16}, "cannot store sparse attention with an indexer"),
    ],
)
def test_what_is_assumed_is_said(fields, note):
    assert note in " ".join(estimate(fields, 1000).notes)


def test_yarn_stretches_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 800}
    assert read_architecture(NEW | {"max_position_embeddings": 999, "rope_scaling": yarn}).max_context == 3200


@pytest.mark.parametrize(
    "more",
    [{"mamba_d_state": 16}, {"cross_attention_layers": [1]}, {"layer_types": ["odd"] * 4}, {"use_cla": True}],
    ids=str,
)
def test_an_unknown_mechanism_is_refused(more):
    with pytest.raises(NotImplementedError, match=f"'brand_new' is not understood: .*{next(iter(more))}"):
        estimate(NEW | more, 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gemma3"}, "lacks the field num_hidden_layers"),
        (LLAMA_70B | {"num_labels": 10**9}, "num_labels must be at most 65,536"),
        ({"model_type": "qwen3_vl", "vision_config": {"depth": 10**7}}, "depth must be at most 1,024"),
        (LLAMA_70B | {"audio": {"depths": [2, 10**7]}}, "depths must be at most 1,024"),
        (DEEPSEEK | {"n_routed_experts": 10**8}, "n_routed_experts must be at most 65,536"),
        (LLAMA_70B | {"x": json.loads("[" * 40 + "]" * 40)}, "may nest 32 levels"),
        (NEW | {"sliding_window": "wide"}, "sliding_window must be an integer, got 'wide'"),
        (NEW | {"layer_types": [F]}, "an entry for each of 4 layers, got 1"),
        (NEW | {"num_key_value_heads": 3}, "8 query heads must be a multiple of its KV heads, got 3"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        estimate(fields, 1)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("qwen3_next", {"num_hidden_layers": 4}),
        ("jamba", {"num_hidden_layers": 5}),
        ("falcon_h1", {"num_hidden_layers": 2}),
        ("nemotron_h", {}),
        ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1]}),
    ],
)
def test_recurrent_state_is_what_transformers_keeps(kind, fields):
    whole = AutoConfig.for_model(kind, **fields)
    cache = DynamicCache(config=whole)
    with torch.device("meta"):
        model = AutoModel.from_config(whole, dtype=torch.bfloat16, attn_implementation="eager")
    model.eval()(torch.zeros(1, 5, dtype=torch.long, device="meta"), past_key_values=cache)

    def elements(name):
        states = [x for layer in cache.layers for x in getattr(layer, name, {}).values()]
        return sum(x.numel() for x in states if x is not None)

    assert estimate(whole, 5).state_bytes == 4 * elements("recurrent_states") + 2 * elements("conv_states") > 0


def test_recurrent_state_limits_the_batch():
    fields = config("brand_new", 64, 24, 4, 5120, head_dim=256, **DELTA)
    each = 48 * (4 * 48 * 128 * 128 + 2 * 10_240 * 4)
    assert (estimate(fields, 1, batch=3).state_bytes, estimate(fields, 1, tp=2).state_bytes) == (3 * each, each // 2)
    plan = Deployment(read_architecture(fields), 2048, 1, 1, (), 55 * 10**9, 77 * 10**9)
    assert plan.fit(DENSE)["largest_batch"] == 22 * 10**9 // (each + 2048 * 65_536)


@pytest.mark.parametrize("tp", [7, 8, 14])
def test_a_split_that_cannot_run_is_refused(tp):
    with pytest.raises(ValueError, match=f"one of 1, 2, 4, 28, got {tp}"):
        estimate(config(None, 2, 28, 4, 3584), 1, tp=tp)


def test_cards_needed_skips_splits_that_cannot_run():
    plan = Deployment(Architecture.from_shape(64, 8, 128, 40), 1024, 1, 1, (), 95 * 10**9, parse_gpu("l4") * 9 // 10)
    assert plan.cards_needed(DENSE) == 8


def test_cards_as_people_name_them():
    names = "B200", "b300-288gb", "NVIDIA GeForce RTX 5090", "RTX PRO 6000"
    assert [parse_gpu(name) >> 20 for name in names] == [183_359, 275_040, 32_607, 97_887]
