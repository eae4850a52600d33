"""Keys are rounded for their page's own queries, and those follow a sequence wherever it goes."""

import pytest
import torch
from harness import (
    DEVICE,
    FORMAT_ERROR,
    add,
    attention,
    error,
    make_cache,
    page_bytes,
    peaked,
    qkv,
    same,
    step,
    store,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from kvquant import ops
from kvquant.format.layout import FORMATS, record_layout
from kvquant.kernels.reference import codec, rounding


def feed(cache, seq, tensors, counts):
    """Attend with the next tokens, in steps of these sizes."""
    for count in counts:
        start = cache.length(seq)
        step(cache, {seq: count}, *(x[start : start + count] for x in tensors))
    return seq


def cancelling(cache, tokens, group):
    """As in Pythia's last layers: the queries share a direction of length 800, which the keys cancel."""
    direction = torch.nn.functional.normalize(torch.randn(64), dim=0)
    k, v = torch.randn(2, tokens, 1, 64)
    k -= (k @ direction)[..., None] * direction
    return [x.to(cache.device, cache.dtype) for x in (torch.randn(tokens, group, 64) + 800 * direction, k, v)]


@pytest.mark.parametrize(
    ("counts", "asked", "dtype"),
    [([288], 4, torch.float32), ([288], 20, torch.float32), ([60, 4, 63, 1, 50, 14, 60, 16, 20], 4, torch.float16)],
    ids=["prompt", "chunk", "decoding"],
)
def test_keys_that_cancel_a_large_query_keep_the_formats_error(backend, fmt, counts, asked, dtype):
    cache = make_cache(backend, fmt, heads=1, dtype=dtype)
    q, k, v = tensors = cancelling(cache, 288 + asked, group=8)
    last, want = [x[288:] for x in tensors], attention(q[288:], k, v)[0]
    rounded, nearest = feed(cache, cache.add_sequence(), tensors, counts), add(cache, k[:288], v[:288])
    assert error(step(cache, {rounded: asked}, *last), want) < FORMAT_ERROR[fmt]
    assert error(step(cache, {nearest: asked}, *last), want) > 5 * FORMAT_ERROR[fmt]


def seen_error(cache, seq, q, k):
    """The squared error of the scores that each page's sampled queries give its keys."""
    pages = page_bytes(cache, seq)
    got = codec.decode(pages, cache.layers[0].storage.record)[0]
    turn, heads = torch.arange(16), k.shape[1]
    sampled = q.float().view(len(pages), 64, heads, -1, q.shape[2])[:, 4 * turn + 3, :, turn % (q.shape[1] // heads)]
    exact = k.float().unflatten(0, (-1, 64)).transpose(1, 2)
    return float(((got - exact) @ sampled.permute(1, 2, 3, 0)).square().sum())


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (80, torch.float32), (32, torch.float16)])
def test_back_ends_write_equal_scales_and_values_at_equal_cost(backend, fmt, dim, dtype):
    twin, cache = (make_cache(name, fmt, dim=dim, dtype=dtype) for name in ("reference", backend))
    q, k, v = peaked(cache, 128, group=3)
    k[64:, :, 3] *= 40
    theirs, ours, nearest = add(twin, k, v, q), add(cache, k, v, q), add(cache, k, v)
    after_keys = slice(cache.layers[0].storage.record.value_codes, None)
    assert same(page_bytes(twin, theirs)[..., after_keys], page_bytes(cache, ours)[..., after_keys])
    assert seen_error(cache, ours, q, k) == pytest.approx(seen_error(twin, theirs, q, k), rel=0.02)
    assert seen_error(cache, ours, q, k) < 0.8 * seen_error(cache, nearest, q, k)


@pytest.mark.parametrize("counts", [[256], [60, 3, 1, 63, 2, 127]])
def test_each_of_many_heads_has_its_turn(backend, counts):
    cache = make_cache(backend, "int4", heads=1, num_q_heads=32)
    q, k, v = qkv(cache, 256, group=32)
    q += 20 * torch.randn(32, 64).to(q)
    seqs = feed(cache, cache.add_sequence(), (q, k, v), counts), add(cache, k, v)
    misses = (
        codec.decode(page_bytes(cache, x), cache.layers[0].storage.record)[0].flatten(0, 2) - k[:, 0] for x in seqs
    )
    rounded, nearest = ((miss @ q[0].float().T).norm(dim=0) for miss in misses)
    assert (rounded < nearest).all()


def test_queries_that_were_not_sampled_lose_little(backend):
    """The ridge sees to that. A tenth of it would cost them twice as much."""
    cache = make_cache(backend, "int4", heads=1)
    q, k, v = qkv(cache, 256)
    pages = (page_bytes(cache, add(cache, k, v, queries)) for queries in (q, None))
    rounded, nearest = (error(codec.decode(x, cache.layers[0].storage.record)[0].flatten(0, 2), k[:, 0]) for x in pages)
    assert nearest < rounded < 1.12 * nearest


def test_bytes_do_not_depend_on_how_tokens_and_queries_arrive(backend, fmt):
    cache = make_cache(backend, fmt, heads=1)
    q, k, v = tensors = peaked(cache, 256, group=3)
    pieces = feed(cache, cache.add_sequence(), tensors, [63, 1, 2, 58, 7, 125])
    assert same(page_bytes(cache, pieces), page_bytes(cache, add(cache, k, v, q)))


@pytest.mark.parametrize("way", ["fork", "offload", "save", "truncate", "abort short", "abort long", "grow"])
def test_the_queries_follow_their_sequence(backend, way, tmp_path):
    cache = make_cache(backend, "int4", heads=1, dim=32)
    q, k, v = tensors = peaked(cache, 192)
    whole, seq = add(cache, k, v, q), add(cache, k[:187], v[:187], q[:187])
    other = peaked(cache, 150)
    if way == "fork":
        seq = cache.fork(seq)
    elif way == "offload":
        seq = cache.restore(cache.offload(seq))
    elif way == "save":
        cache.save(seq, tmp_path / "saved")
        seq = cache.load(tmp_path / "saved")
    elif way == "truncate":
        step(cache, {seq: 32}, *(x[:32] for x in other))
        cache.truncate(seq, 187)
    elif way == "grow":
        cache.grow(max_seqs=9)
    else:
        count = 10 if way == "abort short" else 150
        cache.begin_step({seq: count}, hold=True)
        cache.layers[0](*(x[:count] for x in other))
        assert cache.abort_step()
    assert same(page_bytes(cache, feed(cache, seq, tensors, [5])), page_bytes(cache, whole))


@pytest.mark.parametrize("bad", [0.0, torch.nan, torch.inf, 3e38])
def test_queries_that_are_missing_or_not_finite_leave_nearest_rounding(backend, bad):
    cache = make_cache(backend, "int4", heads=1, dim=32, dtype=torch.bfloat16, max_seqs=1)
    q, k, v = peaked(cache, 128)
    cache.free(add(cache, k, v, q))  # the slot's last owner
    seq = add(cache, k[:40], v[:40])
    store(cache, seq, k[40:], v[40:], torch.full_like(q[40:], bad))
    pages = (x.float().view(2, 1, 64, 32) for x in (k, v))
    assert same(page_bytes(cache, seq), codec.encode(*pages, cache.layers[0].storage.record))


def test_a_reopened_page_is_not_rounded_for_the_queries_of_later_tokens(backend):
    def page(scale):
        cache = make_cache(backend, "int4", heads=1, dim=32)
        torch.manual_seed(1)
        q, k, v = peaked(cache, 320)
        seq = add(cache, k, v, torch.cat([q[:64], scale * q[64:]]))
        cache.truncate(seq, 50)
        store(cache, seq, k[50:64], v[50:64], q[50:64])
        return page_bytes(cache, seq)

    assert same(page(1), page(-7))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_engine_writes_all_layers_pages_at_once(backend, compiled):
    torch._dynamo.reset()
    table = torch.tensor([[0, 1], [2, 3], [4, 5]], dtype=torch.int32, device=DEVICE)
    now, later = (
        [ops.allocate(table, 6, 1, 32, name, torch.float32) for name in ("int4", "fp8", "int4")] for _ in "ab"
    )
    plan = ops.make_plan(now[0], backend=backend)

    def write_pages():
        ops.write_pages(later, plan, backend=backend)

    for layer in *now, *later:
        layer.pages.zero_()
    for lengths, counts in ([0, 0, 0], [63, 10, 120]), ([63, 10, 120], [1, 1, 9]):
        ops.plan_step(plan, [0, 1, 2], lengths, counts)
        for first, second in zip(now, later, strict=True):
            q, k, v = torch.randn(3, sum(counts), 1, 32, device=DEVICE)
            out = ops.attend(q, k, v, first, plan, backend=backend)
            assert same(out, ops.attend(q, k, v, second, plan, defer_pages=True, backend=backend))
    assert [layer.pages.flatten(1).any(1).tolist() for layer in later] == [[False] * 4 + [True, False]] * 3
    (torch.compile(write_pages, fullgraph=True, backend="aot_eager") if compiled else write_pages)()
    assert same([layer.pages for layer in now], [layer.pages for layer in later])
    with pytest.raises(TypeError, match="layers must be a list of the plan's layers, got Storage"):
        ops.write_pages(later[0], plan)


@settings(max_examples=40)
@given(st.sampled_from(list(FORMATS.values())), st.floats(0, 1000), st.integers(0, 2**16))
def test_no_keys_cost_rises_and_every_number_is_a_code(fmt, common, seed):
    torch.manual_seed(seed)
    exact, folded = torch.randn(64, 48) * fmt.top / 5, torch.randn(16, 48) + common * torch.randn(48)

    def stored(x):
        return codec.from_codes(codec.to_codes(x, fmt.mid, fmt), fmt) - fmt.mid

    def cost(x):
        return ((x - exact) @ folded.T).square().sum(1) + rounding.ridge_of(folded)[0] * (x - exact).square().sum(1)

    exact[5] = stored(exact[5])
    rounded = rounding.round_for_queries(exact, folded, fmt)
    assert torch.equal(stored(rounded), rounded)
    assert torch.equal(rounded[5], exact[5])
    assert (cost(rounded) <= cost(stored(exact)) * 1.0001).all()


def test_values_are_neither_shrunk_nor_further_off_than_on_the_grid_through_their_extremes():
    record, v = record_layout(64, "int4", "int4"), torch.randn(50, 64, 64)
    got, y = codec.decode(codec.encode(v, v, record), record)[1], codec.rotate(v)
    low, span = y.amin(-1, keepdim=True), y.amax(-1, keepdim=True) - y.amin(-1, keepdim=True)
    assert float((got * v).sum() / (v * v).sum()) == pytest.approx(1, abs=5e-4)
    assert error(got, v) < 0.95 * error(((y - low) / span * 15).round() * span / 15 + low, y)
