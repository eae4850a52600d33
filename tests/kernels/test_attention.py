"""Attention against float64 over the same stored values, and against unquantized attention."""

from functools import partial
from unittest import mock

import pytest
import torch
from harness import (
    FORMAT_ERROR,
    add,
    assert_rows_close,
    attention,
    checked_step,
    error,
    make_cache,
    peaked,
    qkv,
    same,
    step,
    store,
)

from kvquant import merge_attention, ops
from kvquant.format import cards
from kvquant.kernels.calls import Extent
from kvquant.kernels.settings import NO_OVERLAP, Decode, Merge, Prefill, Settings
from kvquant.kernels.triton import compiled as launching
from kvquant.kernels.triton import devices
from kvquant.ops.plan import Plan


def filled(cache, *lengths):
    return [add(cache, *peaked(cache, length)[1:]) for length in lengths]


def test_ragged_decode_across_a_page_boundary(backend, fmt):
    cache = make_cache(backend, fmt, dim=128, dtype=torch.bfloat16)
    counts = dict.fromkeys(filled(cache, 415, 0, 127, 30), 1)
    for _ in range(2):
        checked_step(cache, counts, *peaked(cache, 5, group=4), return_lse=True)


@pytest.mark.parametrize(
    ("spec", "q_heads", "heads", "dim", "dtype"),
    [
        ("int4", 2, 2, 32, torch.float16),
        (("int8", "int4"), 9, 3, 48, torch.bfloat16),
        (("int4", "fp8"), 7, 1, 80, torch.float32),
        ("fp8", 19, 1, 96, torch.float16),
        (("fp8", "int8"), 8, 1, 160, torch.bfloat16),
        ("int4", 2, 1, 256, torch.float32),
        ("int4", 8, 1, 512, torch.bfloat16),
        ("int8", 2, 1, 320, torch.float32),
        ("exact", 6, 2, 80, torch.bfloat16),
        ("exact", 2, 1, 512, torch.float32),
    ],
)
def test_shapes_formats_and_dtypes(backend, spec, q_heads, heads, dim, dtype):
    cache = make_cache(backend, spec, heads=heads, dim=dim, dtype=dtype)
    a, b = filled(cache, 250, 70)
    for counts in {b: 1, a: 1}, {a: 20, b: 3}:
        checked_step(cache, counts, *peaked(cache, sum(counts.values()), q_heads // heads))


def test_prompt_chunk_drafts_and_decode_share_a_step(backend, fmt):
    cache = make_cache(backend, fmt, heads=1, max_seqs=5)
    counts = dict(zip(filled(cache, 0, 230, 190, 300, 100), (150, 140, 4, 1, 14), strict=True))
    checked_step(cache, counts, *peaked(cache, sum(counts.values()) + 9), return_lse=True)
    checked_step(cache, dict.fromkeys(counts, 2), *peaked(cache, 10))


@pytest.mark.parametrize("return_lse", [False, True])
def test_first_prompts_with_and_without_sdpa(backend, return_lse):
    cache = make_cache(backend, dtype=torch.bfloat16)
    counts = dict(zip(filled(cache, 0, 0, 0, 0), (70, 70, 3, 130), strict=True))
    checked_step(cache, counts, *peaked(cache, 280), return_lse=return_lse)
    checked_step(cache, dict.fromkeys(counts, 1), *peaked(cache, 4))


def test_more_sequences_than_one_round_of_the_search_covers(backend):
    cache = make_cache(backend, heads=1, dim=32, max_seqs=40)
    counts = {cache.add_sequence(): 1 + i % 3 * 8 for i in range(40)}
    checked_step(cache, counts, *peaked(cache, sum(counts.values()), group=1))


@pytest.mark.parametrize("option", ["scale", "softcap", "sinks", "alibi_slopes", "all"])
def test_options(backend, option):
    cache = make_cache(backend, "int4", window=150 if option == "all" else None)
    options = {
        "scale": 0.07,
        "softcap": 2.0,
        "sinks": torch.tensor([-torch.inf, 0.0, 4.0, 8.0], device=cache.device),
        "alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0.001], device=cache.device),
    }
    a, b = filled(cache, 260, 200)
    checked_step(
        cache,
        {a: 3, b: 30},
        *peaked(cache, 33),
        return_lse=True,
        **(options if option == "all" else {option: options[option]}),
    )


@pytest.mark.parametrize("window", [1, 40, 64, 161])
def test_windows_in_a_pool_that_must_reuse_pages(backend, window):
    cache = make_cache(backend, heads=1, dim=32, window=window, max_seqs=2, max_tokens=4096)
    a, b = cache.add_sequence(), cache.add_sequence()
    for counts in {a: 318, b: 90}, {a: 1, b: 1}, {a: 7, b: 270}, {a: 290, b: 1}, {b: 1, a: 1}:
        checked_step(cache, counts, *peaked(cache, sum(counts.values()), group=1))


@pytest.mark.parametrize(("spec", "size"), [("int8", 128), ("int4", 150), ("exact", 200)])
def test_fixed_chunks_of_positions(backend, spec, size):
    cache = make_cache(backend, spec, heads=1, dim=32, attention_chunk=size, max_seqs=2)
    a, b = filled(cache, 2 * size - 3, 100)
    for counts in {a: 1, b: 1}, {a: 4, b: size}, {a: size - 8, b: 1}, {a: 1, b: 20}:
        checked_step(cache, counts, *peaked(cache, sum(counts.values()), group=1))


def test_a_spoiled_value_in_either_half_of_a_wide_head_shows_in_the_whole_row(backend):
    cache = make_cache(backend, heads=1, dim=512)
    q, k, v = qkv(cache, 3)
    v[0, 0, 5] = v[1, 0, 500] = torch.inf
    out = step(cache, dict.fromkeys(filled(cache, 0, 0, 0), 1), q, k, v)
    assert out[:2].isnan().all()
    assert out[2].isfinite().all()


def test_an_attention_sink_does_not_drown_the_other_values(backend, fmt):
    cache = make_cache(backend, fmt, heads=1)
    q, k, v = qkv(cache, 321)
    q[:] = q[0, 0]
    k[0], v[0] = 1.6 * q[0, 0], 1e-3 * v[0]
    seq = add(cache, k[:300], v[:300])
    checked_step(cache, {seq: 1}, q[300:301], k[300:301], v[300:301])
    checked_step(cache, {seq: 20}, q[301:], k[301:], v[301:])


def test_error_against_unquantized_attention(backend, fmt):
    cache = make_cache(backend, fmt, heads=1, dim=128, max_tokens=4096)
    q, k, v = qkv(cache, 2048 + 36, group=8)
    seq = add(cache, k[:-4], v[:-4])
    assert error(step(cache, {seq: 4}, q[-4:], k[-4:], v[-4:]), attention(q[-4:], k, v)[0]) <= FORMAT_ERROR[fmt]


@pytest.mark.parametrize("queries", [1, 5, 20])
def test_a_context_split_in_two_merges_to_the_whole(backend, queries):
    cache = make_cache(backend, heads=1)
    parts = filled(cache, 200, 0, 150)
    before = [cache.layers[0].read(seq) for seq in parts]
    q = peaked(cache, queries)[0]
    cache.begin_step(dict.fromkeys(parts, queries), append=False)
    outs, lses = cache.layers[0](q.repeat(3, 1, 1), return_lse=True)
    out, lse = merge_attention(outs.chunk(3), lses.chunk(3))

    k, v = (torch.cat(pieces) for pieces in zip(*before, strict=True))
    want, want_lse, _ = (torch.cat(x) for x in zip(*(attention(row[None], k, v) for row in q), strict=True))
    assert error(out, want) < 3e-3
    torch.testing.assert_close(lse.double(), want_lse, atol=5e-3, rtol=0)
    assert same([cache.layers[0].read(seq) for seq in parts], before)


def test_querying_a_layer_before_its_turn_sees_only_what_it_holds(backend):
    cache = make_cache(backend, heads=1)
    (seq,), layer, q = filled(cache, 200), cache.layers[0], peaked(cache, 1)[0]
    want, _, spread = attention(q, *layer.read(seq))
    cache.begin_step({seq: 70})
    assert_rows_close(layer.query_stored(q, [seq]), want, spread)


def test_a_sequence_is_blind_to_neighbours_unused_memory_and_page_order(backend, fmt):
    def run(fill, shuffle, neighbour):
        cache = make_cache(backend, fmt, heads=1, fill=fill, shuffle=shuffle)
        torch.manual_seed(1)
        q, k, v = peaked(cache, 260)
        cache.free(add(cache, k * neighbour, v * neighbour))
        other, mine = add(cache, k[:130] * neighbour, v[:130] * neighbour), cache.add_sequence()
        store(cache, mine, k[:191], v[:191])
        results = []
        for n in 1, 20:
            both = [torch.cat([x[:n] * neighbour, x[-n:]]) for x in (q, k, v)]
            results.append(step(cache, {other: n, mine: n}, *both)[n:])
        return results, cache.layers[0].read(mine)

    first = run(0, 1, 1.0)
    assert first[0][0].isfinite().all()
    assert same(first, run(0xFF, 2, torch.nan))


@pytest.mark.parametrize("live", [1, 3])
def test_few_workers_and_a_graph_with_more_rows_than_sequences(live):
    """One worker reads more pages than it holds ids for. With many, the merge takes its tile for few sequences."""
    cache = make_cache("triton", "int4", heads=1, dim=32, max_tokens=8192, max_seqs=16)
    seqs = filled(cache, *[2300, 70, 130][:live])
    for workers in 1, 40:
        cache.end_step()
        cache.layers[0].group.plan = Plan(16, workers, Extent(), cache.device)
        with mock.patch.object(devices, "card_of", return_value=cards.INTERPRETER._replace(processors=40)):
            checked_step(cache, dict.fromkeys(seqs, 1), *peaked(cache, 9))


@pytest.mark.parametrize("compiled", [False, True])
def test_launch_settings_that_are_passed_in_are_used_and_change_no_result(compiled, backend):
    torch._dynamo.reset()
    cache = make_cache(backend, heads=1, dim=48)
    (seq,), layer, (q, k, v) = filled(cache, 700), cache.layers[0], peaked(cache, 1, group=3)
    want, _, spread = attention(q, *(torch.cat(x) for x in zip(layer.read(seq), (k, v), strict=True)))
    decode, merge = Decode(16, 2, 8, 32), Merge(2, 16, 2)
    settings = Settings(decode, decode, merge, merge, NO_OVERLAP, Prefill(64, 32, 4, 1))
    plan = ops.make_plan(layer.storage, backend=backend, settings=settings)
    ops.plan_step(plan, [0], [700], [1])
    attend = partial(ops.attend, q, k, v, layer.storage, plan, defer_pages=True, backend=backend)
    with mock.patch.object(launching, "run", wraps=launching.run) as run:
        out = (torch.compile(lambda: attend(), fullgraph=True, backend="eager") if compiled else attend)()
    assert_rows_close(out, want, spread)
    if backend == "triton":
        first, second = (call.args[0].spec.tile for call in run.call_args_list)
        assert (first, second.few.tile, second.many.tile) == (decode, merge, merge)
