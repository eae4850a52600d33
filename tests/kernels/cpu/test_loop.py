"""What is particular to the CPU loop: its splits and its threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import DEVICE, add, checked_step, contents, error, make_cache, page_bytes, peaked, qkv, same, step
from hypothesis import given, settings
from hypothesis import strategies as st

from kvquant import PagedQuantCache, ops
from kvquant.format.layout import FORMATS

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


@pytest.mark.parametrize(("spec", "dim"), [("int8", 256), ("int8", 512), ("int4", 128), ("int4", 512)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(spec, dim, sign):
    """Every code is the highest, and every digit of the folded queries and of the weights is at its limit."""
    cache = make_cache("cpu", spec, heads=1, dim=dim, dtype=torch.float32)
    layer, seq = cache.layers[0], add(cache, *qkv(cache, 96)[1:])
    record, data = layer.storage.record, layer.storage.pages[layer.storage.table[0, 0], 0]
    data[: record.code_bytes] = 255
    zero, gain, key_step = data[record.key_zero : record.value_zero].view(torch.float16).view(3, dim)
    zero[:], gain[:], key_step[:] = 0, 1, 2.0**-9
    data[record.value_step :].view(torch.float16)[:] = 0.1
    q, k, v = qkv(cache, 1)
    q[:] = 0
    q[..., : dim // 16] = sign  # the first place of each block, which the rotation spreads evenly
    checked_step(cache, {seq: 1}, q, k, v, return_lse=True)


@pytest.mark.parametrize("heads", [1, 8])
def test_other_sequences_change_only_the_last_bits(heads):
    """They move the cuts between shares, which must not change which pages get a second digit."""
    results = []
    for before in 0, 700, 12_345:
        torch.manual_seed(0)
        cache = make_cache("cpu", "int4", heads=heads, dim=32, dtype=torch.float32, max_tokens=24_000)
        (q, k, v), mine = qkv(cache, 2), add(cache, *qkv(cache, 9000)[1:])
        results.append(step(cache, {add(cache, *qkv(cache, before)[1:]): 1, mine: 1}, q, k, v)[1])
    assert max(error(x, results[0]) for x in results) < 1e-4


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
