"""Long chunks, which widen their sequence's pages for PyTorch's attention."""

from itertools import accumulate
from unittest import mock

import pytest
import torch
from harness import add, checked_step, contents, make_cache, peaked, qkv, same, step
from hypothesis import given
from hypothesis import strategies as st

from kvquant import PagedQuantCache, dense_bytes
from kvquant.kernels import chunks
from kvquant.kernels.calls import Chunk


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    """Every chunk counts as long, and a block is two pages. It gives the number of blocks so far."""
    monkeypatch.setattr(chunks, "_is_faster_on_a_cpu", lambda *args: True)
    monkeypatch.setattr(chunks, "WORKSPACE_TOKENS", 128)
    monkeypatch.setattr(chunks, "_flash", flash := mock.Mock(wraps=chunks._flash))
    return lambda: sum(not call.args[3] for call in flash.call_args_list)


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (80, torch.float16)])
def test_chunks_share_a_step_with_prompts_drafts_and_decoding(backend, fmt, dim, dtype, blocks):
    cache = make_cache(backend, fmt, dim=dim, dtype=dtype, max_seqs=6)
    seqs = [add(cache, *peaked(cache, length)[1:]) for length in (0, 150, 0, 270, 20, 191)]
    counts = dict(zip(seqs, (20, 1, 20, 70, 17, 3), strict=True))
    checked_step(cache, counts, *peaked(cache, sum(counts.values()) + 5, group=3))
    assert blocks() == 3 + 1
    checked_step(cache, dict.fromkeys(seqs, 1), *peaked(cache, 6))


def test_the_path_does_not_change_what_is_stored(backend, blocks):
    dense, fused = caches = [make_cache(backend, "int4", heads=1) for _ in range(2)]
    q, k, v = peaked(dense, 300)
    for cache, options in zip(caches, ({}, {"return_lse": True}), strict=True):
        step(cache, {add(cache, k[:100], v[:100], q[:100]): 200}, q[100:], k[100:], v[100:], **options)
    assert blocks() == 1
    assert same(contents(dense, 0), contents(fused, 0))


def test_a_window_that_hides_tokens_takes_the_chunk_kernel(backend, blocks):
    cache = make_cache(backend, heads=1, window=200)
    seq = add(cache, *peaked(cache, 170)[1:])
    for _ in range(2):
        checked_step(cache, {seq: 30}, *peaked(cache, 30))
        assert blocks() == 2


@pytest.mark.parametrize("which", [1, 2])
@pytest.mark.parametrize(("bad", "position"), [(torch.nan, 5), (-torch.inf, 5), (-torch.inf, 190), (torch.inf, 205)])
def test_a_non_finite_token_shows_in_its_own_sequence_alone(backend, which, bad, position):
    cache = make_cache(backend, heads=1, dim=32)
    sound = qkv(cache, 220)
    spoiled = [sound[0].abs(), sound[1].clone(), sound[2].clone()]
    spoiled[which][position, 0, 7] = bad
    counts = {add(cache, k[:200], v[:200]): 20 for _, k, v in (spoiled, sound)}
    out = step(cache, counts, *(torch.cat([x[200:], y[200:]]) for x, y in zip(spoiled, sound, strict=True)))
    assert out[5:20].isnan().all()
    assert out[20:].isfinite().all()


def test_the_workspace_is_counted_and_stays_within_a_layer_of_a_sequence(backend):
    cache = make_cache(backend, layers=2, heads=1, dim=32)
    seq, before = cache.add_sequence(), cache.memory().allocated_bytes
    for workspace in 0, 64, 128, 128:
        step(cache, {seq: 64}, *qkv(cache, 64))
        assert cache.memory().allocated_bytes - before == dense_bytes(1, 1, 32, workspace)
    assert cache.memory().allocated_bytes == sum(x.nbytes for x in cache.tensors())


def test_under_a_budget_the_workspace_is_reserved(backend, blocks):
    cache = PagedQuantCache(1, 1, 32, max_bytes=1 << 17, num_q_heads=2, backend=backend)
    seq, before = add(cache, *qkv(cache, 300)[1:]), cache.memory().allocated_bytes
    checked_step(cache, {seq: 40}, *qkv(cache, 40))
    assert blocks() >= 3
    assert cache.memory().allocated_bytes == before <= 1 << 17


@pytest.mark.parametrize(
    ("backend", "matrix_units", "tokens", "wanted"),
    [("cpu", False, 600, False), ("cpu", True, 600, True), ("cpu", True, 100, False), ("reference", False, 600, True)],
)
def test_a_cpu_widens_where_that_is_faster(backend, matrix_units, tokens, wanted, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(chunks, "_cpu_multiplies", lambda dtype: matrix_units)
    q, prompt = torch.empty(tokens, 4, 32), Chunk(0, 0, tokens, 0)
    assert chunks.choose(backend, q, 1, [prompt]) == [[prompt]]
    assert len(chunks.choose(backend, q, 1, [prompt, prompt._replace(length=500)])) == 2 * wanted


@given(st.lists(st.tuples(st.sampled_from([0, 500]), st.sampled_from([17, 90, 256, 257, 900, 2000])), max_size=60))
def test_a_gpu_gives_only_its_few_longest_chunks_calls_of_their_own(sizes):
    rows = accumulate((tokens for _, tokens in sizes), initial=0)
    every = [Chunk(task, *size, row) for task, (size, row) in enumerate(zip(sizes, rows, strict=False))]
    batches = chunks.choose("triton", mock.Mock(is_cuda=True), 1, every)
    taken = [chunk for batch in batches for chunk in batch]
    assert len(batches) <= 4
    assert all(chunk.tokens < x.tokens for chunk in set(every) - set(taken) for x in taken)


def test_the_chunk_kernel_serves_what_pytorch_is_not_given(backend, monkeypatch):
    monkeypatch.setattr(chunks, "choose", lambda *args: [[x] for x in args[3] if x.tokens > 20])
    cache = make_cache(backend, heads=1, dim=32)
    counts = {add(cache, *peaked(cache, length)[1:]): n for length, n in ((0, 20), (100, 21), (70, 1), (130, 17))}
    checked_step(cache, counts, *peaked(cache, 59))


def test_a_prompt_that_starts_between_two_aligned_addresses(backend):
    cache = make_cache(backend, heads=1)
    inputs = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in peaked(cache, 40)]
    checked_step(cache, {cache.add_sequence(): 40}, *inputs)
    assert not any(x.data_ptr() % 16 for x in chunks._flash.call_args.args[:3])
