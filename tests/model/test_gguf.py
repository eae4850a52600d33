"""GGUF files, written by the package that llama.cpp's converter writes them with."""

import struct
import sys

import numpy as np
import pytest

from kvquant import estimate
from kvquant.model.configs import open_model
from kvquant.model.rules import read_architecture
from kvquant.sizing.weights import read_weights

gguf = pytest.importorskip("gguf")
SIZES = {"block_count": 4, "embedding_length": 256, "attention.head_count": 4, "attention.head_count_kv": 2}
LAYER = 4 * 2 * 64  # bytes a token
MAMBA = {"ssm.state_size": 16, "ssm.inner_size": 512, "ssm.conv_kernel": 4, "ssm.group_count": 2}
STATE = 4 * 512 * 16 + 2 * 4 * (512 + 2 * 2 * 16)


def write(path, architecture="llama", keys=(), tensors=("attn_output",) * 4, **options):
    """Each layer gets Q8_0 tensors of 2 x 256, under the names in its entry of `tensors`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (SIZES | dict(keys)).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_token_list([f"token {i}" for i in range(2000)])
    writer.add_token_scores([0.0] * 2000)
    writer.add_file_type(7)
    for index, names in enumerate(tensors):
        for name in names.split():
            data = np.zeros((2, 8 * 34), np.uint8)
            writer.add_tensor(f"blk.{index}.{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("architecture", "keys", "size"),
    [
        ("llama", {}, 4000 * LAYER),
        ("qwen3", {"attention.key_length": 128, "attention.value_length": 128}, 8000 * LAYER),
        ("deci", {"attention.head_count": [4, 0, 4, 4], "attention.head_count_kv": [2, 0, 4, 0]}, 3000 * LAYER),
        ("gemma2", {"attention.sliding_window": 10}, 2020 * LAYER),
        ("new", {"attention.sliding_window": 10, "attention.sliding_window_pattern": 4}, 1030 * LAYER),
        ("glm4moe", {"nextn_predict_layers": 1, "attention.head_count_kv": [2] * 4}, 3000 * LAYER),
        (
            "gemma4",
            {
                "attention.sliding_window": 10,
                "attention.sliding_window_pattern": [True, False, True, False],
                "attention.head_count_kv": [2, 1, 2, 1],
                "attention.shared_kv_layers": 2,
            }
            | {f"attention.{part}_length": 256 for part in ("key", "value")}
            | {f"attention.{part}_length_swa": 64 for part in ("key", "value")},
            2010 * LAYER,
        ),
        (
            "deepseek2",
            {"attention.kv_lora_rank": 96, "rope.dimension_count": 32, "attention.head_count_kv": 1}
            | {"attention.key_length": 128, "attention.key_length_mla": 80, "attention.value_length_mla": 48},
            4000 * 2 * 128,
        ),
    ],
    ids=range(8),
)
def test_shapes(tmp_path, architecture, keys, size):
    assert estimate(write(tmp_path / "a.gguf", architecture, keys), 1000).dense_bytes == size


def test_the_tensors_tell_recurrent_layers_from_attention(tmp_path):
    layers = "ssm_out attn_qkv", "ssm_out attn_output", "attn_output", "ssm_out"
    model = read_architecture(write(tmp_path / "a.gguf", "new", MAMBA, layers))
    assert ([x.index for x in model.layers], model.state_bytes) == ([1, 2], 3 * STATE)


def test_a_window_without_a_pattern_is_said(tmp_path):
    result = estimate(write(tmp_path / "a.gguf", "new", {"attention.sliding_window": 10}), 1000)
    assert result.dense_bytes == 4000 * LAYER
    assert "all are counted as full" in result.notes[0]


def test_any_part_or_the_folder_stands_for_the_whole(tmp_path):
    write(tmp_path / "a.gguf", split_max_tensors=2, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for source in *parts, tmp_path:
        weights = read_weights(open_model(source))
        assert (weights.parameters, weights.bytes) == (4 * 512, 4 * 16 * 34)
        assert estimate(source, 1).dense_bytes == 4 * LAYER
    with pytest.raises(ValueError, match="one of 3 parts"):
        estimate(parts[0].rename(tmp_path / "renamed.gguf"), 1)
    with pytest.raises(FileNotFoundError, match=r"a-00001-of-00003\.gguf does not exist"):
        estimate(parts[1], 1)


def test_no_suffix_and_the_other_byte_order(tmp_path):
    assert estimate(write(tmp_path / "sha256-0", endianess=gguf.GGUFEndian.BIG), 1).dense_bytes == 4 * LAYER


HEADER = b"GGUF" + struct.pack("<IQ", 3, 0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-600], "not a whole GGUF file"),
        (lambda data: data[:500], "not a whole GGUF file"),
        (lambda data: b"", "not a whole GGUF file"),
        (lambda data: HEADER + struct.pack("<Q", 2**40), "may have 65,536 keys"),
        (lambda data: HEADER + struct.pack("<QQcIIQ", 1, 1, b"a", 9, 0, 2**40), "may have 4,194,304 entries"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_refused(tmp_path, spoil, message):
    path = write(tmp_path / "a.gguf")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        estimate(path, 1)


def test_without_the_package(tmp_path, monkeypatch):
    path = write(tmp_path / "a.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install 'gguf"):
        estimate(path, 1)
