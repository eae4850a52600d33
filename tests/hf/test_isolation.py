"""A pass with our cache happens whole or not at all, and no other pass notices it."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from faults import failed_runs, interrupt_at_line
from harness import DEVICE, error, run_python
from tiny_models import tiny, tokens
from transformers import AttentionInterface, DynamicCache, PreTrainedConfig

from kvquant.hf import make_cache, wrappers

pytestmark = pytest.mark.filterwarnings("error:kvquant")


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("starts_inside", [True, False])
def test_another_threads_pass_overlaps_ours_at_either_end(kind, starts_inside):
    """The first pass stops between its layers, and the second starts. Then the first ends while the second waits."""
    model, ids = tiny(kind), tokens(1, 170)
    runs = [lambda: model(ids, past_key_values=make_cache(model)).logits, lambda: model(ids).logits]
    runs = runs if starts_inside else runs[::-1]
    want, arrived, released = [run() for run in runs], threading.Semaphore(0), []

    def wait(*_):
        released.append(event := threading.Event())
        arrived.release()
        assert event.wait(60)

    with model.model.layers[1].register_forward_pre_hook(wait), ThreadPoolExecutor(2) as pool:
        futures = []
        for run in runs:
            futures.append(pool.submit(run))
            assert arrived.acquire(timeout=60)
        for event, future, logits in zip(released, futures, want, strict=True):
            event.set()
            assert torch.equal(future.result(), logits)


def test_threads_with_caches_of_their_own_share_a_model():
    model, prompts = tiny("gemma2"), [tokens(1, n) for n in (130, 200, 170)]

    def generate(ids):
        cache = make_cache(model) if ids.shape[1] != 170 else None
        return model.generate(ids, past_key_values=cache, max_new_tokens=20, do_sample=False).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, prompts)) == list(map(generate, prompts))


@pytest.mark.skipif(DEVICE == "cuda", reason="it is about the host")
@pytest.mark.parametrize("call", ["forward", "crop", "reorder_cache", "reset"])
@pytest.mark.parametrize("bound", [None, 64])
def test_ctrl_c_at_any_line_leaves_the_cache_whole_or_refusing_and_the_model_as_it_was(call, bound):
    model, ids = tiny("gemma2", num_hidden_layers=2), tokens(2, 42)
    original = make_cache(model, max_cache_len=bound)
    model(ids[:, :40], past_key_values=original)
    change = {
        "forward": lambda cache: model(ids[:, 40:41], past_key_values=cache),
        "crop": lambda cache: cache.crop(-3),
        "reorder_cache": lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
        "reset": lambda cache: cache.reset(),
    }[call]
    before, after = copy.deepcopy(original), copy.deepcopy(original)
    change(after)
    allowed, whole = [model(ids[:, 41:], past_key_values=x).logits for x in (before, after)], 0
    within = "" if bound and call == "forward" else "hf"  # other calls to the pools are tested with the cache
    for cache in failed_runs(partial(interrupt_at_line, within=within), partial(copy.deepcopy, original), change):
        assert model.config._attn_implementation == "eager"
        try:
            got = model(ids[:, 41:], past_key_values=cache).logits
        except RuntimeError as refusal:
            assert "call reset()" in str(refusal)  # noqa: PT017
        else:
            assert any(torch.equal(got, logits) for logits in allowed)
            whole += 1
    assert whole > 150 or call != "forward"


def test_a_shallow_replica_runs_its_own_modules():
    model, ids = tiny(), tokens(1, 9)
    make_cache(model)
    replica = model._replicate_for_data_parallel()
    replica.lm_head = copy.deepcopy(model.lm_head)
    replica.lm_head.weight.mul_(2)
    for cache in None, make_cache(model):
        assert error(replica(ids, past_key_values=cache).logits, 2 * model(ids).logits) < 1e-5


def test_a_forward_that_was_replaced_beforehand_is_served():
    model, ids = tiny(), tokens(1, 9)
    for module in model, model.model:
        module.forward = partial(getattr(type(module).forward, "__wrapped__", type(module).forward), module)
    cache = make_cache(model)
    model(ids, past_key_values=cache)
    assert cache.fused_calls == 2


@pytest.mark.parametrize("hidden", [False, -torch.inf, -1e9, -1e4])
def test_a_4d_mask_must_keep_hiding_the_padding(hidden):
    model, ids = tiny(), tokens(1, 31)
    real = torch.ones_like(ids, dtype=torch.bool)
    real[:, 10:20] = False
    cache, dense = make_cache(model), DynamicCache(config=model.config)
    for each in cache, dense:
        model(ids[:, :30], attention_mask=real[:, :30], past_key_values=each)
    right, wrong = (
        x[:, None, None] if hidden is False else torch.where(x, 0.0, hidden)[:, None, None] for x in (real, real | True)
    )
    with pytest.raises(ValueError, match="keep masking the earlier padding"):
        model(ids[:, 30:], attention_mask=wrong, past_key_values=cache)
    with pytest.warns(UserWarning, match="not plainly causal"):
        got = model(ids[:, 30:], attention_mask=right, past_key_values=cache).logits
    assert error(got, model(ids[:, 30:], attention_mask=real, past_key_values=dense).logits) < 1e-5


@pytest.mark.parametrize("prompt", [126, 200])
def test_phi_3_stays_quantized_where_it_computes_its_cache_anew(prompt):
    model, ids = tiny("phi3", original_max_position_embeddings=128), tokens(1, prompt)
    cache = make_cache(model)
    options = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(ids, past_key_values=cache, **options)
    assert (cache.fused_calls, cache.get_seq_length()) == (2 * 8, prompt + 7)
    assert error(torch.stack(result.logits, 1), model(result.sequences[:, :-1]).logits[:, -8:]) < 0.01


def test_where_the_cache_cannot_be_used_it_says_so():
    model, ids = tiny(), tokens(1, 9)
    cache = make_cache(model)
    for call in partial(model.generate_batch, ids.tolist()), partial(model.generate, ids, cache_implementation="paged"):
        with pytest.raises(NotImplementedError, match="continuous batching"):
            call(past_key_values=cache)
    model.prepare_inputs_for_generation = lambda input_ids, **kwargs: {"input_ids": input_ids}
    with pytest.warns(UserWarning, match="ran unquantized"):
        model.generate(ids, past_key_values=cache, max_new_tokens=2)


@pytest.mark.parametrize("keyword", wrappers.KEYWORDS)
def test_both_names_of_the_argument_are_quiet(keyword):
    model, ids = tiny(), tokens(1, 9)
    with warnings.catch_warnings(action="error", category=FutureWarning):
        for call in model, partial(model.generate, max_new_tokens=1):
            cache = make_cache(model)
            call(ids, **{keyword: cache})
            assert cache.fused_calls == 2


def test_the_page_table_grows_with_the_rows():
    model = tiny(num_hidden_layers=1)
    caches = [make_cache(model), make_cache(model)]
    for cache, rows in zip(caches, (40, 400), strict=True):
        model(tokens(rows, 4), past_key_values=cache)
    assert caches[1].memory().tables_bytes == 10 * caches[0].memory().tables_bytes


def test_another_model_that_runs_inside_our_pass_keeps_its_own_attention():
    model, other, seen = tiny(), tiny(), []
    with model.lm_head.register_forward_pre_hook(lambda *_: seen.append(other.config._attn_implementation)):
        model(tokens(1, 9), past_key_values=make_cache(model))
    assert seen == ["eager"]


def test_another_models_cache_is_refused():
    model, ids = tiny("qwen3_5_text"), tokens(1, 9)
    cache = make_cache(model)
    model(ids, past_key_values=cache)
    for other in tiny("qwen3_5_text"), copy.deepcopy(model):
        make_cache(other)
        for call in other, other.model, other.generate:
            with pytest.raises(RuntimeError, match="the model that make_cache was given"):
                call(ids, past_key_values=cache)
    make_cache(model.model)
    model.model(ids, past_key_values=cache)
    assert cache.get_seq_length() == 18


def test_importing_only_registers_our_attention():
    script = """
from transformers import AttentionInterface, LlamaConfig, PreTrainedConfig, PreTrainedModel
classes = PreTrainedConfig, LlamaConfig, PreTrainedModel
before = [dict(vars(x)) for x in classes]
import kvquant.hf
print(before == [dict(vars(x)) for x in classes], "kvquant" in AttentionInterface())
"""
    assert run_python("-c", script).split() == ["True", "True"]
    make_cache(tiny())
    assert not hasattr(PreTrainedConfig.__getattribute__, "notices_kvquant")


def test_a_wrapper_may_pass_dropout_by_position(monkeypatch):
    model, ids, ours = tiny(), tokens(1, 9), AttentionInterface()["kvquant"]

    def wrapper(module, query, key, value, attention_mask, dropout, **kwargs):
        return ours(module, query, key, value, attention_mask, dropout, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "kvquant", wrapper)
    assert error(model(ids, past_key_values=make_cache(model)).logits, model(ids).logits) < 1e-5
