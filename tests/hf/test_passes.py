"""Each rule of a pass, on every path that a decode step can take."""

import gc
import warnings
import weakref
from typing import NamedTuple

import pytest
import torch
from harness import DEVICE, error
from tiny_models import tiny, tokens
from transformers import DynamicCache

from kvquant.hf import make_cache


class Path(NamedTuple):
    bound: int | None
    compiled: bool

    def start(self, model, ids, mask=None):
        """A cache with this prompt, and what to call for its next steps."""
        cache = make_cache(model, "exact", max_cache_len=self.bound)
        model(ids, attention_mask=mask, past_key_values=cache)
        return cache, torch.compile(model, backend="eager") if self.compiled else model


PATHS = {"plain": Path(None, False), "compiled": Path(None, True), "bounded": Path(420, False), "both": Path(420, True)}


@pytest.fixture(params=PATHS)
def path(request):
    torch._dynamo.reset()
    return PATHS[request.param]


def decode(model, cache, ids, mask=None):
    steps = range(int(cache.get_seq_length()), ids.shape[1])
    return torch.cat([model(ids[:, i : i + 1], attention_mask=mask, past_key_values=cache).logits for i in steps], 1)


@torch.library.custom_op("tests::maybe_fail", mutates_args=())
def maybe_fail(x: torch.Tensor) -> torch.Tensor:
    """It fails in compiled code too, and not while that is traced."""
    if failures:
        raise failures.pop()
    return x.clone()


failures = []
maybe_fail.register_fake(torch.empty_like)


def failing(kind, place):
    model = tiny(kind)
    model.get_submodule(place).register_forward_pre_hook(lambda _, given: (maybe_fail(given[0]), *given[1:]))
    return model


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
def test_padding_that_a_window_meets_only_later(path, kind):
    model = tiny(kind, **{"sliding_window" if kind == "mistral" else "attention_chunk_size": 64})
    ids, mask = tokens(1, 110), torch.ones(1, 420, dtype=torch.long, device=DEVICE)
    mask[:, 15:35] = 0
    cache, step = path.start(model, ids[:, :40], mask[:, :40])
    with warnings.catch_warnings(action="ignore"):
        got = decode(step, cache, ids, mask)
    assert error(got, model(ids, attention_mask=mask[:, :110]).logits[:, 40:]) < 1e-4


@pytest.mark.parametrize("tokens_in_pass", [1, 200])
@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["model.layers.1.mlp", "lm_head"])
def test_a_pass_that_fails_anywhere_can_be_repeated(path, place, failure, tokens_in_pass):
    """The step fills a page. Its token also takes a row of the ring that a deep crop would have read."""
    model, ids = failing("gemma2", place), tokens(1, 400)
    cache, step = path.start(model, ids[:, :126])
    decode(step, cache, ids[:, :127])
    for length in 127, 128:
        failures.append(failure)
        with pytest.raises(failure):
            step(ids[:, length : length + tokens_in_pass] % 7, past_key_values=cache)
        assert cache.get_seq_length() == length
        assert error(decode(step, cache, ids[:, : length + 1]), model(ids[:, : length + 1]).logits[:, -1:]) < 1e-4
    assert error(model(ids[:, 129:], past_key_values=cache).logits, model(ids).logits[:, 129:]) < 1e-4


def test_a_failed_step_leaves_nothing_for_a_deep_crop_to_read(path):
    model, ids = failing("llama", "lm_head"), tokens(1, 192)
    cache, step = path.start(model, ids)
    failures.append(MemoryError)
    with pytest.raises(MemoryError):
        step(ids[:, :1], past_key_values=cache)
    cache.crop(70)
    assert error(decode(step, cache, ids[:, :71]), model(ids[:, :71]).logits[:, -1:]) < 1e-4


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1"])
def test_after_a_failure_a_hybrid_model_refuses_until_it_is_reset(path, kind):
    model, ids = failing(kind, "lm_head"), tokens(1, 20)
    cache, step = path.start(model, ids[:, :19])
    failures.append(MemoryError)
    with pytest.raises(MemoryError):
        step(ids[:, 19:], past_key_values=cache)
    for call in step, model, lambda *_, **__: cache.reorder_cache(torch.tensor([0])):
        with pytest.raises(RuntimeError, match=r"call reset\(\)"):
            call(ids[:, 19:], past_key_values=cache)
    cache.reset()
    assert error(model(ids, past_key_values=cache).logits, model(ids).logits) < 1e-4


def test_a_mask_that_hides_cached_tokens_is_served_or_refused_and_nothing_is_lost(path):
    model, ids = tiny(), tokens(1, 101)
    (cache, step), dense = path.start(model, ids[:, :100]), DynamicCache(config=model.config)
    model(ids[:, :100], past_key_values=dense)
    mask = (ids != ids[0, 5]).long().index_fill(1, torch.tensor(100, device=DEVICE), 1)
    if path.compiled:
        with pytest.raises((ValueError, RuntimeError), match="attention_mask must show exactly"):
            decode(step, cache, ids, mask)
    with pytest.warns(UserWarning, match="hides tokens"):
        assert error(decode(model, cache, ids, mask), decode(model, dense, ids, mask)) < 1e-4


def test_a_dropped_cache_frees_its_memory_at_once(path):
    model, ids = tiny("gemma4_text"), tokens(1, 72)
    cache, step = path.start(model, ids[:, :70])
    decode(step, cache, ids)
    gc.collect()  # what compiling has left
    pages = [weakref.ref(pool.paged.layers[0].storage.pages) for pool in cache.pools]
    gc.disable()
    try:
        del cache
        assert [x() for x in pages] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("bound", [None, 50])
def test_no_uncompiled_step_has_a_gradient(bound):
    model, ids = tiny(), tokens(1, 9)
    cache, _ = Path(bound, False).start(model, ids[:, :8])
    with pytest.raises(RuntimeError, match="no gradient"):
        decode(model.requires_grad_(True), cache, ids).sum().backward()
