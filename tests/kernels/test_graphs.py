"""A decode step captured once, and one compiled once."""

from unittest import mock

import pytest
import torch
from harness import DEVICE, add, contents, make_cache, page_bytes, peaked, qkv, same, step, store
from torch._dynamo.testing import CompileCounterWithBackend

from kvquant import StepError, ops
from kvquant.kernels import operations
from kvquant.kernels.triton import compiled


def capture(run):
    """A function that replays `run`. Without a GPU it repeats the recorded launches, which is all that a graph does."""
    run()
    if DEVICE == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run()
        return out, graph.replay
    with mock.patch.object(compiled, "run") as recorder:
        out = run()
    assert recorder.call_count == 2
    return out, lambda: [compiled.run(*call.args) for call in recorder.call_args_list]


@pytest.mark.parametrize("window", [None, 100])
def test_a_graph_captured_on_padding_follows_the_sequences(window):
    graphed, eager = caches = [make_cache("triton", "int4", heads=1, window=window) for _ in range(2)]
    inputs = peaked(graphed, 4)
    graphed.begin_step({}, graph_rows=4)
    out, replay = capture(lambda: graphed.layers[0](*inputs))

    def join(length):
        _, k, v = peaked(graphed, length)
        return {add(cache, k, v) for cache in caches}.pop()

    def decode(seqs):
        for buffer, fresh in zip(inputs, peaked(graphed, 4), strict=True):
            buffer.copy_(fresh)
        graphed.begin_step(dict.fromkeys(seqs, 1), graph_rows=4)
        replay(), replay()
        assert same(out, step(eager, dict.fromkeys(seqs, 1), *inputs))

    a, b, c = join(0), join(63), join(299)
    decode([a, b, c])
    for cache in caches:
        cache.free(b)
    d = join(127)
    decode([d, c, a])
    decode([d])
    graphed.truncate(d, graphed.length(d))
    replay()  # out of turn: it must store nothing
    assert not out.any()
    assert all(same(contents(graphed, seq), contents(eager, seq)) for seq in (a, c, d))


def test_a_page_holds_the_last_replays_tokens():
    graphed, eager = caches = [make_cache("triton", "int4", heads=1) for _ in range(2)]
    (q, k, v), inputs = peaked(graphed, 64), peaked(graphed, 1)
    seq, _ = (add(cache, k[:63], v[:63], q[:63]) for cache in caches)
    graphed.begin_step({seq: 1}, graph_rows=1)
    _, replay = capture(lambda: graphed.layers[0](*inputs))
    first = page_bytes(graphed, seq)
    for buffer, last in zip(inputs, (q, k, v), strict=True):
        buffer.copy_(last[63:])
    replay()
    step(eager, {seq: 1}, *inputs)
    assert same(page_bytes(graphed, seq), page_bytes(eager, seq))
    assert not same(page_bytes(graphed, seq), first)


class Decoder(torch.nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.layers = cache.layers

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x, x[:, :1] * 0.5, x[:, 1:], softcap=20.0)
        return x


@pytest.mark.parametrize("graph_rows", [None, 3])
def test_a_decoder_compiles_to_one_graph(backend, graph_rows):
    torch._dynamo.reset()
    caches = [make_cache(backend, layers=2, heads=1, dim=32, dtype=torch.float32, window=[None, 70]) for _ in range(2)]
    _, k, v = qkv(caches[0], 190)
    seqs, _ = ([add(cache, k[:n], v[:n]) for n in (62, 190)] for cache in caches)
    counter = CompileCounterWithBackend("aot_eager")
    models = torch.compile(Decoder(caches[0]), fullgraph=True, backend=counter), Decoder(caches[1])
    for active in seqs, seqs[:1], seqs[::-1]:
        x = qkv(caches[0], 3)[0]
        for cache in caches:
            cache.begin_step(dict.fromkeys(active, 1), graph_rows=graph_rows)
        assert same(*(model(x) for model in models))
    assert counter.frame_count == 1
    assert same(*(contents(cache, seqs[0]) for cache in caches))


def test_prompts_chunks_and_drafts_share_one_more_graph(backend):
    torch._dynamo.reset()
    caches = [make_cache(backend, heads=1, dim=32, dtype=torch.float32) for _ in range(2)]
    seqs, _ = ([cache.add_sequence(), cache.add_sequence()] for cache in caches)
    counter = CompileCounterWithBackend("aot_eager")
    models = torch.compile(Decoder(caches[0]), fullgraph=True, dynamic=True, backend=counter), Decoder(caches[1])
    for counts in (100, 5), (1, 1), (2, 2), (40, 1), (1, 1):
        x = qkv(caches[0], sum(counts))[0]
        for cache in caches:
            cache.begin_step(dict(zip(seqs, counts, strict=True)))
        torch.testing.assert_close(*(model(x) for model in models))
    assert counter.frame_count <= 2


def test_inductor_does_not_copy_the_pool():
    torch._dynamo.reset()
    cache = make_cache(None, layers=2, heads=1, dim=32, max_tokens=400_000)
    model, seq, x = torch.compile(Decoder(cache), fullgraph=True), cache.add_sequence(), qkv(cache, 1)[0]
    for _ in range(2):
        cache.begin_step({seq: 1})
        with torch.profiler.profile(profile_memory=True) as profile:
            model(x)
    largest = max(max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events())
    assert 0 < largest < cache.layers[0].storage.pages.nbytes / 10
    assert same(cache.layers[0].read(seq)[1], x[[0, 0], 1:].float())


def test_a_compiled_call_with_too_few_rows_is_caught_at_the_next_step(backend):
    torch._dynamo.reset()
    cache = make_cache(backend, heads=1, dim=32)
    seq = cache.add_sequence()
    cache.begin_step({seq: 3})
    torch.compile(Decoder(cache), fullgraph=True, backend="eager")(qkv(cache, 2)[0])
    with pytest.raises(StepError, match="got 2 of its 3 tokens"):
        store(cache, seq, *qkv(cache, 1)[1:])
    assert cache.abort_step()
    assert cache.length(seq) == 0


def test_the_stateless_operation_compiles():
    torch._dynamo.reset()
    layer = ops.allocate(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), 1, 1, 32, dtype=torch.float32)
    plan, (q, k, v) = ops.make_plan(layer), torch.randn(3, 1, 1, 32, device=DEVICE)
    ops.plan_step(plan, [0], [0], [1])
    torch.testing.assert_close(
        torch.compile(lambda: ops.attend(q, k, v, layer, plan), fullgraph=True, backend="aot_eager")(), v
    )


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(backend, return_lse):
    cache = make_cache(backend, heads=1, dim=32, fill=0, max_tokens=128, max_seqs=1)
    seq, layer, (q, k, v) = add(cache, *qkv(cache, 127)[1:]), cache.layers[0], qkv(cache, 1)
    cache.begin_step({seq: 1})
    arguments = operations.flatten(backend, layer.storage, layer.plan.schedule)
    results = torch.library.opcheck(
        torch.ops.kvquant.attend.default, (q, k, v, *arguments, 0.1, *[None] * 6, True, return_lse)
    )
    assert set(results.values()) == {"SUCCESS"}
    assert set(torch.library.opcheck(torch.ops.kvquant.store.default, (q, k, v, *arguments)).values()) == {"SUCCESS"}
    pages, recent, rings, *shared = arguments
    results = torch.library.opcheck(torch.ops.kvquant.write_pages.default, ([pages], [recent], [rings], *shared))
    assert set(results.values()) == {"SUCCESS"}
