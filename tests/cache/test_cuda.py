"""What the host does only beside a GPU. Without one, these run on the imitation in `mock_cuda`."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from harness import add, checked_step, contents, make_cache, peaked, qkv, same, snapshot, step
from tiny_models import tiny, tokens

from kvquant import StepError
from kvquant.hf import make_cache as make_hf_cache
from kvquant.kernels import chunks
from kvquant.measure.timing import measure
from kvquant.measure.workloads import Problem, kvquant_step

pytestmark = pytest.mark.cuda


@contextmanager
def busy_gpu():
    """It is still busy at the end, unless the host has waited for it."""
    torch.cuda._sleep(2_000_000_000)
    yield
    assert not torch.cuda.current_stream().query()


def graph_of(cache, inputs, layers):
    cache.begin_step({}, graph_rows=len(inputs[0]))
    graph = torch.cuda.CUDAGraph()
    for layer in cache.layers:
        layer(*inputs)
    with torch.cuda.graph(graph):
        outs = [cache.layers[index](*inputs) for index in layers]
    return graph, outs


def twins(**options):
    """Two caches with the same two sequences, one of which is about to fill a page."""
    caches = [make_cache(None, layers=2, heads=1, dim=32, **options) for _ in range(2)]
    _, k, v = peaked(caches[0], 191)
    counts, _ = ({add(cache, k[:n], v[:n]): 1 for n in (191, 9)} for cache in caches)
    for cache in caches:
        cache.warm_up(2)
    return *caches, counts


@pytest.mark.parametrize("window", [None, 70])
def test_the_host_begins_a_step_while_the_gpu_still_has_the_last(window):
    graphed, eager, counts = twins(window=window)
    inputs = peaked(graphed, 2)
    graph, outs = graph_of(graphed, inputs, [0, 1])
    for _ in range(2):
        graphed.end_step()
        with busy_gpu():
            for _ in range(2):
                graphed.begin_step(counts, graph_rows=2)
                graph.replay()
        step(eager, counts, *inputs)
        assert same(outs[1], step(eager, counts, *inputs))
    assert same(snapshot(graphed), snapshot(eager))


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("call", ["begin_step", "fork", "end_step"])
@pytest.mark.parametrize("layers", [[0], []], ids=["a layer left out", "no replay"])
def test_a_fault_behind_a_busy_gpu_shows_one_call_later_and_both_steps_are_undone(layers, call, window):
    cache, untouched, counts = twins(window=window)
    inputs = peaked(cache, 2)
    (whole, _), (faulty, _) = (graph_of(cache, inputs, x) for x in ([0, 1], [0]))
    with busy_gpu():
        cache.begin_step(counts, graph_rows=2)
        if layers:
            faulty.replay()
        cache.begin_step(counts, graph_rows=2)
        whole.replay()
    for _ in range(2):
        with pytest.raises(StepError, match="the step before the last one unfinished"):
            getattr(cache, call)(*{"begin_step": [counts], "fork": [0], "end_step": []}[call])
    assert cache.abort_step()
    assert same(snapshot(cache), snapshot(untouched))
    assert same(*(step(x, counts, *inputs) for x in (cache, untouched)))


def test_any_other_call_waits_for_the_whole_count():
    cache, _, counts = twins()
    graph, _ = graph_of(cache, peaked(cache, 2), [0])
    torch.cuda._sleep(500_000_000)
    cache.begin_step(counts, graph_rows=2)
    graph.replay()
    with pytest.raises(StepError, match="lacks a layer"):
        cache.begin_step({0: 5})


def test_host_calls_are_refused_under_capture_and_a_captured_layer_has_stored_nothing():
    cache, _, counts = twins()
    inputs = qkv(cache, 2)
    cache.begin_step(counts, graph_rows=2)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for call, arguments in ("begin_step", [counts]), ("fork", [1]), ("truncate", [1, 1]), ("abort_step", []):
            with pytest.raises(StepError, match=f"{call} runs on the host"):
                getattr(cache, call)(*arguments)
        for layer in cache.layers:
            layer(*inputs)
    assert len(cache.layers[0].read(1)[0]) == 9
    with pytest.raises(StepError, match="not replayed"):
        cache.fork(1)


def test_offloading_waits_for_its_pinned_copies_and_eager_steps_wait_for_nothing():
    cache, _, _ = twins()
    before, inputs = contents(cache, 0), qkv(cache, 2)
    torch.cuda._sleep(500_000_000)
    saved = cache.offload(0)
    assert all(x.is_pinned() for x in (*saved.pages, *saved.recent))
    seq = cache.restore(saved)
    assert same(contents(cache, seq), before)
    with busy_gpu():
        for _ in range(3):
            step(cache, {seq: 1, 1: 1}, *inputs)


def test_chat_traffic_takes_as_many_calls_for_40_prompts_as_for_10():
    def calls(prompts):
        cache = make_cache(None, heads=1, dim=32, max_tokens=16_384, max_seqs=40)
        sizes = [300, *range(17, 16 + prompts)]
        counts = {cache.add_sequence(): size for size in sizes}
        with mock.patch.object(chunks, "_flash", wraps=chunks._flash) as flash:
            checked_step(cache, counts, *peaked(cache, sum(sizes)))
        return flash.call_count

    assert calls(10) == calls(40) == 1


def test_a_step_is_timed_under_graph_replay():
    problem = Problem((100, 70), 2, 1, 32, torch.device("cuda", 0), cold=False)
    workload, error = kvquant_step(problem, "int8")
    assert error < 0.01
    assert measure(workload, problem.device, steps=3, samples=2).low > 0


def test_generate_serves_request_after_request_from_one_graph():
    model, options = tiny("gemma2").half(), {"max_new_tokens": 6, "do_sample": False}
    cache = make_hf_cache(model, max_cache_len=200)
    for length in 60, 125, 9:
        ids = tokens(2, length)
        want = model.generate(ids, past_key_values=make_hf_cache(model), **options)
        assert torch.equal(model.generate(ids, past_key_values=cache, **options), want)
        cache.reset()
    assert hasattr(model, "_compiled_call")
