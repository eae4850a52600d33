"""The bytes of a page: the kernels against their twins, and both against the documented format."""

import numpy as np
import pytest
import torch
from harness import FORMAT_ERROR, add, checked_step, error, make_cache, page_bytes, peaked, qkv, same, store
from hypothesis import given, settings
from hypothesis import strategies as st

from kvquant.format.layout import FORMATS, record_layout
from kvquant.kernels.reference import codec


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (80, torch.float32), (32, torch.float16)])
def test_the_kernel_writes_its_twins_bytes(backend, fmt, dim, dtype):
    caches = [make_cache(name, fmt, dim=dim, dtype=dtype) for name in ("reference", backend)]
    _, k, v = peaked(caches[0], 256)
    k[64:128, :, 3] *= 40
    k[128:, :, 5] += 900
    v[192:] *= 1e-3
    assert same(*(page_bytes(cache, add(cache, k, v)) for cache in caches))


def test_bytes_do_not_depend_on_how_tokens_arrive(backend, fmt):
    cache = make_cache(backend, fmt, heads=1)
    _, k, v = peaked(cache, 320)
    whole, pieces = add(cache, k, v), cache.add_sequence()
    for chunk in zip(*(x.split([63, 1, 1, 60, 5, 189, 1]) for x in (k, v)), strict=True):
        store(cache, pieces, *chunk)
    assert same(page_bytes(cache, whole), page_bytes(cache, pieces))


def test_every_code_unpacks_to_its_value(backend, fmt):
    cache = make_cache(backend, fmt, heads=1)
    layer = cache.layers[0]
    seq = add(cache, *qkv(cache, 96)[1:])
    codes = (torch.randperm(layer.storage.record.code_bytes) % 256).byte()
    if fmt == "fp8":
        codes[codes % 128 == 127] = 0  # NaN in e4m3, and never written
    layer.storage.pages[layer.storage.table[0, 0], 0, : len(codes)] = codes.to(cache.device)
    checked_step(cache, {seq: 17}, *qkv(cache, 17))
    cache.truncate(seq, 96)
    checked_step(cache, {seq: 1}, *qkv(cache, 1))


def test_fp8_codes_are_e4m3():
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    values = codec.from_codes(codes, FORMATS["fp8"])
    assert same(values, codes.view(torch.float8_e4m3fn).float())
    assert same(codec.to_codes(values, 0, FORMATS["fp8"]), codes)


def test_codes_round_to_nearest():
    assert codec.to_codes(torch.tensor([0.6, 1.6, -3.0, 99.0]), 0, FORMATS["int4"]).tolist() == [1, 2, 0, 15]


@pytest.mark.parametrize(
    ("spec", "size"), [(("int4", "int4"), 9216), (("int8", "int8"), 17408), (("fp8", "int4"), 13312)]
)
def test_record_sizes(spec, size):
    assert record_layout(128, *spec).size == size


def test_the_documented_layout_decodes_a_record():
    """docs/format.md, followed to the letter."""
    dim, record = 48, record_layout(48, "int4", "int8")
    data = codec.encode(torch.randn(64, dim), torch.randn(64, dim), record)
    cells, scales = np.split(data.numpy(), [64 * dim * 12 // 8])
    key_cells, value_cells = np.split(cells.view("<u2"), [16 * dim])
    key_zero, gain, key_step, value_zero, value_step = np.split(
        scales.view("<f2").astype(float), np.cumsum([dim] * 3 + [64])
    )
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) / 4
    rotate = np.kron(np.eye(dim // 16), hadamard)
    k, v = np.empty((2, 64, dim))
    for t in range(64):
        code = (key_cells.reshape(16, dim)[t % 16] >> 4 * (t // 16) & 15).astype(float)
        k[t, [p % 16 * (dim // 16) + p // 16 for p in range(dim)]] = key_zero + gain * (
            rotate @ (key_step * (code - 8))
        )
        code = value_cells.reshape(dim, 32)[:, t % 32] >> 8 * (t // 32) & 255
        v[t] = rotate @ (value_zero[t] + value_step[t] * code)
    torch.testing.assert_close(torch.stack(codec.decode(data, record)), torch.tensor(np.stack([k, v])).float())


@settings(max_examples=60)
@given(st.sampled_from(list(FORMATS)), st.integers(2, 16), st.floats(-3, 4), st.floats(-3, 4), st.integers(0, 2**16))
def test_the_error_is_the_same_at_every_magnitude(name, blocks, key_power, value_power, seed):
    torch.manual_seed(seed)
    record = record_layout(16 * blocks, name, name)
    k, v = torch.randn(2, 2, 64, 16 * blocks) * torch.tensor([10**key_power, 10**value_power]).view(2, 1, 1, 1)
    keys, values = codec.decode(codec.encode(k, v, record), record)
    assert max(error(keys, k), error(values, v)) < FORMAT_ERROR[name] * 0.8  # each is about 0.7 of attention's


def test_the_sinks_key_stays_exact(fmt):
    record = record_layout(64, fmt, fmt)
    k, v = torch.randn(2, 64, 64)
    v[37] *= 0.05
    assert error(codec.decode(codec.encode(k, v, record), record)[0][37], k[37]) < 1e-3
