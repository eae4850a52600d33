"""Rolling back into a page again and again must not pile up error."""

import pytest
import torch
from harness import FORMAT_ERROR, add, contents, error, make_cache, qkv, same, store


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
