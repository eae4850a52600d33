"""Short histories in which one wrong count, floor or entry gives a wrong token."""

import copy

import torch
from faults import fail_at_allocation, failed_runs
from harness import FORMAT_ERROR, add, assert_accounts_add_up, contents, error, make_cache, qkv, same, store


def small(**options):
    return make_cache(None, heads=1, dim=32, **options)


def assert_holds(cache, seq, k):
    assert error(cache.layers[0].read(seq)[0], k) < 2 * FORMAT_ERROR["int8"]


def test_forks_that_fill_their_shared_open_page_keep_their_own_tokens():
    cache = small()
    _, k, v = qkv(cache, 200)
    parent = add(cache, k[:10], v[:10])
    child = cache.fork(parent)
    store(cache, parent, k[10:], v[10:])
    store(cache, child, -k[10:], v[10:])
    assert_holds(cache, parent, k)
    assert_holds(cache, child, torch.cat([k[:10], -k[10:]]))


def test_an_abort_gives_back_a_shared_open_page_and_nothing_of_a_freed_sequence():
    cache = small()
    parent = add(cache, *qkv(cache, 10)[1:])
    child, freed = cache.fork(parent), cache.fork(parent)
    cache.begin_step({child: 100, freed: 100})
    cache.free(freed)
    assert cache.abort_step()
    assert_accounts_add_up(cache)


def test_a_page_that_an_abort_gave_back_is_taken_again():
    cache = small()
    _, k, v = qkv(cache, 200)
    seq = add(cache, k[:64], v[:64])
    cache.begin_step({seq: 1})
    cache.abort_step()
    store(cache, seq, k[64:128], v[64:128])
    assert_accounts_add_up(cache)
    store(cache, seq, k[128:], v[128:])
    assert_holds(cache, seq, k)


def test_a_second_truncation_knows_what_the_ring_had_lost_before_the_first():
    cache = small()
    _, k, v = qkv(cache, 300)
    seq = add(cache, k, v)
    for length in 200, 150:
        cache.truncate(seq, length)
        assert_holds(cache, seq, k[:length])


def test_a_window_drops_each_page_as_soon_as_it_may():
    cache = small(window=70)
    seq, (_, k, v) = add(cache, *qkv(cache, 130)[1:]), qkv(cache, 1)
    for length in range(131, 240):
        store(cache, seq, k, v)
        assert cache.memory().used_bytes == cache._allocator.shape.sequence_bytes(length)


def test_a_truncation_that_fails_puts_back_the_recent_tokens_that_it_overwrote():
    original = small(layers=2)
    seq = add(original, *qkv(original, 300)[1:])
    failures = list(failed_runs(fail_at_allocation, lambda: copy.deepcopy(original), lambda x: x.truncate(seq, 30)))
    assert failures
    assert all(same(contents(cache, seq), contents(original, seq)) for cache in failures)


def test_equal_pages_at_other_positions_are_not_shared():
    cache = small(window=200)
    page = [x.repeat(8, 1, 1) for x in qkv(cache, 64)[1:]]
    short, long = add(cache, *(torch.cat([x[:256], -x[:128]]) for x in page)), add(cache, *page)
    before = contents(cache, long)
    assert same(contents(cache, cache.restore(cache.offload(long), prefix=short)), before)
    assert_accounts_add_up(cache)


def test_a_plan_holds_only_padding_once_its_step_is_left_behind():
    cache = small()
    seq = add(cache, *qkv(cache, 10)[1:])
    cache.fork(seq)
    assert not cache.layers[0].plan.tensor[0, :2].any()
