"""Forks and truncation."""

import pytest
from harness import FORMAT_ERROR, add, checked_step, contents, error, make_cache, page_bytes, qkv, same, store


def test_64_forks_hold_a_prompts_pages_once():
    cache = make_cache("reference", heads=1, dim=32, max_tokens=8192 + 65, max_seqs=65)
    seq = add(cache, *qkv(cache, 8192)[1:])
    before = cache.memory()
    forks = [cache.fork(seq) for _ in range(64)]
    cache.begin_step(dict.fromkeys([seq, *forks], 1))
    cache.layers[0].store(*qkv(cache, 65)[1:])
    assert cache.memory().codes_bytes == before.codes_bytes
    assert cache.memory().dense_bytes > 65 * before.dense_bytes


def test_forks_go_their_own_ways(backend):
    cache = make_cache(backend, "int4", heads=1, dim=32)
    _, k, v = qkv(cache, 400)
    parent = add(cache, k[:200], v[:200])
    child = cache.fork(parent)
    cache.truncate(child, 180)
    before = contents(cache, parent)
    store(cache, child, k[300:], v[300:])
    assert same(contents(cache, parent), before)
    cache.free(parent)
    rebuilt = add(cache, k[:180], v[:180])
    store(cache, rebuilt, k[300:], v[300:])
    assert same(contents(cache, child), contents(cache, rebuilt))


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("peak", [127, 128, 159, 160, 191, 192, 193, 223, 224])
def test_truncating_32_tokens_is_exact(peak, window):
    cache = make_cache("reference", "int4", heads=1, dim=32, window=window)
    _, k, v = qkv(cache, 400)
    rolled, fresh = add(cache, k[:peak], v[:peak]), add(cache, k[: peak - 32], v[: peak - 32])
    cache.truncate(rolled, peak - 10)
    cache.truncate(rolled, peak - 32)
    for rows in slice(300, 301), slice(301, 400):
        assert same(contents(cache, rolled), contents(cache, fresh))
        store(cache, rolled, k[rows], v[rows]), store(cache, fresh, k[rows], v[rows])
    assert same(contents(cache, rolled), contents(cache, fresh))


@pytest.mark.parametrize("length", [0, 128, 150])
def test_deep_truncation(backend, fmt, length):
    cache = make_cache(backend, fmt, heads=1)
    _, k, v = qkv(cache, 400)
    seq = add(cache, k, v)
    kept = page_bytes(cache, seq)[: length // 64]
    cache.truncate(seq, length)
    checked_step(cache, {seq: 1}, qkv(cache, 1)[0], k[length : length + 1], v[length : length + 1])
    store(cache, seq, k[length + 1 :], v[length + 1 :])
    assert same(page_bytes(cache, seq)[: len(kept)], kept)
    for got, want in zip(cache.layers[0].read(seq), (k, v), strict=True):
        assert error(got[128:150], want[128:150]) < 2 * FORMAT_ERROR[fmt]


def test_truncating_behind_a_window_raises():
    cache = make_cache("reference", window=100)
    seq = add(cache, *qkv(cache, 500)[1:])
    before = contents(cache, seq)
    for length, message in (300, "window of 100 has dropped"), (501, "from 0 to 500"), (-1, "from 0 to 500"):
        with pytest.raises(ValueError, match=message):
            cache.truncate(seq, length)
    assert same(contents(cache, seq), before)
    cache.truncate(seq, 0)
    checked_step(cache, {seq: 200}, *qkv(cache, 200))
