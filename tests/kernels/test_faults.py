"""Kinds of fault that other KV caches have had. Short inputs run again past 192 tokens, to reach full pages."""

import pytest
import torch
from harness import (
    DEVICE,
    FORMAT_ERROR,
    add,
    attention,
    checked_step,
    contents,
    error,
    make_cache,
    page_bytes,
    peaked,
    qkv,
    same,
    step,
)

from kvquant import PagedQuantCache, ops


def last_row(cache, q, k, v, tokens=1, **options):
    """Store all but the last tokens, then attend with those."""
    seq = add(cache, k[:-tokens], v[:-tokens])
    return step(cache, {seq: tokens}, q[-tokens:], k[-tokens:], v[-tokens:], **options)[-1].float()


def assert_near(got, want, tolerance):
    torch.testing.assert_close(got, torch.zeros_like(got) + want, atol=tolerance, rtol=0)


def test_one_token_among_poison_and_padding_returns_its_value(backend, fmt):
    cache = make_cache(backend, fmt)
    q, k, v = qkv(cache, 4, group=1)
    q[1:], k[1:], v[1:] = torch.nan, torch.nan, torch.nan
    out, lse = step(cache, {cache.add_sequence(): 1}, q, k, v, return_lse=True)
    assert same(out, torch.cat([v[:1], torch.zeros_like(v[1:])]))
    assert (lse[1:] == -torch.inf).all()


@pytest.mark.parametrize("length", [3, 255])
def test_empty_splits_and_a_sink(backend, length):
    cache = make_cache(backend, heads=1)
    q, k, v = qkv(cache, length)
    assert_near(last_row(cache, 0 * q, k, 0 * v + 1), 1, 2e-3)
    assert_near(last_row(cache, 0 * q, k, 0 * v + 1, sinks=q.new_zeros(2)), length / (length + 1), 2e-3)


@pytest.mark.parametrize("gibibytes", [2, pytest.param(4, marks=pytest.mark.gpu)])
def test_offsets_do_not_wrap(backend, gibibytes):
    """Untouched host memory costs nothing."""
    table = torch.zeros(1, 4, dtype=torch.int32, device=DEVICE)
    pages = (gibibytes << 30) // 8832 + 8
    layer = ops.allocate(table, pages, 1, 64, "int8", torch.float16)
    plan = ops.make_plan(layer, backend=backend)
    q, k, v = torch.randn(3, 204, 1, 64, device=DEVICE).half()
    far = (
        torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE).as_strided((3, 1, 64), (2**30, 64, 1)).copy_(q[-3:])
    )
    results = []
    for first, queries in (0, q[-3:]), (pages - 4, far):
        table[0] = torch.arange(first, first + 4)
        ops.plan_step(plan, [0], [0], [201])
        ops.store(k[:201], v[:201], layer, plan, backend=backend)
        ops.plan_step(plan, [0], [201], [3])
        results.append(ops.attend(queries, k[-3:], v[-3:], layer, plan, backend=backend))
    assert same(*results)
    assert error(results[0], attention(q[-3:], k, v)[0]) < FORMAT_ERROR["int8"]


@pytest.mark.parametrize("count", [1, 63])
@pytest.mark.parametrize("length", [129, 257])
def test_a_length_past_the_table_stays_in_bounds(backend, length, count):
    table = torch.tensor([[0, 1], [2, 3]], dtype=torch.int32, device=DEVICE)
    layer = ops.allocate(table, 4, 1, 32, dtype=torch.float16)
    layer.pages.zero_(), layer.recent.zero_()
    plan = ops.make_plan(layer, backend=backend)
    ops.plan_step(plan, [0], [length], [count])
    with pytest.raises(ValueError, match="within the table's 2 pages"):
        ops.check_tables(layer, plan)
    out = ops.attend(*torch.randn(3, count, 1, 32, device=DEVICE).half(), layer, plan, backend=backend)
    assert (
        out.isnan().all() if length == 257 else out.isfinite().all()
    )  # at 129 the ring still has what the table lacks
    assert not layer.pages.any()


