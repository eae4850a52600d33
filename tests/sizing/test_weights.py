"""The weights' bytes: from a checkpoint's headers, from quantization_config, and from the sizes alone."""

import json

import pytest
import torch
from harness import MODEL
from model_configs import config
from safetensors.torch import save_file

from kvquant.model.configs import open_model
from kvquant.sizing import module_names, parameters
from kvquant.sizing.weights import read_weights

SMALL = config("llama", 2, 4, 2, 256, intermediate_size=512, vocab_size=1000, hidden_act="silu")
ATTENTION, MLP, HEAD = 2 * 256 * 768, 2 * 3 * 256 * 512, 256_000
ALL = ATTENTION + MLP + 2 * HEAD + 5 * 256
NVFP4 = {"weights": {"num_bits": 4, "type": "float", "group_size": 16}, "targets": ["Linear"]}
INT4 = {"weights": {"num_bits": 4, "type": "int", "group_size": 32, "symmetric": True}}


def weights_of(source, **options):
    return read_weights(open_model(source), **options)


def test_parameters_are_counted_without_loading_them():
    weights = weights_of(config("llama", 32, 32, 8, 4096, intermediate_size=14_336, vocab_size=128_256))
    assert (weights.parameters, weights.bytes) == (8_030_261_248, 2 * 8_030_261_248)
    assert "no quantization_config" in weights.source


@pytest.mark.parametrize(
    ("scheme", "packed"),
    [
        ({"quant_method": "fp8"}, {8: ATTENTION + MLP}),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "self_attn"]}, {8: MLP}),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, {4 + 20 / 128: ATTENTION + MLP}),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, {8: ATTENTION + MLP}),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, {4.5: ATTENTION + MLP}),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1*"]}, {4.5: (ATTENTION + MLP) / 2}),
        ({"config_groups": {"a": NVFP4}, "ignore": ["language_model.model.layers.*.self_attn*"]}, {4.5: MLP}),
        ({"config_groups": {"a": INT4}, "ignore": [r"re:.*mlp\.(gate|up|down)_proj.*"]}, {4.5: ATTENTION}),
        ({"config_groups": {"a": {"weights": INT4["weights"] | {"symmetric": False}}}}, {4 + 20 / 32: ATTENTION + MLP}),
        ({"config_groups": {"a": NVFP4 | {"targets": ["lm_head"]}}}, {4.5: HEAD}),
        (
            {"quant_method": "fp8", "quantized_layers": {"layers.0.ffn": {"quant_algo": "NVFP4"}}},
            {4.5: MLP / 2, 8: ATTENTION + MLP / 2},
        ),
    ],
    ids=range(11),
)
def test_quantization_config(scheme, packed):
    weights = weights_of(SMALL | {"quantization_config": scheme})
    assert weights.bytes == 2 * ALL - sum(count * (16 - bits) / 8 for bits, count in packed.items())
    assert "estimated from quantization_config" in weights.source


def test_experts_are_packed_and_their_biases_and_router_are_not():
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    sizes = {"head_dim": 64, "intermediate_size": 2880, "num_local_experts": 128, "vocab_size": 201_088}
    weights = weights_of(config("gpt_oss", 36, 64, 8, 2880, quantization_config=scheme, **sizes))
    experts = 36 * 128 * 3 * 2880 * 2880
    assert weights.bytes == experts * 4.25 / 8 + 2 * (weights.parameters - experts)
    assert round(weights.bytes / 1e9) == 65


def test_an_unknown_method_is_not_counted_at_16_bits():
    fields = SMALL | {"quantization_config": {"quant_method": "secret"}}
    assert weights_of(fields).bytes is None
    assert "'secret' is not understood, so pass --weight-bits" in weights_of(fields).notes[0]
    assert weights_of(fields, count=10**9).bytes is None
    assert weights_of(fields, bits=2).bytes == ALL // 4


def test_a_given_count_keeps_the_models_bits():
    fields = SMALL | {"quantization_config": {"quant_method": "fp8"}}
    assert weights_of(fields, count=10 * ALL).bytes == pytest.approx(10 * weights_of(fields).bytes, rel=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        SMALL,
        SMALL | {"tie_word_embeddings": True},
        SMALL | {"model_type": "mixtral", "num_local_experts": 4},
        {"model_type": "gpt2", "n_embd": 768, "n_layer": 2, "n_head": 4, "vocab_size": 9, "n_positions": 4},
    ],
    ids=range(4),
)
def test_the_rough_count_is_close_to_transformers(fields):
    rough = weights_of(fields | {"model_type": "brand_new"})
    assert rough.parameters == pytest.approx(weights_of(fields).parameters, rel=0.003)
    assert "rough count" in rough.notes[0]


def test_a_class_that_ignores_the_experts_width_is_not_trusted():
    fields = SMALL | {"model_type": "mixtral", "num_local_experts": 4}
    narrow = weights_of(fields | {"routed_expert_hidden_size": 64})
    assert narrow.parameters == ATTENTION + 2 * HEAD + MLP + 2 * 256 * (4 + 2 * 64)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    save_file({"a": torch.zeros(100, 8, dtype=torch.uint8)}, tmp_path / "one.safetensors")
    save_file({"b": torch.zeros(30, dtype=torch.bfloat16)}, tmp_path / "two.safetensors")
    save_file({"a": torch.zeros(5000)}, tmp_path / "consolidated.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def test_headers_come_first_and_a_second_copy_is_not_counted(folder):
    weights = weights_of(folder)
    assert (weights.bytes, weights.parameters, weights.notes) == (860, ALL, ())
    assert "safetensors headers" in weights.source
    assert weights_of(folder, bits=8).bytes == ALL


def test_32_bit_weights_are_pointed_out(folder):
    (folder / "model.safetensors.index.json").unlink()
    assert weights_of(folder).bytes == 20_000
    assert "--weight-bits 16" in weights_of(folder).notes[0]


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("version https://git-lfs")])
def test_unreadable_headers_are_said(folder, spoil):
    spoil(folder / "two.safetensors")
    weights = weights_of(folder)
    assert weights.bytes == 2 * ALL
    assert "headers could not be read" in weights.notes[0]


@pytest.mark.model
def test_headers_on_the_hub():
    weights = weights_of(MODEL)
    assert (weights.bytes, weights.parameters) == (2 * 134_515_008, 134_515_008)
    assert "safetensors headers" in weights.source


def test_too_many_modules_are_refused(monkeypatch):
    monkeypatch.setattr(parameters, "MAX_MODULES", 10)
    with pytest.raises(ValueError, match="may describe 10 modules"):
        weights_of(SMALL)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("(", "invalid regular expression"), ("(a{9}){9}", "only repeat single"), (r"(.|..|.\w*)*\1\1!", "match within")],
)
def test_a_bad_pattern_is_refused(monkeypatch, pattern, message):
    monkeypatch.setattr(module_names, "MAX_SECONDS", 1e-6)
    with pytest.raises(ValueError, match=message):
        weights_of(SMALL | {"quantization_config": {"quant_method": "fp8", "ignore": [f"re:{pattern}"]}})
