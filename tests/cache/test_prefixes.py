"""Publishing pages, finding them again, and asking whether a step fits."""

import random

import numpy as np
import pytest
import torch
from harness import DEVICE, assert_accounts_add_up, error, make_cache, snapshot, step

from kvquant import OutOfPagesError, StepError


def small(**options):
    return make_cache(None, "exact", heads=1, dim=32, **{"max_tokens": 640, "max_seqs": 3} | options)


def keys_of(ids):
    """Like a model's, each token's key depends on all before it."""
    state, rows = 0, []
    for token in ids:
        state = hash((state, token))
        rows.append([(state >> bit) % 7 - 3 for bit in range(32)])
    return torch.tensor(rows, dtype=torch.float16, device=DEVICE).view(-1, 1, 32)


def extend(cache, seq, ids):
    new = keys_of(ids)[cache.length(seq) :]
    return step(cache, {seq: len(new)}, new / 8, new, -new)


def serve(cache, ids, salt=None):
    """Returns the length of the hit."""
    seq = cache.add_sequence(ids, salt)
    hit = cache.length(seq)
    extend(cache, seq, ids)
    cache.publish(seq, ids, salt)
    assert_holds(cache, seq, ids)
    cache.free(seq)
    return hit


def assert_holds(cache, seq, ids):
    for layer in cache.layers:
        k, v = layer.read(seq)
        assert torch.equal(k, keys_of(ids[: cache.length(seq)])[cache.length(seq) - len(k) :].float())
        assert torch.equal(v, -k)


def hit(cache, ids, salt=None):
    seq = cache.add_sequence(ids, salt)
    length = cache.length(seq)
    assert_holds(cache, seq, ids)
    cache.free(seq)
    return length


A, B = list(range(1000)), list(range(5000, 6000))


def test_a_hit_is_whole_pages_that_leave_a_token():
    cache = small()
    assert serve(cache, A[:256]) == 0
    assert [hit(cache, A[:n]) for n in (0, 1, 64, 65, 256, 257, 600)] == [0, 0, 0, 64, 192, 256, 256]
    assert hit(cache, [*A[:130], 7, *A[131:300]]) == 128
    assert hit(cache, A[64:300]) == 0  # the same tokens at another place
    for form in np.array(A, np.int32), torch.tensor(A), tuple(A), range(1000):
        seq = cache.add_sequence(form)
        assert cache.length(seq) == 256
        cache.free(seq)


def test_a_hit_attends_like_the_sequence_that_published_it(backend):
    cache = make_cache(backend, "int4", heads=1, dim=32)
    first = cache.add_sequence()
    extend(cache, first, A[:127]), extend(cache, first, A[:128])  # the second page is yet to be quantized
    cache.publish(first, A)
    second = cache.add_sequence(A)
    for seq in first, second:
        extend(cache, seq, A[:165])
    assert error(*(extend(cache, seq, A[:166]) for seq in (first, second))) < 1e-6


def test_salts_never_share():
    cache, salts = small(max_tokens=2048), [None, "", "1", b"1", 1, "None"]
    assert [serve(cache, A[:100], salt) for salt in salts] == [0] * 6
    assert [hit(cache, A, salt) for salt in salts] == [64] * 6


class Secret(str):
    def __repr__(self):
        return "<hidden>"

    __str__ = __repr__


def test_a_salt_is_its_value():
    cache = small(max_tokens=2048)
    assert [serve(cache, A[:100], salt) for salt in (Secret("a"), Secret("b"), 7, "\ud800", 1 << 20_000)] == [0] * 5
    assert [hit(cache, A, salt) for salt in ("a", np.str_("b"), np.int64(7), np.bytes_(b"a"))] == [64, 64, 64, 0]


@pytest.mark.parametrize("way", [None, "fork", "offload", "save", "truncate"])
def test_a_sequence_keeps_its_salt(way, tmp_path):
    cache = small()
    seq = cache.add_sequence(A[:200], salt="a tenant")
    extend(cache, seq, A[:200])
    if way == "save":
        cache.save(seq, tmp_path / "x")
        assert b"a tenant" not in (tmp_path / "x").read_bytes()
        seq = cache.load(tmp_path / "x")
    elif way == "truncate":
        cache.truncate(seq, 0)
        extend(cache, seq, A[:200])
    elif way is not None:
        seq = cache.fork(seq) if way == "fork" else cache.restore(cache.offload(seq))
    with pytest.raises(ValueError, match="salt must be the one that the sequence has"):
        cache.publish(seq, A, "another")
    cache.publish(seq, A)
    assert [hit(cache, A, salt) for salt in (None, "another", "a tenant")] == [0, 0, 192]


def test_a_sequence_without_a_salt_adopts_the_first_unless_it_shares_pages():
    cache = small(max_tokens=2048)
    first = cache.add_sequence(A)
    extend(cache, first, A[:100])
    cache.publish(first, A, "a")
    extend(cache, first, A[:200])
    cache.publish(first, A)
    assert (hit(cache, A), hit(cache, A, "a")) == (0, 192)
    serve(cache, B[:100])
    for seq in first, cache.add_sequence(B):
        with pytest.raises(ValueError, match="salt must be"):
            cache.publish(seq, B, "b")