@pytest.mark.parametrize(("q_heads", "heads"), [(28, 4), (9, 3), (71, 1)])
def test_each_query_head_reads_its_own_kv_head(backend, q_heads, heads):
    cache = make_cache(backend, heads=heads, dim=32)
    q, k, v = qkv(cache, 200, q_heads // heads)
    v[:] = torch.arange(1, heads + 1)[:, None]
    want = torch.arange(q_heads, device=DEVICE)[:, None] // (q_heads // heads) + 1
    assert_near(last_row(cache, q, k, v), want, 0.01)


@pytest.mark.parametrize("dim", [80, 96])
def test_padding_lanes_stay_out_of_the_scales(backend, dim):
    def errors(dim):
        cache = make_cache(backend, "int4", heads=1, dim=dim, dtype=torch.float32)
        x = 10 + torch.rand(224, 1, dim, device=DEVICE)
        return [float((y - x).std()) for y in cache.layers[0].read(add(cache, x, x))]

    assert errors(dim) == pytest.approx(errors(128), rel=0.1)


@pytest.mark.parametrize("constant", [0, 1e-4, 3, 10_000])
def test_constant_pages(backend, fmt, constant):
    cache = make_cache(backend, fmt, heads=1)
    q, k, _ = qkv(cache, 200)
    k[:] = constant
    assert_near(last_row(cache, q, k, k), constant, constant * FORMAT_ERROR[fmt])
    for x in cache.layers[0].read(0):
        assert_near(x, constant, constant * FORMAT_ERROR[fmt])


@pytest.mark.parametrize("outlier", ["offset", "scale"])
def test_key_outliers(backend, fmt, outlier):
    cache = make_cache(backend, fmt, heads=1, dim=128, dtype=torch.float32)
    q, k, v = qkv(cache, 420, group=8)
    if outlier == "offset":
        k[..., [3, 70]] += 300
    else:
        k[..., [3, 70]] *= 40
        q[..., [3, 70]] /= 40
    seq = add(cache, k[:-4], v[:-4])
    assert error(checked_step(cache, {seq: 4}, q[-4:], k[-4:], v[-4:]), attention(q[-4:], k, v)[0]) < FORMAT_ERROR[fmt]


@pytest.mark.parametrize("tokens", [4, 20])
@pytest.mark.parametrize(("keys", "values"), [(1e-3, 1e4), (1e4, 1e-3)])
def test_range(backend, fmt, keys, values, tokens):
    cache = make_cache(backend, fmt, heads=1, dtype=torch.float32)
    q, k, v = qkv(cache, 310, group=4)
    q, k, v = q[-tokens:] / keys, k * keys, v * values
    out = checked_step(cache, {add(cache, k[:-tokens], v[:-tokens]): tokens}, q, k[-tokens:], v[-tokens:])
    assert error(out, attention(q, k, v)[0]) < FORMAT_ERROR[fmt]


@pytest.mark.parametrize("which", ["k", "v"])
@pytest.mark.parametrize(
    ("bad", "position"),
    [(torch.nan, 5), (torch.inf, 5), (1e6, 5), (torch.nan, 150), (-torch.inf, 150), (torch.inf, 200)],
)
def test_what_the_format_cannot_hold_shows_as_nan(backend, which, bad, position):
    cache = make_cache(backend, "fp8" if position == 5 and bad > 0 else "int4", heads=1, dim=32, dtype=torch.bfloat16)
    q, k, v = qkv(cache, 220)
    sound = add(cache, k[:100], v[:100])
    keys, values = k.clone(), v.clone()
    (keys if which == "k" else values)[position, 0, 7] = bad
    spoiled = add(cache, keys[:200], values[:200])
    for rows in slice(200, 201), slice(201, 220):
        n = rows.stop - rows.start
        inputs = (torch.cat([x[rows], y[rows]]) for x, y in ((q.abs(), q), (keys, k), (values, v)))
        out = step(cache, {spoiled: n, sound: n}, *inputs, softcap=30.0)
        assert out[:n].isnan().all()
        assert out[n:].isfinite().all()


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}])
def test_an_infinite_key_in_a_first_prompt_shows(backend, options):
    cache = make_cache(backend, heads=1)
    q, k, v = qkv(cache, 80)
    k[10, 0, 0] = -torch.inf
    out = step(cache, {cache.add_sequence(): 40, cache.add_sequence(): 40}, q.abs(), k, v, **options)
    assert out[10:40].isnan().all()
    assert out[40:].isfinite().all()


def test_warm_up_data_leaves_no_scale_behind(backend):
    used, fresh = (make_cache(backend, heads=1, max_tokens=192, max_seqs=1) for _ in range(2))
    _, k, v = qkv(used, 192)
    used.free(add(used, k * 1e-3, v * 1e-3))
    assert same(*(page_bytes(cache, add(cache, k * 100, v * 100)) for cache in (used, fresh)))


@pytest.mark.parametrize("layout", ["fused", "heads first", "channels first", "expanded"])
def test_strided_inputs(backend, layout):
    def strided(q, k, v):
        if layout == "fused":
            return torch.cat([q, k, v], 1).split([4, 2, 2], 1)
        if layout == "expanded":
            return [x[:, :1].expand_as(x) for x in (q, k, v)]
        order = (1, 0, 2) if layout == "heads first" else (2, 1, 0)
        return [x.permute(order).contiguous().permute(order) for x in (q, k, v)]

    caches = [make_cache(backend, dim=32) for _ in range(2)]
    seq, _ = (cache.add_sequence() for cache in caches)
    for n in 127, 1:
        inputs = strided(*qkv(caches[0], n))
        assert same(step(caches[0], {seq: n}, *inputs), step(caches[1], {seq: n}, *(x.contiguous() for x in inputs)))
    assert same(*(contents(cache, seq) for cache in caches))


