"""The cache's own rules: arguments, room, the order of calls, and recovery."""

import numpy as np
import pytest
import torch
from harness import DEVICE, add, checked_step, contents, make_cache, qkv, run_python, same, snapshot, step, store

from kvquant import OutOfPagesError, OutOfSequencesError, PagedQuantCache, StepError
from kvquant.cache import step as steps

SHAPE = {"num_layers": 2, "num_kv_heads": 2, "head_dim": 64, "max_tokens": 256, "device": DEVICE}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_layers": 0}, "num_layers must be from 1 to 1,024, got 0"),
        ({"num_kv_heads": 2.0}, "num_kv_heads must be an integer, got 2.0"),
        ({"head_dim": 72}, "head_dim must be a multiple of 16 from 32 to 512, got 72"),
        ({"head_dim": 528}, "head_dim .* got 528"),
        ({"format": "int2"}, "format must be one of int8, fp8, int4 .* got 'int2'"),
        ({"format": ("int8",)}, "format must be"),
        ({"format": ["int8"] * 3}, "one entry for each of 2 layers, got 3"),
        ({"window": 0}, "window must be"),
        ({"dtype": torch.float64}, "dtype must be .* got torch.float64"),
        ({"device": "gpu"}, "device must be .* got 'gpu'"),
        ({"device": "cuda:99"}, "device must exist"),
        ({"backend": "cuda"}, "backend must be"),
        ({"backend": ["triton"]}, "backend must be"),
        ({"num_q_heads": 3}, "num_q_heads must be a multiple of num_kv_heads=2, got 3"),
        ({"max_bytes": 10**9}, "exactly one of max_tokens and max_bytes"),
        ({"max_tokens": None, "max_bytes": 1000}, "max_bytes must be at least"),
        ({"max_tokens": 10**15}, "max_tokens must be from 1 to"),
        ({"max_tokens": 2**31, "num_layers": 64}, "the cache must fit"),
        ({"max_context": 2**24, "max_seqs": 2**16}, "pass a lower max_context"),
        ({"max_seqs": True}, "max_seqs must be an integer"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PagedQuantCache(**SHAPE | change)


def test_formats_per_layer():
    cache = PagedQuantCache(**SHAPE | {"format": ["int4", ("int8", "fp8")]})
    assert [layer.format for layer in cache.layers] == ["int4", "int8/fp8"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v: {"q": q[:, :3]}, "q must have shape .* multiple of 2"),
        (lambda q, k, v: {"q": q[None]}, r"q must have shape .* got \[1, 3, 4, 64\]"),
        (lambda q, k, v: {"k": k[..., :32]}, r"k must have shape .*\[3, 2, 64\], got \[3, 2, 32\]"),
        (lambda q, k, v: {"v": v[:2]}, "v must have shape"),
        (lambda q, k, v: {"v": v.float()}, "v must have dtype torch.float16, got torch.float32"),
        (lambda q, k, v: {"k": k.to("meta")}, "k must be on device .* got meta"),
        (lambda q, k, v: {"k": None}, "k must be a tensor, got NoneType"),
        (lambda q, k, v: {"k": None, "v": None}, "k and v must be tensors"),
        (lambda q, k, v: {"q": q[:2], "k": k[:2], "v": v[:2]}, "step's 3 tokens, got 2"),
        (lambda q, k, v: {"scale": float("nan")}, "scale must be a positive number"),
        (lambda q, k, v: {"softcap": 0}, "softcap must be a positive number"),
        (lambda q, k, v: {"sinks": q[0, 0]}, r"sinks must have shape \[4\]"),
    ],
)
def test_a_refused_call_can_be_made_again(spoil, message):
    cache = make_cache("reference")
    seq, (q, k, v) = cache.add_sequence(), qkv(cache, 3)
    cache.begin_step({seq: 3})
    with pytest.raises((ValueError, TypeError), match=message):
        cache.layers[0](**{"q": q, "k": k, "v": v} | spoil(q, k, v))
    cache.layers[0](q, k, v)
    assert same(cache.layers[0].read(seq), (k.float(), v.float()))


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ({0: 1, 7: 1}, {}, "got 7, which is unknown or freed"),
        ({0: 1, 1: 1}, {}, "got 1, which is unknown or freed"),
        ({0: 0}, {}, r"counts\[0\] must be at least 1, got 0"),
        ({0: 1.5}, {}, "must be an integer"),
        ([0], {}, "counts must map"),
        ({0: 2}, {"graph_rows": 4}, "counts must all be 1"),
        ({0: 1, 2: 1}, {"graph_rows": 1}, "at most graph_rows=1"),
        ({0: 100, 2: 301}, {}, "max_context=300"),
    ],
)
def test_a_refused_step_changes_nothing(counts, options, message):
    cache = make_cache("reference", max_context=300)
    add(cache, *qkv(cache, 100)[1:]), cache.free(cache.add_sequence()), cache.add_sequence()
    before = snapshot(cache)
    with pytest.raises((ValueError, TypeError), match=message):
        cache.begin_step(counts, **options)
    assert same(snapshot(cache), before)


