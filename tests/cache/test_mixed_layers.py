"""One cache whose layers differ in shape, format and reach, and whose later layers read earlier ones' keys."""

import pytest
import torch
from harness import DEVICE, assert_rows_close, attention, contents, digits_limit, same, snapshot, worst_row_of_sdpa

from kvquant import PagedQuantCache, StepError

LAYERS = {
    "num_layers": 5,
    "num_kv_heads": [2, 1, 1, 2, 1],
    "head_dim": [32, 48, 32, 32, 48],
    "num_q_heads": [2, 3, 1, 4, 3],
    "format": ["int4", "int8", "exact", "int4", "int8"],
    "window": [100, None, None, None, None],
    "attention_chunk": [None, None, 100, None, None],
    "reads_from": [None, None, None, 0, 1],
}


def mixed(backend=None, **options):
    options = options or {"max_tokens": 1024}
    return PagedQuantCache(**LAYERS, max_seqs=3, dtype=torch.float16, device=DEVICE, backend=backend, **options)


def inputs(tokens):
    """Per layer: q, and its own k and v if it has any."""
    shapes = zip(*(LAYERS[name] for name in ("num_q_heads", "num_kv_heads", "head_dim", "reads_from")), strict=True)
    return [
        [
            torch.randn(tokens, heads, dim, device=DEVICE).half()
            for heads in [q_heads] + [kv_heads] * 2 * (kv_source is None)
        ]
        for q_heads, kv_heads, dim, kv_source in shapes
    ]


def run(cache, counts, given, **options):
    cache.begin_step(counts, **options)
    return [layer(*x) for layer, x in zip(cache.layers, given, strict=True)]


def test_every_layer_is_right_in_prompts_chunks_and_decoding(backend):
    cache = mixed(backend)
    seq = cache.add_sequence()
    for count in 126, 3, 130, 1:
        given, stored, length = inputs(count), [layer.read(seq) for layer in cache.layers], cache.length(seq)
        for layer, out, past, kv_source in zip(
            cache.layers, run(cache, {seq: count}, given), stored, LAYERS["reads_from"], strict=True
        ):
            q, new = given[layer.index][0], given[layer.index if kv_source is None else kv_source][1:]
            k, v = (torch.cat(x) for x in zip(past, new, strict=True))
            want, _, spread = attention(q, k, v, window=layer.window, aligned=length if layer.index == 2 else None)
            least = max(digits_limit(backend, layer.format), 2 * worst_row_of_sdpa(q, k, v) * (count > 16))
            assert_rows_close(out, want, spread, least)
    assert same(cache.layers[3].read(seq), cache.layers[0].read(seq))
    assert same(cache.layers[2].read(seq)[0][-1], given[2][1][-1].float())


def test_layers_that_read_others_keys_cost_no_bytes():
    own = PagedQuantCache(
        **{name: 3 if name == "num_layers" else x[:3] for name, x in LAYERS.items()}, max_tokens=1024, max_seqs=3
    )
    assert own.memory().parts | {"scratch": 0} == mixed().memory().parts | {"scratch": 0}


@pytest.mark.parametrize("options", [{}, {"max_bytes": 1 << 22}])
def test_it_forks_truncates_saves_and_aborts(options, tmp_path):
    cache = mixed(max_rollback=200, **options or {"max_tokens": 1024})
    seq = cache.add_sequence()
    run(cache, {seq: 300}, inputs(300))
    cache.truncate(seq, 140)
    cache.save(seq, tmp_path / "file")
    others, given = [cache.fork(seq), cache.load(tmp_path / "file")], inputs(150)
    before = snapshot(cache)
    cache.begin_step({seq: 150})
    for layer, x in zip(cache.layers[:4], given, strict=False):
        layer(*x)
    assert cache.abort_step()
    assert same(snapshot(cache), before)
    want = run(cache, {seq: 150}, given), contents(cache, seq)
    for other in others:
        assert same((run(cache, {other: 150}, given), contents(cache, other)), want)
    with pytest.raises(ValueError, match=r"num_kv_heads 2, got \[2, 1, 1\]"):
        PagedQuantCache(3, 2, 32, max_tokens=1024).load(tmp_path / "file")


def test_the_kv_source_may_reuse_its_buffers_and_either_may_only_store():
    caches, given = [mixed() for _ in range(2)], inputs(200)
    for cache in caches:
        cache.begin_step({cache.add_sequence(): 200})
    want = [layer(*x) for layer, x in zip(caches[0].layers, given, strict=True)]
    first, second, third, fourth, fifth = caches[1].layers
    first.store(*given[0][1:]), second(*given[1]), third(*given[2])
    given[0][1].zero_(), given[1][2].zero_()
    assert same(fourth(given[3][0]), want[3])
    fifth.store(q=given[4][0])
    assert same(*(contents(cache, 0) for cache in caches))


def test_it_compiles_whole():
    torch._dynamo.reset()
    cache, twin = mixed(), mixed()
    model = torch.compile(
        lambda given: [f(*x) for f, x in zip(cache.layers, given, strict=True)], fullgraph=True, backend="aot_eager"
    )
    seq, _ = cache.add_sequence(), twin.add_sequence()
    for count in 127, 1, 1:
        cache.begin_step({seq: count})
        given = inputs(count)
        torch.testing.assert_close(model(given), run(twin, {seq: count}, given), atol=3e-3, rtol=0)


def test_refusals():
    for changes, message in [
        (
            {"reads_from": [None, 1, None, 0, 1]},
            r"reads_from\[1\] must be an earlier layer with keys of its own, got 1",
        ),
        ({"reads_from": [None, None, None, 0, 3]}, r"reads_from\[4\]"),
        ({"head_dim": [32, 48]}, "head_dim as a list must have one entry for each of 5 layers, got 2"),
        ({"head_dim": 528}, "from 32 to 512, got 528"),
        ({"attention_chunk": 64}, "a window or an attention_chunk, got both"),
        ({"format": ("exact", "int4")}, "format must be"),
        ({"num_q_heads": [2, 3, 1, 3, 3]}, "multiple of num_kv_heads=2, got 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            PagedQuantCache(**LAYERS | changes, max_tokens=64)
    cache, given = mixed(), inputs(1)
    cache.begin_step({cache.add_sequence(): 1})
    for layer, x in zip(cache.layers[:3], given, strict=False):
        layer(*x)
    with pytest.raises(ValueError, match="k and v must be None for layer 3"):
        cache.layers[3](given[3][0], *given[0][1:])
    with pytest.raises(StepError, match="layer 3 has not been called"):
        cache.begin_step({0: 1})
