"""Decode steps through `make_cache` under torch.compile, with and without a bound on the cache's size."""

import copy
import operator

import pytest
import torch
from harness import DEVICE, assert_accounts_add_up, error
from tiny_models import tiny, tokens
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import CompileConfig

from kvquant import estimate
from kvquant.hf import make_cache

pytestmark = pytest.mark.filterwarnings("error:kvquant")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def decode(model, cache, ids, mask=None):
    start = cache.get_seq_length()
    steps = range(start, ids.shape[1])
    return torch.cat([model(ids[:, i : i + 1], attention_mask=mask, past_key_values=cache).logits for i in steps], 1)


def prompted(model, ids, mask=None, **options):
    cache = make_cache(model, "int4", **options)
    model(ids, attention_mask=mask, past_key_values=cache)
    return cache


@pytest.mark.parametrize("bound", [400, None])
@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "llama4_text", "falcon_h1"])
def test_a_decode_step_compiles_whole_and_once(kind, bound):
    """The steps fill pages, pass a window and a chunk, and outgrow an unbounded pool."""
    model, ids = tiny(kind), tokens(2, 330 if kind == "llama" else 262)
    mask = (torch.arange(400, device=DEVICE) >= torch.tensor([[0], [17]], device=DEVICE)).long()
    mask = None if kind == "falcon_h1" else mask
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    start = 120 if kind == "llama" else 250
    plain, cache = (prompted(model, ids[:, :start], mask, max_cache_len=x) for x in (None, bound))
    assert error(decode(compiled, cache, ids, mask), decode(model, plain, ids, mask)) < 1e-5
    assert (counter.frame_count, cache.fused_calls, cache.dense_calls) == (1, plain.fused_calls, 0)
    assert error(*(model(ids[:, :20], attention_mask=mask, past_key_values=x).logits for x in (cache, plain))) < 1e-5
    decode(compiled, prompted(model, ids[:, :-2], mask, max_cache_len=bound), ids, mask)
    assert counter.frame_count == 1


