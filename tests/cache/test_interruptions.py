"""Every public call that changes the cache, stopped at each line and each allocation, against a dense shadow."""

import copy
from functools import cache as remembered

import pytest
import torch
from faults import distinct, fail_at_allocation, failed_runs, interrupt_at_line
from harness import (
    DEVICE,
    FORMAT_ERROR,
    add,
    assert_accounts_add_up,
    attention,
    contents,
    error,
    make_cache,
    qkv,
    same,
    step,
    store,
)

from kvquant import StepError
from kvquant.cache import prefixes

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="it is about the host")

A, B = 1, 2  # sequence 0 has been freed
IDS = range(400)
LONG = {A: 70, B: 1}  # overwrites A's ring, and moves its window


@remembered
def scene(budgeted):
    """B is a fork of A. The free slot and pages hold huge tokens, and a published prefix is kept."""
    torch.manual_seed(0)
    size = {"max_tokens": None, "max_bytes": 230_000, "num_q_heads": 1} if budgeted else {"max_tokens": 900}
    cache = make_cache("cpu", layers=2, heads=1, dim=32, window=[None, 200], max_seqs=3, **size)
    inputs = qkv(cache, 400, group=1)
    first = add(cache, *(1000 * x for x in inputs[1:]))
    cache.truncate(first, 0)
    store(cache, first, inputs[1][:130], inputs[2][:130])
    cache.publish(first, IDS, "kept")
    cache.free(first)
    add(cache, inputs[1][:255], inputs[2][:255])
    cache.fork(A)
    return cache, inputs, cache.offload(cache.fork(A))


def run_layers(cache, counts, inputs, layers=slice(None)):
    rows = torch.cat([torch.arange(255, 255 + count) for count in counts.values()])
    return [layer(*(x[rows] for x in inputs)) for layer in cache.layers[layers]]


def begin(counts, **options):
    return lambda cache, *_: cache.begin_step(counts, **options)


def half_a_step(cache, inputs, *_):
    cache.begin_step(LONG)
    run_layers(cache, LONG, inputs, slice(1))


def held_step(cache, inputs, *_):
    cache.begin_step(LONG, hold=True)
    run_layers(cache, LONG, inputs)


def nothing(*_):
    pass


CALLS = {  # what comes before, and the call
    "add_sequence": (nothing, lambda cache, *_: cache.add_sequence()),
    "add_sequence in a step": (half_a_step, lambda cache, *_: cache.add_sequence()),
    "add_sequence on a prefix": (nothing, lambda cache, *_: cache.add_sequence(IDS, "kept")),
    "publish": (nothing, lambda cache, *_: cache.publish(A, IDS, "new")),
    "free a published one": (lambda cache, *_: cache.publish(A, IDS, "new"), lambda cache, *_: cache.free(A)),
    "free": (nothing, lambda cache, *_: cache.free(A)),
    "free in a step": (half_a_step, lambda cache, *_: cache.free(B)),
    "begin_step": (nothing, begin(LONG)),
    "begin_step for a graph": (nothing, begin({A: 1, B: 1}, graph_rows=2)),
    "abort_step": (half_a_step, lambda cache, *_: cache.abort_step()),
    "abort_step when held": (held_step, lambda cache, *_: cache.abort_step()),
    "end_step": (held_step, lambda cache, *_: cache.end_step()),
    "a layer": (begin(LONG), lambda cache, inputs, *_: run_layers(cache, LONG, inputs, slice(1))),
    "the last layer": (half_a_step, lambda cache, inputs, *_: run_layers(cache, LONG, inputs, slice(1, 2))),
    "fork": (nothing, lambda cache, *_: cache.fork(A)),
    "truncate": (nothing, lambda cache, *_: cache.truncate(A, 250)),
    "truncate deeply": (nothing, lambda cache, *_: cache.truncate(A, 30)),
    "offload": (nothing, lambda cache, *_: cache.offload(A)),
    "restore": (nothing, lambda cache, inputs, parked, path: cache.restore(parked, prefix=A)),
    "load": (lambda cache, inputs, parked, path: cache.save(A, path), lambda cache, *rest: cache.load(rest[-1])),
    "grow": (nothing, lambda cache, *_: cache.grow(max_tokens=3000, max_seqs=4)),
}