def test_numpy_integers_and_autograd_modes_are_welcome():
    with torch.inference_mode():
        cache = make_cache("reference")
    seq = cache.add_sequence()
    out = step(cache, {np.int64(seq): np.int32(70)}, *(x.requires_grad_() for x in qkv(cache, 70)))
    assert not any(x.requires_grad for x in [out, *cache.tensors()])
    with torch.inference_mode(), torch.autocast(DEVICE):
        checked_step(cache, {seq: 70}, *qkv(cache, 70))


def test_the_pool_holds_max_tokens_however_they_divide():
    cache = make_cache("reference", max_tokens=259, max_seqs=4)
    seqs = [add(cache, *qkv(cache, n)[1:]) for n in (1, 65, 64, 129)]
    before = snapshot(cache)
    with pytest.raises(OutOfSequencesError, match="max_seqs=4"):
        cache.fork(seqs[0])
    with pytest.raises(OutOfPagesError, match=r"2 more pages .* only 1"):
        cache.begin_step({seqs[2]: 1, seqs[0]: 64})
    with pytest.raises(OutOfPagesError):
        cache.begin_step({seqs[0]: 10**12})
    assert same(snapshot(cache), before)
    cache.free(seqs[3])
    assert cache.add_sequence() not in seqs


def test_calls_out_of_turn(tmp_path):
    cache = make_cache("reference", layers=3)
    seq, inputs = cache.add_sequence(), qkv(cache, 1)
    with pytest.raises(StepError, match="outside a step"):
        cache.layers[0](*inputs)
    cache.begin_step({seq: 1})
    cache.layers[0](*inputs)
    with pytest.raises(StepError, match="already called"):
        cache.layers[0](*inputs)
    with pytest.raises(StepError, match="before layer 1"):
        cache.layers[2](*inputs)
    calls = {
        "begin_step": [{}],
        "fork": [seq],
        "truncate": [seq, 0],
        "save": [seq, tmp_path / "x"],
        "offload": [seq],
        "grow": [],
    }
    for name, arguments in calls.items():
        with pytest.raises(StepError, match=f"{name} needs .* layer 1 has not been called"):
            getattr(cache, name)(*arguments)
    assert [len(layer.read(seq)[0]) for layer in cache.layers] == [1, 0, 0]
    cache.layers[1](*inputs), cache.layers[2](*inputs)
    assert not cache.abort_step()
    assert cache.length(seq) == 1


