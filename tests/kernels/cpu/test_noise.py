"""Inputs on which rounding the queries and the weights to digits would lose what is small, or add up to a bias."""

import pytest
import torch
from harness import (
    DEVICE,
    add,
    assert_rows_close,
    attention,
    checked_step,
    digits_limit,
    lost_by_fp32,
    make_cache,
    qkv,
    row_errors,
    step,
)

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the tests' tensors are on the GPU")

every_width = pytest.mark.parametrize("spec", ["int4", "int8", "int8/int4", "int4/int8"])


def cache_for(spec, tokens, dim=64):
    return make_cache("cpu", spec, heads=1, dim=dim, dtype=torch.float32, max_tokens=tokens + 64, max_seqs=1)


def ask(cache, q, k, v):
    """Each row's error for queries that see all of k and v as they are stored, and the scores' spread."""
    seq = add(cache, k, v)
    keys, values = (x[:, 0].double() for x in cache.layers[0].read(seq))
    cache.begin_step({seq: len(q)}, append=False)
    scores = q.double() @ keys.T * q.shape[2] ** -0.5
    return cache.layers[0](q), scores.softmax(-1) @ values, scores.std(-1)


def check(spec, q, k, v):
    assert_rows_close(*ask(cache_for(spec, len(k), k.shape[2]), q, k, v), digits_limit("cpu", spec))


@every_width
@pytest.mark.parametrize("size", [30, 850, 3000, 30_000])
@pytest.mark.parametrize(("dim", "length"), [(32, 97), (128, 900)])
@pytest.mark.parametrize("stores_queries", [False, True])
def test_a_huge_channel_of_the_queries_does_not_drown_the_others(spec, size, dim, length, stores_queries):
    cache = cache_for(spec, length, dim)
    q, k, v = qkv(cache, length, group=4)
    k[..., 0], q[..., 0] = 0, size
    seq = add(cache, k[:-1], v[:-1], q[:-1] if stores_queries else None)
    checked_step(cache, {seq: 1}, q[-1:], k[-1:], v[-1:])


def test_huge_products_lose_no_more_than_fp32_does(fmt):
    cache = cache_for(fmt, 300, dim=32)
    q, k, v = qkv(cache, 300, group=8)
    k[..., 0] = q[..., 0] = 1000
    seq = add(cache, k[:-1], v[:-1])
    keys, values = (torch.cat([old, new[-1:]]) for old, new in zip(cache.layers[0].read(seq), (k, v), strict=True))
    want, _, spread = attention(q[-1:], keys, values)
    out = step(cache, {seq: 1}, q[-1:], k[-1:], v[-1:])
    assert_rows_close(out, want, spread, digits_limit("cpu", fmt), lost_by_fp32(q[-1:], keys))


@pytest.mark.parametrize("spec", ["int4", "int8"])
@pytest.mark.parametrize("lead", [4, 6, 6.5, 8, 11.3])
@pytest.mark.parametrize("length", [3200, 200_000])
@pytest.mark.parametrize("direction", ["a channel", "any"])
def test_weights_below_a_unit_still_count_where_values_share_a_mean(spec, lead, length, direction):
    """One token a page leads. Those tokens' values average out, so the others' mean is much of the output."""
    q = torch.eye(64)[0] * 8 if direction == "a channel" else torch.randn(64)
    k, v = torch.zeros(length, 1, 64), 1 + 0.1 * torch.randn(length, 1, 64)
    k[5::64], v[5::64] = q * lead * 8 / q.dot(q), torch.randn(length // 64, 1, 64)
    check(spec, q[None, None], k, v)


@pytest.mark.parametrize("period", [2, 16, 32])
def test_equal_small_weights_are_not_rounded_in_a_pattern(period):
    """The tokens take turns between two means, and every page is like the last."""
    k, v = torch.zeros(64_000, 1, 64), torch.randn(64)[None, None].repeat(64_000, 1, 1)
    v[torch.arange(64_000) % period < period // 2] = torch.randn(64)
    k[5::64, 0, 0], v[5::64] = 8 * 6.2, torch.randn(1000, 1, 64)
    check("int4", torch.eye(64)[None, :1], k, v)


@every_width
@pytest.mark.parametrize("lead", [1, 2])
def test_a_sink_in_a_late_page_does_not_scale_the_output(spec, lead):
    """Its value is tiny, so it has little energy. Its weight is most of the total."""
    q, k, v = torch.randn(128, 1, 64), *torch.randn(2, 2000, 1, 64)
    common = torch.randn(64)
    q, k[1800], v[1800] = q + common, lead * common * 64 / common.dot(common), 1e-3 * v[1800]
    check(spec, q[None, :, 0], k, v)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("length", [100, 700, 4000])
@pytest.mark.parametrize("sharpness", [0.5, 1, 1.5, 3])
def test_the_worst_of_many_rows(dim, length, sharpness):
    check("int4", sharpness * torch.randn(64, 8, dim), *torch.randn(2, length, 1, dim))


def test_bytes_are_used_where_they_suffice():
    got, want, _ = ask(cache_for("int4", 4000, 128), torch.randn(4, 8, 128), *torch.randn(2, 4000, 1, 128))
    assert row_errors(got, want).mean() > 0.004  # a second digit on every page would give 1e-4


def test_a_chunk_keeps_its_accuracy_over_a_million_tokens():
    """One pass reads them all, where decoding divides them."""
    got, want, _ = ask(cache_for("int8", 2**20, 32), 0.1 * torch.randn(17, 1, 32), *torch.randn(2, 2**20, 1, 32))
    assert row_errors(got, want).max() < 5e-4