@pytest.mark.parametrize("length", [2, 256])
def test_softcap_of_huge_scores(backend, length):
    cache = make_cache(backend, heads=1, dtype=torch.float32)
    q, k, v = (torch.zeros_like(x) for x in qkv(cache, length))
    q[..., 0], k[0::2, :, 0], k[1::2, :, 0], v[1::2] = 100, 50, 100, 1
    assert_near(last_row(cache, q, k, v, scale=1.0, softcap=50.0), 0.5, 2e-3)


@pytest.mark.parametrize(("length", "window", "tokens"), [(8, 4, 1), (400, 200, 1), (400, 200, 20)])
def test_the_window_is_exact(backend, length, window, tokens):
    cache = make_cache(backend, heads=1, window=window, dtype=torch.float32)
    q, k, v = qkv(cache, length)
    v[:] = torch.arange(length)[:, None, None]
    assert_near(last_row(cache, 0 * q, k, v, tokens), length - (window + 1) / 2, 0.25)


def test_long_sums_stay_accurate(backend):
    length = 8192 if (backend, DEVICE) == ("triton", "cpu") else 131_072  # the interpreter takes 20 ms a page
    cache = make_cache(backend, heads=1, dim=32, max_tokens=length, max_seqs=1)
    q, k, v = qkv(cache, length)
    assert_near(last_row(cache, 0 * q, k, 0 * v + 1), 1, 1e-3)


@pytest.mark.parametrize(("length", "tokens"), [(5, 1), (230, 1), (230, 20)])
def test_scores_beyond_fp16(backend, length, tokens):
    cache = make_cache(backend, heads=1, dim=128)
    q, k, v = qkv(cache, length)
    assert (
        error(last_row(cache, 0 * q + 200, 0 * k + 200, v, tokens), v.float().mean(0).expand(2, -1))
        < FORMAT_ERROR["int8"]
    )


def test_speculation_leaves_no_trace(backend):
    caches = [make_cache(backend, "int4", heads=1) for _ in range(2)]
    q, k, v = peaked(caches[0], 240)
    seq, _ = add(caches[0], k[:126], v[:126]), add(caches[1], k[:127], v[:127])
    step(caches[0], {seq: 5}, q[126:131], *(torch.cat([x[126:127], 9 * x[:4]]) for x in (k, v)))
    caches[0].truncate(seq, 127)
    for rows in slice(127, 128), slice(128, 239), slice(239, 240):
        assert same(*(step(cache, {seq: len(q[rows])}, q[rows], k[rows], v[rows]) for cache in caches))
    assert same(*(page_bytes(cache, seq) for cache in caches))


@pytest.mark.parametrize("way", ["fork", "offload", "save"])
def test_scales_move_with_their_page(backend, way, tmp_path):
    cache = make_cache(backend, heads=1, max_tokens=512, max_seqs=2)
    q, k, _ = qkv(cache, 256)
    source = add(cache, 0 * k[:200] + 100, 0 * k[:200] + 100)
    cache.free(add(cache, 0 * k + 0.01, 0 * k + 0.01))
    cache.save(source, tmp_path / "saved")
    move = {
        "fork": cache.fork,
        "offload": lambda seq: cache.restore(cache.offload(seq)),
        "save": lambda _: cache.load(tmp_path / "saved"),
    }
    assert_near(step(cache, {move[way](source): 1}, q[:1], 0 * k[:1] + 100, 0 * k[:1] + 100).float(), 100, 0.2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_launch_goes_to_the_caches_gpu():
    cache = make_cache("triton", device="cuda:1")
    seq = cache.add_sequence()
    with torch.cuda.device(0):
        for n in 200, 1:
            checked_step(cache, {seq: n}, *peaked(cache, n))


@pytest.mark.parametrize("tokens", [1, 512])
def test_no_temporary_grows_with_the_context(backend, tokens):
    if (backend, DEVICE) == ("triton", "cpu"):
        pytest.skip("the interpreter's own memory is not the kernels'")

    def largest_allocation(context):
        cache = PagedQuantCache(1, 2, 64, max_tokens=33_000, num_q_heads=4, backend=backend, device=DEVICE)
        seq, inputs = add(cache, *qkv(cache, context)[1:]), qkv(cache, tokens)
        with torch.profiler.profile(profile_memory=True) as profile:
            step(cache, {seq: tokens}, *inputs)
        return max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())

    assert 0 < largest_allocation(32_000) <= largest_allocation(8192)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("keys", "values"), [(1, 1e-6), (1, 1e-8), (1e-5, 1)])
def test_tiny_numbers_are_read_as_they_are_stored(backend, fmt, keys, values, tokens):
    cache = make_cache(backend, fmt, heads=1, dtype=torch.float32)
    q, k, v = qkv(cache, 160 + tokens)
    q, k, v = q / keys, k * keys, v * values
    checked_step(cache, {add(cache, k[:160], v[:160]): tokens}, q[160:], k[160:], v[160:])