def outcome(cache):
    cache.abort_step()
    found = [prefixes.find(cache._allocator, prefixes.parse_tokens(IDS), prefixes.parse_salt("new")).length]
    return [cache.max_seqs, cache.sequences, found, *(contents(cache, seq) for seq in cache.sequences)]


def assert_goes_on(cache, inputs):
    """Every sequence is a prefix of the inputs, so those are the shadow. The step fills a page of each."""
    assert_accounts_add_up(cache)
    lengths = {seq: cache.length(seq) for seq in cache.sequences}
    pieces = [torch.cat([x[n : n + 66] for n in lengths.values()]) for x in inputs]
    outs = step(cache, dict.fromkeys(lengths, 66), *pieces).split(66)
    for (seq, n), out in zip(lengths.items(), outs, strict=True):
        q, k, v = (x[: n + 66] for x in inputs)
        assert error(out, attention(q[n:], k, v, window=200)[0]) < 2 * FORMAT_ERROR["int8"]
        assert error(torch.stack(cache.layers[0].read(seq)), torch.stack([k, v])) < 2 * FORMAT_ERROR["int8"]


@pytest.mark.parametrize("fault", [interrupt_at_line, fail_at_allocation])
@pytest.mark.parametrize(
    ("name", "budgeted"), [*((name, False) for name in CALLS), ("begin_step", True), ("abort_step", True)]
)
def test_a_call_happens_whole_or_not_at_all(name, budgeted, fault, tmp_path):
    original, inputs, parked = scene(budgeted)
    prepare, call = CALLS[name]
    arguments = inputs, parked, tmp_path / "saved"
    original = copy.deepcopy(original)
    if name == "load":
        prepare(original, *arguments)
        prepare = nothing

    def build():
        cache = copy.deepcopy(original)
        prepare(cache, *arguments)
        return cache

    before, finished = outcome(build()), build()
    call(finished, *arguments)
    after, failures = outcome(finished), 0
    for cache in distinct(failed_runs(fault, build, lambda cache: call(cache, *arguments))):
        got, failures = outcome(cache), failures + 1
        # Running out of memory changes nothing, and an interrupted offload must not lose its sequence.
        may_finish = name != "offload" and (fault is interrupt_at_line or "abort" in name)
        assert same(got, before) or (may_finish and same(got, after)), f"after {failures} failures"
        assert_goes_on(cache, inputs)
    assert failures > 0 or fault is fail_at_allocation


def test_a_layer_that_failed_can_be_called_again():
    original, inputs, _ = scene(False)

    def build():
        cache = copy.deepcopy(original)
        cache.begin_step(LONG)
        return cache

    whole = build()
    want = run_layers(whole, LONG, inputs)
    for cache in distinct(
        failed_runs(interrupt_at_line, build, lambda cache: run_layers(cache, LONG, inputs, slice(1)))
    ):
        try:
            first = run_layers(cache, LONG, inputs, slice(1))
        except StepError:  # it had finished
            first = want[:1]
        assert same(first + run_layers(cache, LONG, inputs, slice(1, 2)), want)
        assert same(outcome(cache), outcome(whole))


def test_a_repair_that_is_interrupted_too_is_made_up_for():
    original, inputs, _ = scene(False)
    before = outcome(copy.deepcopy(original))

    def fail_late(cache):
        def refuse(*_, **__):
            del cache.layers[1].plan.fill
            raise OSError

        cache.layers[1].plan.fill = refuse
        try:
            cache.begin_step(LONG)
        except OSError:
            return
        finally:
            vars(cache.layers[1].plan).pop("fill", None)

    for cache in distinct(failed_runs(interrupt_at_line, lambda: copy.deepcopy(original), fail_late)):
        assert same(outcome(cache), before)
        assert_goes_on(cache, inputs)
