"""The estimator: published sizes, architectures by rule, and agreement with the real cache."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_configs import DEEPSEEK, GEMMA_4, LLAMA_70B, config
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from kvquant import PagedQuantCache, estimate
from kvquant.format.units import parse_count
from kvquant.model.architecture import Architecture, Attention
from kvquant.model.rules import read_architecture
from kvquant.sizing.deployment import DENSE, Deployment
from kvquant.sizing.gpus import parse_gpu


@pytest.mark.parametrize(
    ("fields", "tokens", "batch", "size"),
    [
        (config("llama", 32, 32, 32, 4096), 2048, 1, 1_073_741_824),
        (config("llama", 32, 32, 32, 4096), 2048, 32, 32 << 30),
        (LLAMA_70B, 4096, 8, 10_737_418_240),
        (LLAMA_70B | {"num_key_value_heads": 64}, 4096, 8, 80 << 30),
        (LLAMA_70B, 131_072, 1, 40 << 30),
        (config("llama", 32, 32, 1, 4096), 1, 1, 16_384),
        (config("llama", 40, 40, 8, 5120), 1, 1, 163_840),
        (LLAMA_70B, 1, 1, 327_680),
        (LLAMA_70B | {"model_type": None}, 1, 1, 327_680),
        (config("qwen3", 28, 16, 8, 1024, head_dim=128), 1, 1, 114_688),
        (config("qwen2", 2, 4, 2, 256, sliding_window=8, use_sliding_window=False), 100, 1, 100 * 1024),
        (config("mistral", 32, 32, 8, 4096, sliding_window=4096), 32_768, 1, 4096 * 131_072),
        ({"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12}, 1, 1, 36_864),
        (config("falcon", 32, 71, None, 4544, multi_query=True), 1, 1, 8192),
        (config("falcon", 60, 128, None, 8192, num_kv_heads=8, new_decoder_architecture=True), 1, 1, 122_880),
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 34, "sliding_window": 1024}},
            2048,
            1,
            4096 * (5 * 2048 + 29 * 1024),
        ),
        (GEMMA_4, 2048, 1, 8192 * 2048 + 5 * 16_384 * 1024),
        (
            config("llama4_text", 8, 40, 8, 5120, head_dim=128, attention_chunk_size=8192),
            10_000,
            1,
            4096 * (2 * 10_000 + 6 * 8192),
        ),
        (config("jamba", 32, 32, 8, 4096, attn_layer_period=8, attn_layer_offset=4), 1, 1, 4 * 4096),
        (DEEPSEEK, 1, 1, 70_272),
    ],
)
def test_known_sizes(fields, tokens, batch, size):
    assert (
        estimate({name: value for name, value in fields.items() if value is not None}, tokens, batch).dense_bytes
        == size
    )


@pytest.mark.parametrize(
    "kind", ["gemma2", "gemma3n_text", "gpt_oss", "gpt_bigcode", "opt", "phi3", "qwen3_next", "stablelm"]
)
def test_the_rules_agree_with_what_transformers_caches(kind):
    whole = AutoConfig.for_model(kind)
    with torch.device("meta"):
        model, cache = (
            AutoModelForCausalLM.from_config(whole, dtype=torch.bfloat16, attn_implementation="eager"),
            DynamicCache(config=whole),
        )
    model.eval()(torch.zeros(1, 3, dtype=torch.long, device="meta"), past_key_values=cache)
    cached = [
        x
        for layer in cache.layers
        for x in (getattr(layer, "keys", None), getattr(layer, "values", None))
        if x is not None
    ]
    assert estimate(whole, 3).dense_bytes == sum(x.nbytes for x in cached)


def test_tensor_parallel_divides_kv_heads_and_replicates_a_latent():
    assert [estimate(LLAMA_70B, 1, tp=tp).dense_bytes for tp in (2, 8, 16)] == [163_840, 40_960, 40_960]
    assert estimate(DEEPSEEK, 1, tp=8).dense_bytes == 70_272


def test_what_cannot_be_stored_is_said():
    result = estimate(DEEPSEEK, 1)
    assert (result.formula_bytes, result.quantized_bytes, result.saving) == (4_997_120, None, None)
    assert "latent attention" in result.notes[0]
    assert "head_dim of 72" in estimate(LLAMA_70B | {"head_dim": 72}, 1).notes[0]
    with pytest.raises(NotImplementedError, match="deepseek_v3 yet: it has latent attention"):
        PagedQuantCache.from_config(DEEPSEEK, max_tokens=64)


@pytest.mark.parametrize("kind", ["made_up", "mamba", "t5", "mllama", "xlstm"])
def test_what_is_not_understood_is_refused_by_name(kind):
    with pytest.raises(NotImplementedError, match=f"'{kind}' is not understood"):
        estimate({"model_type": kind} if kind == "made_up" else AutoConfig.for_model(kind), 1)


formats = st.sampled_from(["int8", "fp8", "int4"])
layer_choices = st.lists(
    st.tuples(st.none() | st.integers(1, 700), formats | st.tuples(formats, formats)), min_size=1, max_size=4
)


@settings(max_examples=150)
@given(layer_choices, st.integers(1, 4), st.integers(2, 16), st.integers(1, 3000), st.integers(1, 5), st.integers(1, 4))
def test_the_prediction_is_the_real_caches_report(layers, heads, blocks, tokens, batch, tp):
    described = tuple(Attention(heads * tp, heads * tp, 16 * blocks, 16 * blocks, window) for window, _ in layers)
    model, specs = Architecture("random", len(layers), described, 1, 1), [spec for _, spec in layers]
    cache = PagedQuantCache.from_config(
        model, specs, tp=tp, max_tokens=tokens * batch, max_seqs=batch, max_context=tokens, device="cpu"
    )
    cache.begin_step({cache.add_sequence(): tokens for _ in range(batch)})
    report, result = cache.memory(), estimate(model, tokens, batch, specs, tp)
    assert result.quantized_bytes == report.allocated_bytes - report.scratch_bytes
    assert (result.used_bytes, result.dense_bytes, result.formula_bytes) == (
        report.used_bytes,
        report.windowed_dense_bytes,
        report.dense_bytes,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B, indent=2), encoding=encoding, newline="\r\n")
    assert estimate(tmp_path, 100) == estimate(str(tmp_path / "config.json"), 100) == estimate(LLAMA_70B, 100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            json.dumps({"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2}),
            "lacks the field num_hidden_layers",
        ),
        (json.dumps({"model_type": "gpt2", "n_layer": 2, "n_embd": 64}), "lacks the field n_head"),
        ("{}", "lacks the field num_hidden_layers"),
        (json.dumps(LLAMA_70B | {"num_key_value_heads": -8}), "num_key_value_heads must be a positive integer, got -8"),
        (json.dumps(LLAMA_70B | {"num_hidden_layers": "80"}), "num_hidden_layers must be a positive integer, got '80'"),
        (json.dumps(LLAMA_70B | {"num_hidden_layers": 10**12}), "at most 1,024"),
        (json.dumps(LLAMA_70B | {"sliding_window": -1}), "sliding_window must be"),
        ("layers: 80", "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
        ("[1]", "must hold a JSON object"),
    ],
    ids=range(10),
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        estimate(tmp_path, 1)


def test_counts_as_people_type_them():
    assert {parse_count("n", text) for text in ("32k", "32K", "32768", "32,768", "32_768", " 32 k ")} == {32_768}
    assert (parse_count("n", "1M"), parse_count("n", "1.5k")) == (2**20, 1536)
    for text in "-5", "0", "32.768", "3,27", "1.0001k", "k", "1e3", "":
        with pytest.raises(ValueError, match="n must be a positive whole number"):
            parse_count("n", text)


@pytest.mark.parametrize("name", [DENSE, "int4"])
def test_the_largest_sizes_are_the_last_that_fit(name):
    plan = Deployment(read_architecture(LLAMA_70B), 32_768, 8, 2, ("int4",), 70 * 10**9, parse_gpu("H100"))
    fit = plan.fit(name)
    for what, largest in ("batch", fit["largest_batch"]), ("context", fit["largest_context"]):
        assert (plan.fits(name, **{what: largest}), plan.fits(name, **{what: largest + 1})) == (True, False)
    assert fit["cards_needed"] == 2
    assert (
        plan.cache_bytes(name, context=fit["passes_weights_at"] - 1)
        <= 35e9
        < plan.cache_bytes(name, context=fit["passes_weights_at"])
    )
