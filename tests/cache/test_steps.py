"""A token counts only once it was stored, however the layers were run."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from harness import add, checked_step, contents, make_cache, qkv, same, snapshot, step, store

from kvquant import OutOfPagesError, StepError
from kvquant.kernels import operations
from kvquant.kernels.calls import Inputs


def graph_of(cache, inputs):
    """What a graph does: it runs the kernels on the tensors of its capture, and tells the cache nothing."""
    held = [(layer.storage, layer.plan.schedule) for layer in cache.layers]
    return lambda: [operations.store(cache.backend, Inputs(*inputs), *tensors) for tensors in held]


def compiled(cache):
    torch._dynamo.reset()
    layers = cache.layers
    return torch.compile(lambda *inputs: [layer(*inputs) for layer in layers], fullgraph=True, backend="eager")


@pytest.mark.parametrize("call", ["begin_step", "fork", "truncate", "offload", "save", "grow"])
def test_a_graph_step_must_be_replayed_before_anything_else(backend, call, tmp_path):
    cache = make_cache(backend, layers=2, heads=1, dim=32)
    seq, inputs = add(cache, *qkv(cache, 5)[1:]), qkv(cache, 1)
    before, replay = contents(cache, seq)[1:], graph_of(cache, inputs)
    arguments = {"begin_step": [{}], "truncate": [seq, 6], "save": [seq, tmp_path / "x"], "grow": []}.get(call, [seq])
    cache.begin_step({seq: 1}, graph_rows=1)
    with pytest.raises(StepError, match="not replayed"):
        getattr(cache, call)(*arguments)
    assert same(contents(cache, seq)[1:], before)
    replay()
    assert same(cache.layers[1].read(seq)[0][5:], inputs[1].float())
    getattr(cache, call)(*arguments)


@pytest.mark.parametrize("fault", ["captured before grow", "too few rows", "a layer left out"])
def test_a_replay_that_stored_less_than_the_step_is_an_error(backend, fault):
    cache = make_cache(backend, layers=2, heads=1, dim=32)
    counts = {add(cache, *qkv(cache, n)[1:]): 1 for n in (5, 9)}
    cache.begin_step({}, graph_rows=2)
    replay = graph_of(cache, qkv(cache, 1 if fault == "too few rows" else 2))
    if fault == "captured before grow":
        old_plan = weakref.ref(cache.layers[0].plan.tensor)
        cache.grow(max_tokens=4096)
    before = snapshot(cache)
    cache.begin_step(counts, graph_rows=2)
    cache.layers[0](*qkv(cache, 2)) if fault == "a layer left out" else replay()
    with pytest.raises(StepError, match="needs the step to be finished"):
        cache.begin_step(counts, graph_rows=2)
    assert cache.abort_step()
    assert same(snapshot(cache), before)
    if fault == "captured before grow":
        del replay
        assert old_plan() is not None  # a real graph holds only its address


def test_a_compiled_layer_called_twice_is_an_error_and_can_be_undone(backend):
    cache = make_cache(backend, layers=2, heads=1, dim=32)
    seq, model = add(cache, *qkv(cache, 70)[1:]), compiled(cache)
    before = snapshot(cache)
    cache.begin_step({seq: 1})
    model(*qkv(cache, 1)), model(*qkv(cache, 1))
    with pytest.raises(StepError, match="called twice"):
        cache.begin_step({seq: 1})
    assert cache.abort_step()
    assert same(snapshot(cache), before)


def test_a_compiled_layer_called_outside_a_step_is_an_error():
    cache = make_cache(None, heads=1, dim=32)
    seq, model = add(cache, *qkv(cache, 70)[1:]), compiled(cache)
    cache.truncate(seq, 69)
    model(*qkv(cache, 1))
    with pytest.raises(StepError, match="outside a step"):
        cache.begin_step({seq: 1})
    checked_step(cache, {seq: 1}, *qkv(cache, 1))


def test_a_held_step_can_be_undone_until_it_is_ended():
    cache = make_cache(None, heads=1, dim=32)
    seq = add(cache, *qkv(cache, 150)[1:])
    before, idle = snapshot(cache), cache.memory().scratch_bytes
    for ending in cache.abort_step, cache.end_step:
        assert same(snapshot(cache), before)
        cache.begin_step({seq: 100}, hold=True)
        cache.layers[0].store(*qkv(cache, 100)[1:])
        assert cache.memory().scratch_bytes > idle
        ending()
        assert cache.memory().scratch_bytes == idle
    assert not cache.abort_step()
    assert cache.length(seq) == 250


@pytest.mark.parametrize(
    "size", [{"max_tokens": 4096}, {"max_tokens": None, "max_bytes": 400_000, "max_context": 4096}]
)
def test_aborting_a_chunk_that_reused_its_windows_pages(backend, size):
    cache = make_cache(backend, heads=1, dim=32, window=130, max_seqs=1, **size)
    seq = add(cache, *qkv(cache, 300)[1:])
    before = snapshot(cache)
    cache.begin_step({seq: 400}, hold=True)
    cache.layers[0].store(*qkv(cache, 400)[1:])
    assert cache.abort_step()
    assert same(snapshot(cache), before)


def test_a_rollback_after_an_aborted_step_does_not_read_its_tokens():
    cache = make_cache(None, heads=1, dim=32)
    _, k, v = qkv(cache, 256)
    seq = add(cache, k, v)
    cache.begin_step({seq: 30}, hold=True)
    cache.layers[0].store(*(1000 * x for x in qkv(cache, 30)[1:]))
    cache.abort_step()
    cache.truncate(seq, 150)
    torch.testing.assert_close(cache.layers[0].read(seq)[0], k[:150].float(), atol=0.1, rtol=0)


def many_forks(backend, **options):
    """So many, of so long a prompt, that the table's short rows hold only some at a time."""
    with mock.patch("kvquant.format.sizes.ENTRIES_PER_SEQUENCE", 16):
        cache = make_cache(backend, heads=1, dim=32, **{"max_tokens": 2304, "max_seqs": 13} | options)
        first = add(cache, *qkv(cache, 2100)[1:])
        yield cache, [first, *(cache.fork(first) for _ in range(12))]


