"""What is particular to the CPU loop: its splits, its threads and its 16-bit operands."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import DEVICE, add, checked_step, contents, make_cache, page_bytes, peaked, qkv, same, step
from hypothesis import given, settings
from hypothesis import strategies as st

from kvquant import PagedQuantCache, ops
from kvquant.format.layout import FORMATS
from kvquant.hf.deferred import Deferred

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the tests' tensors are on the GPU")

formats = st.sampled_from(list(FORMATS))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_it_is_the_default_on_a_cpu_and_only_there():
    assert PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu").backend == "cpu"
    assert PagedQuantCache(1, 1, 32, max_tokens=64, device="meta").backend == "reference"
    with pytest.raises(ValueError, match="backend='cpu' needs device 'cpu', got meta"):
        PagedQuantCache(1, 1, 32, max_tokens=64, device="meta", backend="cpu")


@settings(max_examples=150)
@given(
    spec=st.tuples(formats, formats),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 11), st.integers(2, 16)),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    window=st.none() | st.integers(1, 2500),
    sequences=st.lists(st.tuples(st.integers(0, 2500), st.integers(1, 20) | st.just(70)), min_size=1, max_size=3),
    chosen=st.sets(st.sampled_from(["scale", "softcap", "sinks", "alibi_slopes", "return_lse"])),
)
def test_any_step_is_right(spec, shape, dtype, window, sequences, chosen):
    torch.manual_seed(0)
    if dtype == torch.float16:
        chosen = chosen - {"sinks"}  # a sink can shrink a whole row into fp16's subnormal numbers
    heads, group, blocks = shape
    cache = make_cache("cpu", spec, heads=heads, dim=16 * blocks, dtype=dtype, window=window, max_tokens=8192)
    counts = {add(cache, *peaked(cache, length)[1:]): count for length, count in sequences}
    options = {"scale": 0.05, "softcap": 9.0, "return_lse": True}
    options |= {"sinks": 3 * torch.randn(heads * group), "alibi_slopes": torch.rand(heads * group) / 20}
    checked_step(cache, counts, *peaked(cache, sum(counts.values()) + 1, group), **{x: options[x] for x in chosen})


def decode(seed, steps=70):
    """Long, short and chunked sequences, across a page boundary."""
    generator = torch.Generator().manual_seed(seed)
    cache = make_cache("cpu", "int4", heads=4, dim=128, dtype=torch.float32, max_tokens=12_000, max_seqs=20)
    seqs = [add(cache, *torch.randn(2, n, 4, 128, generator=generator)) for n in (6000, 2100, *range(18))]
    results = []
    for counts in [dict(zip(seqs, [4, 100, *[1] * 18], strict=True))] + [dict.fromkeys(seqs, 1)] * steps:
        inputs = torch.randn(sum(counts.values()), 24, 128, generator=generator).split([16, 4, 4], 1)
        results.append(step(cache, counts, *inputs))
    return results, contents(cache, seqs[1])


def test_the_bits_do_not_depend_on_the_threads(set_threads):
    results = []
    for count in 1, 2, 5:
        set_threads(count)
        results.append(decode(0, steps=2))
    assert same(results[0], results[1])
    assert same(results[0], results[2])


def test_two_threads_with_a_cache_each():
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(decode, [1, 2]))
    assert same(together, [decode(1), decode(2)])


def test_more_pages_than_the_encoder_takes_at_once():
    caches = [make_cache(backend, heads=3, dim=256, max_tokens=4096) for backend in ("cpu", "reference")]
    _, k, v = peaked(caches[0], 1800)
    for cache in caches:
        seqs = [add(cache, k[:n], v[:n]) for n in (63, 0, 100)]
        cache.begin_step(dict(zip(seqs, (900, 1, 899), strict=True)))
        cache.layers[0].store(k, v)
    assert same(*([[page_bytes(cache, seq), contents(cache, seq)] for seq in seqs] for cache in caches))


def test_the_largest_products_do_not_overflow():
    """Every code is 255, and every folded query is at its limit."""
    cache = make_cache("cpu", "int8", heads=1, dim=256, dtype=torch.float32)
    layer, seq = cache.layers[0], add(cache, *qkv(cache, 96)[1:])
    record, data = layer.storage.record, layer.storage.pages[layer.storage.table[0, 0], 0]
    data[: record.code_bytes] = 255
    zero, gain, key_step = data[record.key_zero : record.value_zero].view(torch.float16).view(3, 256)
    zero[:], gain[:], key_step[:] = 0, 1, 2.0**-9
    q, k, v = qkv(cache, 1)
    q[:] = 0
    q[..., :16] = 1  # the first place of each block, which the rotation spreads evenly
    checked_step(cache, {seq: 1}, q, k, v, return_lse=True)


def test_a_huge_softcap_changes_nothing():
    cache = make_cache("cpu", dtype=torch.float32)
    checked_step(cache, {add(cache, *peaked(cache, 300)[1:]): 1}, *peaked(cache, 1), softcap=1e9)


@settings(max_examples=40)
@given(st.lists(st.integers(-(2**31), 2**31 - 1) | st.integers(-1, 4), min_size=4, max_size=4), st.integers(0, 600))
def test_a_wild_table_touches_nothing_outside_the_pool(entries, length):
    table = torch.tensor([entries], dtype=torch.int32)
    layer = ops.allocate(table, 6, 1, 32, dtype=torch.float32)
    layer.pages.zero_()
    inner = layer._replace(pages=layer.pages[1:5])
    plan = ops.make_plan(inner)
    ops.plan_step(plan, [0], [length], [130])
    out = ops.attend(*torch.randn(3, 130, 1, 32), inner, plan)
    read = (entries + [-1] * 9)[: max(0, length - 32) // 64]
    assert out.isfinite().all() if all(0 <= page < 4 for page in read) else out.isnan().all()
    assert not layer.pages[[0, 5]].any()


def test_a_tensor_without_memory_is_refused():
    cache = make_cache("cpu")
    q, k, v = qkv(cache, 1)
    cache.begin_step({cache.add_sequence(): 1})
    with pytest.raises(TypeError, match="q, k and v must have memory of their own, got Tensor, Deferred and Tensor"):
        cache.layers[0](q, Deferred(None, lambda: k, k.shape, k.dtype, k.device), v)