def test_a_bounded_step_can_be_replayed_without_its_host_code(backend):
    """make_fx keeps only the tensor operations, as a CUDA graph does."""
    model, ids = tiny("gemma2", sliding_window=70), tokens(1, 132 if backend == "triton" else 420)
    plain, cache = (prompted(model, ids[:, :126], max_cache_len=x, backend=backend) for x in (None, ids.shape[1]))
    graphs = []
    torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append((graph, inputs)) or graph)(
        token := ids[:, 126:127].clone(), past_key_values=cache
    )
    ((graph, inputs),) = graphs
    replay = make_fx(graph, tracing_mode="fake")(*inputs)
    want = decode(model, plain, ids)[:, 1:]
    for i in range(127, ids.shape[1]):
        token.copy_(ids[:, i : i + 1])
        assert error(replay(*inputs)[0], want[:, i - 127]) < 1e-4
        if i % 130 == 0:
            assert cache.memory().dense_bytes == 2 * 4 * 32 * (i + 1)
    with pytest.raises(RuntimeError, match="max_cache_len"):
        replay(*inputs)
    assert cache.get_seq_length() == ids.shape[1]
    with cache.on_host():
        for pool in cache.pools:
            assert_accounts_add_up(pool.paged)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_generate_compiles_its_step_once(options):
    model, ids, graphs = tiny("gemma2"), tokens(2, 250), []
    mask = (torch.arange(250, device=DEVICE) >= torch.tensor([[0], [17]], device=DEVICE)).long()
    config = CompileConfig(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    options = options | {"attention_mask": mask, "max_new_tokens": 12, "do_sample": False}
    want = model.generate(ids, past_key_values=make_cache(model), **options)
    cache = make_cache(model, max_cache_len=300)
    assert torch.equal(model.generate(ids, past_key_values=cache, compile_config=config, **options), want)
    assert cache.dense_calls == 0
    assert len(graphs) == (0 if "num_beams" in options else 1)  # transformers compiles no beam search


def test_reset_keeps_a_bounded_caches_tensors_and_nothing_of_its_tokens():
    model = tiny("gemma2")
    compiled, cache, places = torch.compile(model, backend="eager"), make_cache(model, "int4", max_cache_len=300), []
    for batch, length in (2, 260), (2, 70), (3, 70):
        ids = tokens(batch, length)
        model(ids[:, :-8], past_key_values=cache)
        assert error(decode(compiled, cache, ids), decode(model, prompted(model, ids[:, :-8]), ids)) < 1e-5
        places.append([cache.static.progress.position, *(x for pool in cache.pools for x in pool.paged.tensors())])
        held = cache.memory().allocated_bytes
        cache.reset()
        assert (cache.get_seq_length(), cache.memory().allocated_bytes) == (0, held)
    assert all(map(operator.is_, *places[:2]))
    assert not any(map(operator.is_, *places[1:]))


@pytest.mark.slow
def test_inductor_compiles_both_kinds_of_step():
    model, ids = tiny(num_hidden_layers=1), tokens(1, 130)
    want, compiled = decode(model, prompted(model, ids[:, :126]), ids), torch.compile(model, fullgraph=True)
    for bound in 200, None:
        assert error(decode(compiled, prompted(model, ids[:, :126], max_cache_len=bound), ids), want) < 1e-3


@pytest.mark.parametrize("bound", [300, None])
def test_copies_and_crops_between_compiled_steps(bound):
    model, ids = tiny("mistral"), tokens(1, 200)
    compiled, cache = torch.compile(model, backend="eager"), prompted(model, ids[:, :180], max_cache_len=bound)
    decode(compiled, cache, ids[:, :190])
    twin = copy.deepcopy(cache)
    want = decode(compiled, cache, ids)
    assert (twin.get_seq_length(), cache.get_seq_length()) == (190, 200)
    cache.crop(-10)
    assert error(decode(compiled, cache, ids), want) < 1e-6
    assert error(decode(compiled, twin, ids), want) < 1e-6


@pytest.mark.parametrize("bound", [300, None])
def test_a_compiled_step_refuses_a_mask_that_hides_cached_tokens_and_loses_nothing(bound):
    model, ids = tiny(), tokens(1, 101)
    compiled, cache = torch.compile(model, backend="eager"), prompted(model, ids[:, :100], max_cache_len=bound)
    with pytest.raises((ValueError, RuntimeError), match="attention_mask must show exactly"):
        decode(compiled, cache, ids, (ids != ids[0, 5]).long())
    assert error(decode(compiled, cache, ids), decode(model, prompted(model, ids[:, :100]), ids)) < 1e-6


def test_a_step_that_cannot_be_compiled_says_so():
    model, ids = tiny(), tokens(1, 9)
    cache = prompted(model, ids)
    with pytest.warns(UserWarning, match="runs uncompiled"):
        torch.compile(model, backend="eager")(ids[:, :1], labels=ids[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 10


def test_the_bound_is_kept():
    model, ids = tiny(), tokens(1, 12)
    cache = prompted(model, ids[:, :9], max_cache_len=10)
    with pytest.raises(ValueError, match="max_cache_len=10 positions, got 11"):
        decode(model, cache, ids)
    assert cache.get_seq_length() == 10
    with pytest.raises(ValueError, match="max_cache_len=10"):
        model.generate(ids[:, :9], past_key_values=make_cache(model, max_cache_len=10), max_new_tokens=5)


@pytest.mark.parametrize("kind", ["llama4_text", "gemma4_text", "gemma3n_text"])
def test_the_estimate_is_what_a_bounded_cache_allocates(kind):
    model = tiny(kind).bfloat16()
    report = prompted(model, tokens(2, 9), max_cache_len=1000).memory()
    assert report.allocated_bytes - report.scratch_bytes == estimate(model.config, 1000, 2, "int4").quantized_bytes
