"""The byte report."""

import pytest
import torch
from harness import add, make_cache, qkv

from kvquant import PagedQuantCache, dense_bytes
from kvquant.format import cards


def test_the_dense_formula():
    assert dense_bytes(32, 32, 128, 2048) == 2**30
    assert dense_bytes(80, 8, 128, 4096, batch=8) == 10_737_418_240
    assert dense_bytes(1, 1, 32, 3, bytes_per_element=0.5) == 96
    with pytest.raises(ValueError, match="tokens must be at least 0, got -1"):
        dense_bytes(1, 1, 32, -1)


def test_the_parts_add_up_to_the_tensors(backend):
    cache = make_cache(backend, ["int4", "fp8"], layers=2, heads=1, window=[None, 64])
    cache.fork(add(cache, *qkv(cache, 300)[1:]))
    report = cache.memory()
    assert sum(report.parts.values()) == report.allocated_bytes == sum(x.nbytes for x in cache.tensors())
    assert report.codes_bytes == 4 * 4096 + 1 * 8192  # the window keeps one of the four full pages
    assert report.scales_bytes == 5 * 640
    assert report.slack_bytes == 4736 + 8832
    assert report.dense_bytes == dense_bytes(2, 1, 64, 300, batch=2)
    assert report.windowed_dense_bytes == dense_bytes(1, 1, 64, 300 + 64, batch=2)


@pytest.mark.parametrize("q_heads", [32, 64])
@pytest.mark.parametrize(("fmt", "saving"), [("int4", 3.4), ("int8", 1.82), ("fp8", 1.82)])
def test_32k_tokens_with_everything_counted(fmt, saving, q_heads):
    cache = PagedQuantCache(3, 8, 128, fmt, max_tokens=32_768, device="cpu")
    cache.begin_step({cache.add_sequence(): 32_768})
    report = cache.memory()
    scratch_on_h100 = 4 * cache._shape.partial_floats(q_heads, cards.H100)
    assert report.dense_bytes / (report.allocated_bytes + scratch_on_h100) >= saving


def test_a_short_sequence_is_shown_to_cost_more_than_dense():
    cache = make_cache("reference")
    assert "dense formula" in str(cache.memory())
    add(cache, *qkv(cache, 10)[1:])
    report = cache.memory()
    assert report.saving < 1
    assert report.bits_per_element > 16
    assert "larger than dense" in str(report)


@pytest.mark.parametrize("q_heads", [None, 32])
def test_max_bytes_is_a_ceiling_and_is_used(backend, q_heads):
    cache = PagedQuantCache(2, 2, 32, max_bytes=2_000_000, max_seqs=3, num_q_heads=q_heads, backend=backend)
    cache.begin_step({cache.add_sequence(): 1})
    cache.layers[0](*qkv(cache, 1, group=16))
    assert 1_950_000 < cache.memory().allocated_bytes <= 2_000_000


@pytest.mark.gpu
def test_the_total_is_the_allocators_count():
    def requested():
        return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)

    before = requested()
    cache = PagedQuantCache(4, 8, 128, max_tokens=10_000, max_seqs=5, num_q_heads=32, device="cuda")
    assert cache.memory().allocated_bytes == requested() - before