def test_sequences_take_turns_in_a_small_table_which_grows_for_a_step_of_all():
    for cache, seqs in many_forks(None):
        size = cache.memory().tables_bytes
        for some in seqs[:5], seqs[4:9], seqs[8:], seqs[:5], seqs[2:7]:
            checked_step(cache, dict.fromkeys(some, 1), *qkv(cache, 5))
        assert cache.memory().tables_bytes == size < 13 * 4 * 48
        checked_step(cache, dict.fromkeys(seqs, 1), *qkv(cache, 13))
        assert cache.memory().tables_bytes > size


def test_under_a_graph_the_table_does_not_move():
    for cache, seqs in many_forks(None):
        cache.begin_step({}, graph_rows=13)
        with pytest.raises(OutOfPagesError, match="pass max_context"):
            cache.begin_step(dict.fromkeys(seqs, 1), graph_rows=13)
        cache.grow(max_context=2200)
        checked_step(cache, dict.fromkeys(seqs, 1), *qkv(cache, 13))


def test_a_sequence_outgrows_its_rows_of_the_table(backend):
    cache = make_cache(backend, heads=1, dim=32, max_tokens=64_000, max_seqs=16)
    assert cache.layers[0].storage.table.shape[1] == 16
    a, b = (add(cache, *qkv(cache, n)[1:]) for n in (700, 200))
    store(cache, a, *qkv(cache, 500)[1:])
    checked_step(cache, {b: 1, a: 1}, *qkv(cache, 2))
    checked_step(cache, {a: 20}, *qkv(cache, 20))


