"""Rolling back into a page again and again must not pile up error."""

import pytest
import torch
from harness import FORMAT_ERROR, add, contents, error, make_cache, qkv, same, store

from kvquant.cache.sequences import MOST_REOPENED


def moved(cache, seq, way, path):
    if way == "offload":
        return cache.restore(cache.offload(seq))
    if way == "save":
        cache.save(seq, path)
    new = cache.fork(seq) if way == "fork" else cache.load(path)
    cache.free(seq)
    return new


@pytest.mark.parametrize("way", [None, "fork", "offload", "save"])
def test_a_system_prompt_is_the_same_after_every_request(fmt, way, tmp_path):
    cache = make_cache(None, fmt, layers=2, heads=1, dim=32, window=[None, 400])
    seq, rounds = add(cache, *qkv(cache, 54)[1:]), []
    for _ in range(8):
        store(cache, seq, *qkv(cache, 100)[1:])
        seq = moved(cache, seq, way, tmp_path / "x") if way else seq
        cache.truncate(seq, 54)
        rounds.append(contents(cache, seq))
    assert all(same(later, rounds[0]) for later in rounds)


@pytest.mark.parametrize("cuts", [[54, 300, 200], list(range(20, 60)), [60, 50, 40, 55], [300, 310, 54, 130]])
def test_any_pattern_of_cuts_quantizes_a_token_at_most_twice(cuts, tmp_path):
    cache = make_cache(None, heads=1, dim=32)
    seq, dense = cache.add_sequence(), torch.stack(qkv(cache, 0)[1:])
    for length in cuts * (80 // len(cuts)):
        new = torch.stack(qkv(cache, max(0, length + 140 - dense.shape[1]))[1:])
        if new.numel():
            store(cache, seq, *new)
        seq = moved(cache, seq, "save", tmp_path / "x")
        cache.truncate(seq, length)
        dense = torch.cat([dense, new], 1)[:, :length]
        assert error(torch.stack(cache.layers[0].read(seq))[:, :20], dense[:, :20]) < 1.1 * FORMAT_ERROR["int8"]
        assert error(torch.stack(cache.layers[0].read(seq)), dense) < 1.1 * FORMAT_ERROR["int8"]


def test_tokens_that_replace_a_cuts_are_not_replaced_back():
    cache = make_cache(None, heads=1, dim=32)
    seq, (_, k, v) = add(cache, *qkv(cache, 200)[1:]), qkv(cache, 200)
    cache.truncate(seq, 54)
    cache.truncate(seq, 40)
    store(cache, seq, k, v)
    cache.truncate(seq, 54)
    assert error(cache.layers[0].read(seq)[0][40:], k[:14]) < FORMAT_ERROR["int8"]


def test_cuts_go_with_the_pages_that_a_window_drops():
    cache = make_cache(None, heads=1, dim=32, window=64, max_rollback=200, max_context=10_000)
    seq = cache.add_sequence()
    for _ in range(30):
        store(cache, seq, *qkv(cache, 250)[1:])
        cache.truncate(seq, cache.length(seq) - 150)
    assert 0 < len(cache.offload(seq).reopened) <= 2


def test_a_sequence_keeps_few_reopened_pages_and_they_are_counted():
    cache = make_cache(None, heads=1, dim=32, max_tokens=4096)
    seq = cache.add_sequence()
    for _ in range(50):
        store(cache, seq, *qkv(cache, 200)[1:])
        cache.truncate(seq, cache.length(seq) - 130)
        cache.publish(seq, range(4096))
    kept = cache.export(seq).reopened
    assert len(kept) == MOST_REOPENED
    assert sum(page.tokens[0].nbytes for page in kept) < cache.memory().host_bytes < 24 * 64 * 2 * 32 * 2
    assert "on the host" in str(cache.memory())
    before = cache.memory().host_bytes
    cache.fork(seq)
    assert cache.memory().host_bytes == before


def test_rolling_back_through_published_prefixes_does_not_drift():
    cache = make_cache(None, "int4", heads=1, dim=32)
    ids, rounds = list(range(254)), []
    seq = add(cache, *qkv(cache, 254)[1:])
    for turn in range(1, 30):
        cache.publish(seq, ids)
        cache.free(seq)
        seq = cache.add_sequence(ids)
        assert cache.length(seq) == 192
        cache.truncate(seq, 54)
        rounds.append(contents(cache, seq))
        ids[54:] = [turn] * 200
        store(cache, seq, *qkv(cache, 200)[1:])
    assert all(same(later, rounds[0]) for later in rounds)
