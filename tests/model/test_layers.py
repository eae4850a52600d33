"""The list of a model's attention layers, and what a cache is built from."""

import pytest
from model_configs import DEEPSEEK, GEMMA_4, config
from transformers import AutoConfig

from kvquant import estimate
from kvquant.model.rules import Link, layer_links, read_architecture

S, F = "sliding_attention", "full_attention"
SHARING = GEMMA_4 | {"global_head_dim": 128, "layer_types": [S, F, S, S, S, F], "num_kv_shared_layers": 3}
CHUNKS = config("llama4_text", 4, 4, 2, 256, head_dim=64, attention_chunk_size=96)


def test_a_reader_has_the_shape_of_the_last_layer_of_its_kind_with_keys():
    assert read_architecture(SHARING).cache_arguments() == {
        "num_layers": 6,
        "num_kv_heads": [16, 4, 16, 16, 16, 4],
        "head_dim": [256, 128, 256, 256, 256, 128],
        "window": [1024, None, 1024, 1024, 1024, None],
        "attention_chunk": [None] * 6,
        "reads_from": [None, None, None, 2, 2, 1],
    }


def test_a_reader_costs_no_bytes():
    alone = config(None, 3, 32, 16, 5376, head_dim=256)
    with_readers = estimate(alone | {"num_hidden_layers": 5, "num_kv_shared_layers": 2}, 500)
    without = estimate(alone, 500)
    assert (with_readers.dense_bytes, with_readers.quantized_bytes) == (without.dense_bytes, without.quantized_bytes)


def test_global_layers_have_their_own_shape():
    assert [(x.kv_heads, x.key_dim) for x in read_architecture(GEMMA_4).layers] == [(16, 256)] * 5 + [(4, 512)]


def test_a_chunk_is_not_a_window():
    arguments = read_architecture(CHUNKS).cache_arguments()
    assert (arguments["window"], arguments["attention_chunk"]) == ([None] * 4, [96, 96, 96, None])


def test_kv_sources_are_positions_and_indices_are_the_models():
    types = ["mamba", "attention", "mamba", "hybrid", "attention"]
    layers = read_architecture(config(None, 5, 4, 2, 256, layers_block_type=types, kv_source_layers=[0, 1, 2, 3, 1]))
    assert [(x.index, x.reads_from) for x in layers.layers] == [(1, None), (3, None), (4, 0)]


@pytest.mark.parametrize(("kind", "first"), [("falcon_h1", [0, 1]), ("zamba2", [6, 12])])
def test_attention_beside_mamba_is_listed(kind, first):
    assert [x.index for x in read_architecture(AutoConfig.for_model(kind)).layers[:2]] == first


def test_formats_per_layer():
    model = read_architecture(SHARING)
    spread = ["int8", "fp8", "int4", "int4", "int4", "fp8"]
    assert model.formats_per_layer(spread[:3]) == model.formats_per_layer(spread) == spread
    assert model.formats_per_layer(("int8", "int4")) == [("int8", "int4")] * 6
    with pytest.raises(ValueError, match="each of 6 layers, or for each of the 3 that have keys of their own, got 2"):
        model.formats_per_layer(spread[:2])


def test_an_obstacle_is_named():
    with pytest.raises(NotImplementedError, match="it has latent attention"):
        read_architecture(DEEPSEEK).cache_arguments()


def test_layer_links():
    assert [x.kv_source for x in layer_links(AutoConfig.for_model(**SHARING)).values()] == [None] * 3 + [2, 2, 1]
    assert layer_links(AutoConfig.for_model(**CHUNKS)) == {i: Link(aligned=i < 3) for i in range(4)}
    for kind in "t5", "deepseek_v4":
        assert set(layer_links(AutoConfig.for_model(kind)).values()) == {Link()}
    assert not any(x.attends for x in layer_links(AutoConfig.for_model("mamba")).values())