@pytest.mark.parametrize("count", [1, 32, 33, 500])
def test_abort_restores_every_bit(backend, count):
    cache = make_cache(backend, "int4", layers=3, heads=1, dim=32, window=[100, None, 100], max_seqs=2)
    a, b = (add(cache, *qkv(cache, n)[1:]) for n in (351, 255))
    before = snapshot(cache)
    cache.begin_step({a: count, b: count})
    for layer in cache.layers[:2]:
        layer.store(*qkv(cache, 2 * count)[1:])
    assert cache.abort_step()
    assert same(snapshot(cache), before)
    checked_step(cache, {a: 1, b: 1}, *qkv(cache, 2))


def test_a_graph_step_can_be_aborted_until_the_next_one_is_asked_for():
    cache = make_cache("reference")
    seq = add(cache, *qkv(cache, 5)[1:])
    cache.begin_step({seq: 1}, graph_rows=1)
    assert cache.abort_step()
    assert cache.length(seq) == 5
    cache.begin_step({seq: 1}, graph_rows=1)
    cache.layers[0](*qkv(cache, 1))
    with pytest.raises(OutOfPagesError):
        cache.begin_step({seq: 10_000})
    assert not cache.abort_step()
    assert cache.length(seq) == 6


def test_running_out_of_device_memory_in_begin_step_changes_nothing(monkeypatch):
    cache = make_cache("reference")
    seq = add(cache, *qkv(cache, 100)[1:])
    before = snapshot(cache)

    def fail(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(steps, "back_up", fail)
    with pytest.raises(torch.OutOfMemoryError):
        cache.begin_step({seq: 300})
    assert same(snapshot(cache), before)


def test_growing_keeps_the_sequences_and_the_layer_objects(backend):
    cache = make_cache(backend, layers=2, heads=1, dim=32, max_tokens=192, max_seqs=1, window=[None, 80])
    seq, layers = add(cache, *qkv(cache, 192)[1:]), cache.layers
    before = contents(cache, seq)
    cache.grow(max_tokens=600, max_seqs=2)
    assert cache.layers == layers
    assert same(contents(cache, seq), before)
    store(cache, seq, *qkv(cache, 200)[1:])
    checked_step(cache, {seq: 1, cache.fork(seq): 1}, *qkv(cache, 2))


def test_importing_needs_no_triton_and_leaves_cuda_alone():
    script = """
import sys
sys.modules["triton"] = None
import kvquant, kvquant.cache.allocator
assert "torch" not in sys.modules
import torch
cache = kvquant.PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu")
cache.begin_step({cache.add_sequence(): 1})
cache.layers[0](*torch.ones(3, 1, 1, 32).bfloat16())
assert not torch.cuda.is_initialized()
try:
    kvquant.PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu", backend="triton")
except ImportError as error:
    print(error)
"""
    assert "needs the triton package" in run_python("-c", script)


def test_triton_on_a_cpu_without_the_interpreter_is_an_error():
    script = """
import kvquant
try:
    kvquant.PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu", backend="triton")
except ValueError as error:
    print(error)
"""
    assert "TRITON_INTERPRET=1" in run_python("-c", script)


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q.float(), k, v, None),
        lambda q, k, v: (q, k[..., :16], v, None),
        lambda q, k, v: (q, k, None, None),
        lambda q, k, v: (q, k, v.to("meta"), None),
        lambda q, k, v: (q, k, v, True),
        lambda q, k, v: (q, k, v, [1.0]),
    ],
)
def test_a_call_that_differs_from_the_last_is_checked_again(change):
    cache = make_cache(None, heads=1, dim=32)
    a, b, inputs = cache.add_sequence(), cache.add_sequence(), qkv(cache, 1)
    for _ in range(2):
        checked_step(cache, {a: 1}, *inputs, scale=1.0)
    cache.begin_step({a: 1})
    *tensors, scale = change(*inputs)
    with pytest.raises((TypeError, ValueError), match="must"):
        cache.layers[0](*tensors, scale=scale or 1.0)
    cache.abort_step()
    with pytest.raises(ValueError, match="a row for each of the step's 2 tokens"):
        step(cache, {a: 1, b: 1}, *inputs, scale=1.0)