def test_a_dropped_cache_frees_its_memory_at_once():
    cache = make_cache(None, heads=1, dim=32)
    step(cache, {add(cache, *qkv(cache, 150)[1:]): 100}, *qkv(cache, 100))
    pages = weakref.ref(cache.layers[0].storage.pages)
    gc.disable()
    try:
        del cache
        assert pages() is None
    finally:
        gc.enable()


def test_decoding_quantizes_once_for_all_layers_and_only_when_a_page_fills(backend, monkeypatch):
    def page_writer(backend, storages, schedule):
        write = real(backend, storages, schedule)
        return lambda: (write(), layers_written.append(len(storages)))

    real, layers_written = operations.page_writer, []
    monkeypatch.setattr(operations, "page_writer", page_writer)
    cache = make_cache(backend, layers=3, heads=1, dim=32)
    seqs = [add(cache, *qkv(cache, length)[1:]) for length in (61, 62, 126)]
    for launches in 0, 1, 2, 2:
        step(cache, dict.fromkeys(seqs, 1), *qkv(cache, 3))
        cache.end_step()
        assert layers_written == [3] * launches


def test_warming_up_changes_nothing_even_within_a_step(backend):
    caches = [make_cache(backend, ["int4", "int8"], layers=2, heads=1, dim=32, window=[None, 70]) for _ in range(2)]
    (q, k, v), outs = qkv(caches[0], 128), []
    for cache, warms in zip(caches, (True, False), strict=True):
        cache.begin_step({add(cache, k[:127], v[:127]): 1})
        cache.layers[0](q[127:], k[127:], v[127:])
        if warms:
            cache.warm_up(2)
        outs.append(cache.layers[1](q[127:], k[127:], v[127:]))
    assert same(*outs)
    assert same(*(snapshot(cache) for cache in caches))
    with pytest.raises(ValueError, match="num_q_heads must be given"):
        cache.warm_up()


@pytest.mark.parametrize("change", ["strides", "offset", "negated", "scale", "rows", "copy", "pickle", "grow"])
def test_a_decode_call_that_differs_from_the_last_is_prepared_anew(backend, change):
    cache = make_cache(backend, heads=1, dim=32, dtype=torch.float32)
    seq = add(cache, *qkv(cache, 60)[1:])
    for _ in range(3):
        checked_step(cache, {seq: 1}, *qkv(cache, 1))
    (q, k, v), original, before = qkv(cache, 3 if change == "rows" else 1), cache, snapshot(cache)
    if change == "strides":
        q = q.mT.contiguous().mT
    elif change == "offset":
        k = torch.cat([k.flatten()[:1], k.flatten()])[1:].view(k.shape)
    elif change == "negated":
        v = v._neg_view()
    elif change in ("copy", "pickle"):
        cache = copy.deepcopy(cache) if change == "copy" else pickle.loads(pickle.dumps(cache))
    elif change == "grow":
        cache.grow(max_tokens=4096)
    for _ in range(2 if backend == "triton" else 40):
        checked_step(cache, {seq: 1}, q, k, v, scale=0.3 if change == "scale" else None)
    assert cache is original or same(snapshot(original), before)


def test_prepared_calls_follow_their_sinks_and_their_drafts(backend):
    cache = make_cache(backend, heads=1, dim=32)
    a, b = (add(cache, *qkv(cache, n)[1:]) for n in (60, 9))
    inputs, sinks = qkv(cache, 8), torch.ones(4, device=cache.device)
    for counts in {a: 1, b: 1}, {a: 4, b: 4}, {a: 2, b: 6}, {a: 2, b: 2}, {a: 1, b: 1}:
        checked_step(cache, counts, *inputs)
    for own in sinks[:2], sinks[:2], sinks[2:], sinks[::2], sinks[::2], sinks[:2]._neg_view():
        sinks += torch.arange(4, device=cache.device)
        checked_step(cache, {a: 1}, *inputs, sinks=own)
