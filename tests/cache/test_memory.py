"""The byte report."""

import weakref
from unittest import mock

import pytest
import torch
from harness import DEVICE, add, contents, make_cache, qkv, same, step
from torch.utils._python_dispatch import TorchDispatchMode

from kvquant import PagedQuantCache, dense_bytes, estimate
from kvquant.format import cards
from kvquant.kernels import chunks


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
    scratch_on_h100 = 4 * cache._allocator.shape.partial_floats(q_heads, cards.H100)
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


@pytest.mark.parametrize("counts", [[40] * 8, [16] * 8, [100, 4, 1, 1, 1, 1, 1, 1]])
def test_max_bytes_holds_during_every_step(counts):
    budget = 64 << 20
    cache = PagedQuantCache(8, 8, 128, "int4", max_bytes=budget, max_seqs=8)
    batch = {cache.add_sequence(): count for count in counts}
    inputs, outputs = qkv(cache, sum(counts), group=4), sum(counts) * 32 * 128 * 2
    for _ in range(5):
        before = contents(cache, 0)
        with torch.profiler.profile(profile_memory=True) as profile:
            cache.begin_step(batch, hold=True)
        assert sum(max(x.self_cpu_memory_usage, x.self_device_memory_usage, 0) for x in profile.events()) < outputs
        assert sum(x.nbytes for x in cache.tensors()) == cache.memory().allocated_bytes <= budget
        for layer in cache.layers:
            layer(*inputs)
        cache.abort_step()
        assert same(contents(cache, 0), before)
        step(cache, batch, *inputs)


@pytest.mark.parametrize("compiled", [False, True])
def test_under_a_budget_drafts_use_the_reserved_scratch(compiled):
    torch._dynamo.reset()
    cache = PagedQuantCache(1, 1, 32, max_bytes=1 << 20, max_seqs=4)
    counts, layer = {cache.add_sequence(): 16 for _ in range(4)}, cache.layers[0]
    scratch = cache.tensors()[-1].fill_(torch.nan)
    cache.begin_step(counts)
    (torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer)(*qkv(cache, 64, group=8))
    assert scratch.isfinite().any()
    cache.begin_step(counts)
    with pytest.raises(ValueError, match="got 64 heads: pass num_q_heads=64"):
        layer(*qkv(cache, 64, group=64))


def test_tables_grow_no_faster_than_the_tokens():
    def tables(seqs, **size):
        return PagedQuantCache(24, 2, 64, "int4", max_seqs=seqs, device="meta", **size).memory().tables_bytes

    assert tables(1024, max_bytes=70 << 30) < 8 << 20
    assert tables(1000, max_tokens=1000 * 4096) <= 10.1 * tables(100, max_tokens=100 * 4096)


def test_the_saving_is_quantizations_alone_as_in_the_estimate():
    config = {"num_hidden_layers": 6, "num_attention_heads": 8, "hidden_size": 1024, "sliding_window": 1024}
    config |= {"model_type": "gemma3_text", "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    cache = PagedQuantCache.from_config(config, max_tokens=32_768, max_context=32_768, device="meta")
    cache.begin_step({cache.add_sequence(): 32_768})
    report = cache.memory()
    assert report.saving == pytest.approx(estimate(config, 32_768).saving, rel=0.02)
    assert report.window_saving == 6 * 32 / (32 + 5)
    assert f"used: {report.saving:.2f}x smaller" in str(report)
    assert "the windows save 5.19x" in str(report)


def test_decoding_gets_its_scratch_back_after_growing():
    cache = PagedQuantCache(1, 1, 32, max_tokens=64)
    seq, inputs = cache.add_sequence(), qkv(cache, 1)
    step(cache, {seq: 1}, *inputs)
    cache.grow(max_tokens=128)
    before = cache.memory().scratch_bytes
    step(cache, {seq: 1}, *inputs)
    assert cache.memory().scratch_bytes > before


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made within it."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            self.live.update(
                x.untyped_storage()
                for x in (result if isinstance(result, tuple) else [result])
                if isinstance(x, torch.Tensor)
            )
            self.peak = max(self.peak, sum(memory.nbytes() for memory in self.live))
        return result


@pytest.mark.skipif(DEVICE == "cuda", reason="the imitation of CUDA has tensors of its own")
@pytest.mark.parametrize("group", [1, 4])
def test_a_later_chunk_holds_no_more_than_vllm_is_told(group):
    """PyTorch's attention is called in the model's dtype, as on a GPU, where widening takes only the scratch."""
    cache = make_cache(None, dim=128, dtype=torch.bfloat16, max_tokens=4096)
    seq, widened = add(cache, *qkv(cache, 100)[1:]), [torch.randn(2, 2, 64, 128).bfloat16()] * 3
    q, k, v = torch.cat(qkv(cache, 2048, group), 1).split([2 * group, 2, 2], 1)
    cache.begin_step({seq: 2048})
    with (
        mock.patch.multiple(chunks, _cpu_multiplies=lambda _: True, _cached_blocks=lambda *_: widened),
        PeakBytes() as held,
    ):
        out = cache.layers[0](q, k, v)
    assert 3 * out.nbytes < held.peak - out.nbytes <= chunks.HELD_QUERIES * out.nbytes