def test_tokens_that_contradict_a_found_prefix_are_refused():
    cache = small()
    serve(cache, A[:200])
    seq, other = cache.restore(cache.offload(cache.add_sequence(A))), A[:70] + B
    with pytest.raises(ValueError, match="got others among positions 64 to 127"):
        cache.publish(seq, other)
    assert hit(cache, other) == 64
    cache.truncate(seq, 70)
    extend(cache, seq, other[:200])
    cache.publish(seq, other)
    assert hit(cache, other) == 192


def test_a_windowed_hit_can_be_rolled_back():
    cache = small(window=128, max_rollback=100, max_tokens=2048)
    serve(cache, A[:577])
    seq = cache.add_sequence(A)
    cache.truncate(seq, 576 - 99)
    assert_holds(cache, seq, A)


def test_kept_pages_are_free_and_go_oldest_first_from_the_end():
    cache = small(max_tokens=512, max_seqs=1)
    serve(cache, A[:256]), serve(cache, B[:256])
    report = cache.memory()
    assert (cache.free_tokens, report.kept_bytes, report.used_bytes) == (512, report.free_bytes, 0)
    assert "kept as prefixes" in str(report)
    serve(cache, [9] * 100)
    assert (hit(cache, A), hit(cache, B)) == (128, 256)


@pytest.mark.parametrize("back", [10, 100])
def test_a_rollback_never_changes_a_published_page(back):
    cache = small()
    seq = cache.add_sequence()
    extend(cache, seq, A[:192])
    cache.publish(seq, A)
    cache.truncate(seq, 192 - back)
    other = A[: 192 - back] + B[:150]
    extend(cache, seq, other)
    cache.publish(seq, other)
    assert (hit(cache, A), hit(cache, other)) == (192, 192 if back == 100 else 320)


def test_only_what_is_written_and_final_is_published():
    cache = small()
    seq, x = cache.add_sequence(), keys_of(A[:128])
    cache.begin_step({seq: 128}, hold=True)
    with pytest.raises(StepError, match="publish needs the step to be finished"):
        cache.publish(seq, A)
    cache.layers[0](x, x, -x)
    cache.publish(seq, A[:100])
    assert not cache.abort_step()
    assert hit(cache, A) == 64


@pytest.mark.parametrize("reach", [{"window": [128, None]}, {"window": 128}, {"attention_chunk": [128, None]}])
def test_a_window_needs_only_its_last_pages(reach):
    cache = small(layers=2, max_tokens=2048, **reach)
    serve(cache, A[:600])
    assert [hit(cache, A[:n]) for n in (600, 1000, 300)] == [576, 576, 0]
    assert serve(cache, A[:800]) == 576


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_calls_finds_only_the_right_tokens(seed):
    rng, cache, live, hits = random.Random(seed), small(layers=2, window=[None, 70], max_rollback=90), {}, 0
    for _ in range(150):
        seq, action = rng.choice([*live, None]), rng.choice(["grow", "grow", "publish", "truncate", "free", "abort"])
        if seq is None and len(live) < 3:
            ids = A[: rng.choice([0, 64, 128, 200])] + [rng.randrange(2)] * 400
            live[seq := cache.add_sequence(ids)] = ids
            hits += cache.length(seq) > 0
        elif seq is not None and action in ("grow", "abort"):
            count = min(rng.choice([1, 30, 64, 130]), len(live[seq]) - cache.length(seq))
            if count and cache.fits({seq: count}):
                x = keys_of(live[seq][: cache.length(seq) + count])[-count:]
                cache.begin_step({seq: count}, hold=True)
                [layer(x, x, -x) for layer in cache.layers]
                cache.abort_step() if action == "abort" else cache.end_step()
            elif count:
                with pytest.raises(OutOfPagesError):
                    cache.begin_step({seq: count})
        elif seq is not None and action == "publish":
            cache.publish(seq, live[seq])
        elif seq is not None and action == "truncate":
            length = max(0, cache.length(seq) - rng.choice([5, 60]))
            try:
                cache.truncate(seq, length)
                live[seq] = live[seq][:length] + [rng.randrange(2)] * 300
            except ValueError:
                assert length > 0  # behind the window
        elif seq is not None:
            cache.free(seq), live.pop(seq)
        assert_accounts_add_up(cache)
        for seq, ids in live.items():
            assert_holds(cache, seq, ids)
    assert hits


def test_fits_and_the_error_agree_with_begin_step():
    cache = small(max_context=600)
    a, b = cache.add_sequence(), cache.add_sequence()
    extend(cache, a, A[:300])
    before, free = snapshot(cache), cache.free_tokens
    assert free == 7 * 64
    assert [cache.fits(x) for x in ({b: free}, {b: free + 1}, {a: 20, b: free}, {a: 21, b: free}, {a: 301})] == [
        True,
        False,
        True,
        False,
        False,
    ]
    with pytest.raises(OutOfPagesError) as caught:
        cache.begin_step({a: 21, b: free})
    assert (caught.value.needed, caught.value.free) == (8, 7)
    assert snapshot(cache)[:3] == before[:3]
    with pytest.raises(ValueError, match="unknown or freed"):
        cache.fits({9: 1})


@pytest.mark.parametrize("ids", ["text", b"bytes", [1.5], [[1]], torch.ones(3), torch.ones(1, 3).long(), 5])
def test_tokens_that_are_not_a_row_of_integers_are_refused(ids):
    with pytest.raises((TypeError, ValueError), match="token_ids must be"):
        small().add_sequence(ids)
