"""Tiny random models through `make_cache`, against the same models' eager attention."""

import copy
import warnings

import pytest
import torch
from harness import DEVICE, error
from tiny_models import ARCHITECTURES, COMMON, tiny, tokens
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, MllamaForCausalLM

from kvquant import PagedQuantCache
from kvquant.hf import make_cache, making
from kvquant.hf.lazy import LazyTensor

pytestmark = pytest.mark.filterwarnings("error:kvquant")

# The mean relative error of the logits at INT8. Generated tokens all read pages, whereas a prompt's do not.
TOLERANCE, WHEN_GENERATING = 0.004, 0.008


def in_chunks(model, cache, ids, sizes, mask=None):
    logits, end = [], 0
    for size in sizes:
        end += size
        padding = None if mask is None else mask[:, :end]
        logits.append(model(ids[:, end - size : end], attention_mask=padding, past_key_values=cache).logits)
    return torch.cat(logits, 1)


def assert_close(got, want, tolerance=TOLERANCE):
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    assert errors.max() < 0.1
    assert errors.mean() < tolerance


def assert_generates_like_eager(model, cache, ids, mask=None, **options):
    """Teacher-forces eager attention on what was generated, so that a near tie cannot fail the test."""
    mask = torch.ones_like(ids) if mask is None else mask
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | options
    result = model.generate(ids, attention_mask=mask, past_key_values=cache, **options)
    new = result.sequences.shape[1] - ids.shape[1]
    for row, real, got in zip(result.sequences, mask.bool(), torch.stack(result.logits, 1), strict=True):
        unpadded = torch.cat([row[: len(real)][real], row[len(real) : -1]])
        assert_close(got, model(unpadded[None]).logits[0, -new:], WHEN_GENERATING)
    assert (cache.fused_calls > 0, cache.dense_calls) == (True, 0)
    return result.sequences


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_left_padded_batch_never_builds_a_dense_cache_or_mask(kind, monkeypatch):
    model, ids = tiny(kind), tokens(3, 252)
    mask = (torch.arange(252, device=DEVICE) >= torch.tensor([[0], [17], [200]], device=DEVICE)).long()
    before = model(ids[:1]).logits
    monkeypatch.setattr(LazyTensor, "built", lambda self: pytest.fail("a lazy tensor was built"))
    cache = make_cache(model)
    assert_generates_like_eager(model, cache, ids * mask, mask)
    assert cache.memory().codes_bytes > 0
    assert torch.equal(model(ids[:1], past_key_values=DynamicCache(config=model.config)).logits, before)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_chunks_through_forward_as_the_pool_grows(kind):
    model, ids = tiny(kind), tokens(2, 500)
    cache = make_cache(model)
    assert_close(in_chunks(model, cache, ids, [70, 130, 1, 5, 293, 1]), model(ids).logits)
    assert cache.get_seq_length() == 500


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text", "llama4_text", "falcon_h1"])
def test_exact_pages_give_eager_attention(kind):
    """A mask that is off by one token would pass INT8's tolerance."""
    model, ids = tiny(kind), tokens(2, 400)
    cache = make_cache(model, "exact")
    assert_close(in_chunks(model, cache, ids, [70, 130, 1, 5, 49, 1, 1, 142, 1]), model(ids).logits, 1e-5)
    assert (cache.fused_calls, cache.dense_calls) == (9 * model.config.num_hidden_layers, 0)


@pytest.mark.parametrize("kept", [1, 7, 500])
def test_only_the_last_logits_with_shared_keys(kept):
    """Newer transformers then runs Gemma 4's last layers on those tokens alone."""
    model, ids = tiny("gemma4_text"), tokens(2, 330)
    cache, want = make_cache(model, "exact"), model(ids).logits
    for start, end in (0, 200), (200, 320):
        got = model(ids[:, start:end], past_key_values=cache, logits_to_keep=kept).logits
        assert_close(got, want[:, start:end][:, -kept:], 1e-5)
    assert cache.dense_calls == 0
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    with pytest.warns(UserWarning, match="padding"):
        got = model(ids[:, 320:], attention_mask=mask, past_key_values=cache, logits_to_keep=kept).logits
    assert_close(got[0], want[0, 320:][-kept:], 1e-5)


@pytest.mark.parametrize("kind", ["gemma4_text", "llama4_text"])
def test_right_padding_with_shared_keys_or_chunks(kind):
    model, ids = tiny(kind), tokens(2, 233)
    mask = torch.ones_like(ids)
    mask[1, 190:230] = 0
    with pytest.warns(UserWarning, match="padding"):
        got = in_chunks(model, make_cache(model, "exact"), ids, [230, 1, 2], mask)
    assert_close(got[mask.bool()], model(ids, attention_mask=mask).logits[mask.bool()], 1e-5)


def test_the_triton_kernels_serve_generate():
    model = tiny("gpt_oss")
    assert_generates_like_eager(model, make_cache(model, backend="triton"), tokens(2, 190), max_new_tokens=4)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"prefill_chunk_size": 70}, {"prompt_lookup_num_tokens": 60}, "assistant"]
)
def test_ways_to_generate(kind, options):
    model = tiny(kind)
    options = {"assistant_model": tiny(initializer_range=0.1)} if options == "assistant" else options
    assert_generates_like_eager(model, make_cache(model), tokens(1, 330), max_new_tokens=20, **options)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3_5_text"])
def test_beams(kind):
    model, ids = tiny(kind), tokens(2, 250)
    options = {
        "num_beams": 3,
        "max_new_tokens": 12,
        "return_dict_in_generate": True,
        "output_scores": True,
        "length_penalty": 0.0,
    }
    cache = make_cache(model)
    result = model.generate(ids, past_key_values=cache, **options)
    scores = model(result.sequences).logits[:, 249:-1].log_softmax(-1).gather(-1, result.sequences[:, 250:, None])
    torch.testing.assert_close(result.sequences_scores, scores.sum((1, 2)), atol=0.1, rtol=0)
    assert cache.dense_calls == 0


def test_reorder_then_crop_equals_a_cache_built_from_scratch(backend):
    model, ids, order = tiny(), tokens(3, 260), torch.tensor([1, 1, 0], device=DEVICE)
    moved, fresh = (make_cache(model, "int4", backend=backend) for _ in range(2))
    model(ids[:, :254], past_key_values=moved), model(ids[order, :254], past_key_values=fresh)
    moved.reorder_cache(order)
    model(ids[:, 254:257], past_key_values=moved), model(ids[:, 254:255], past_key_values=fresh)
    moved.crop(torch.tensor(-2)), moved.crop(0)
    assert error(*(in_chunks(model, cache, ids[:, :100], [99, 1]) for cache in (moved, fresh))) < 1e-5


def test_a_prompt_can_be_copied_repeated_and_selected():
    model, ids = tiny(), tokens(1, 210)
    prompt = make_cache(model)
    model(ids[:, :200], past_key_values=prompt)
    cache = copy.deepcopy(prompt)
    cache.batch_repeat_interleave(3)
    cache.batch_select_indices(torch.tensor([0, 2]))
    assert_generates_like_eager(model, cache, ids.repeat(2, 1))
    assert prompt.get_seq_length() == 200
    cache.reset()
    assert_generates_like_eager(model, cache, ids)


def test_a_padded_second_turn():
    model, cache = (model := tiny()), make_cache(model)
    first = assert_generates_like_eager(model, cache, tokens(2, 200))
    ids = torch.cat([first, tokens(2, 30)], 1)
    mask = torch.ones_like(ids)
    mask[1, 208:228] = 0
    assert_generates_like_eager(model, cache, ids, mask)
    assert cache.pools[0].cache.length(cache.pools[0].rows[1]) == 238 + 7 - 20


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_right_padding(kind):
    model, ids = tiny(kind), tokens(2, 233)
    mask = torch.ones_like(ids)
    mask[1, 190:230] = 0
    with pytest.warns(UserWarning, match="inside a sliding window") if kind == "mistral" else warnings.catch_warnings():
        got = in_chunks(model, make_cache(model), ids, [230, 1, 2], mask)
    seen = mask.bool()
    seen[1, 229] = True  # `generate` samples from it
    assert_close(got[seen], model(ids, attention_mask=mask).logits[seen])


def test_layers_on_two_devices_get_a_pool_each(monkeypatch):
    model = tiny()
    assert making.layer_devices(model.get_decoder()) == {0: model.device, 1: model.device}
    if torch.cuda.device_count() > 1:
        accelerate = pytest.importorskip("accelerate")
        places = {
            name: 0 for name in ("lm_head", "model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0")
        }
        model = accelerate.dispatch_model(model, places | {"model.layers.1": 1})
    else:
        monkeypatch.setattr(making, "layer_devices", lambda decoder: {0: "one", 1: "another"})
    cache = make_cache(model, ["int8", ("int8", "int8")])
    assert_generates_like_eager(model, cache, tokens(2, 200))
    assert len(cache.pools) == 2


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("diffllama", {"num_key_value_heads": 2}, "changes its keys or values"),
        ("llama", {"head_dim": 24}, "stay unquantized"),
        ("llama", {"is_causal": False}, "not plainly causal"),
    ],
)
def test_what_the_kernels_cannot_serve_is_right_with_one_warning(kind, changes, message):
    model, ids, sizes = tiny(kind, **changes), tokens(2, 230), [200, 29, 1]
    with pytest.warns(UserWarning, match=message) as caught:
        got = in_chunks(model, make_cache(model), ids, sizes)
    assert sum("kvquant" in str(warning.message) for warning in caught) == 1
    assert_close(got, in_chunks(model, DynamicCache(config=model.config), ids, sizes))


def test_masks_of_the_callers_own():
    model, ids = tiny(), tokens(1, 203)
    hidden = torch.ones_like(ids)
    hidden[:, 20:150] = 0
    for mask in hidden[:, :202], torch.where(hidden[:, None, None, :202].bool(), 0.0, -torch.inf):
        results = []
        for cache in make_cache(model), DynamicCache(config=model.config):
            model(ids[:, :201], past_key_values=cache)
            with warnings.catch_warnings(action="ignore"):
                results.append(model(ids[:, 201:202], attention_mask=mask, past_key_values=cache).logits)
        assert_close(*results)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("minimax", {"num_local_experts": 2, "num_experts_per_tok": 1}, "a cache of its own kind"),
        ("git", {"vision_config": {"num_hidden_layers": 1, "hidden_size": 24}}, "attention cannot be replaced"),
        ("mllama_text_model", {"cross_attention_layers": [1]}, "cross-attention"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_at_once(kind, changes, message):
    config = AutoConfig.for_model(kind, **COMMON | changes)
    model = MllamaForCausalLM(config) if kind == "mllama_text_model" else AutoModelForCausalLM.from_config(config)
    with pytest.raises(NotImplementedError, match=message):
        make_cache(model)


def test_recurrent_gemma_is_refused_at_once_or_served():
    """Newer transformers keeps its recurrent state in the cache, and older in the model."""
    model = tiny("recurrent_gemma", num_hidden_layers=3, lru_width=64)
    if type(DynamicCache(config=model.config).layers[0]).__name__.startswith("Dynamic"):
        with pytest.raises(NotImplementedError, match="state outside the cache"):
            make_cache(model)
    else:
        assert_generates_like_eager(model, make_cache(model), tokens(1, 130))


def test_a_layer_says_why_it_has_no_dense_keys():
    layer = make_cache(tiny()).layers[0]
    for use in lambda: layer.keys[:, :, :1], lambda: setattr(layer, "values", torch.zeros(1)):
        with pytest.raises(AttributeError, match="keeps quantized pages"):
            use()


def test_refusals():
    with pytest.raises(ValueError, match="format must be"):
        make_cache(tiny(), "int3")
    with pytest.raises(TypeError, match="model must be"):
        make_cache("gpt2")
    with pytest.raises(NotImplementedError, match="cannot serve MambaForCausalLM"):
        make_cache(tiny("mamba"))
    model, cache = (model := tiny()), make_cache(model)
    with pytest.raises(RuntimeError, match="the model that make_cache was given"):
        tiny()(tokens(1, 5), past_key_values=cache)
    model(tokens(2, 5), attention_mask=torch.tensor([[0, 1, 1, 1, 1]] * 2, device=DEVICE), past_key_values=cache)
    with pytest.raises(ValueError, match="cache's 2 rows, got 1"):
        model(tokens(1, 1), past_key_values=cache)
    with pytest.raises(ValueError, match="keep masking the earlier padding"):
        model(tokens(2, 1), past_key_values=cache)
    assert cache.get_seq_length() == 5
    with pytest.raises(RuntimeError, match="no gradient"):
        model.requires_grad_(True)(tokens(1, 5), past_key_values=make_cache(model)).logits.sum().backward()


def test_the_model_still_copies_and_compiles_whole():
    model, ids = tiny(), tokens(1, 9)
    make_cache(model)
    twin = copy.deepcopy(model)
    model.lm_head.weight.zero_()
    want = twin(ids).logits
    assert want.any()
    assert_close(torch.compile(twin, fullgraph=True, backend="eager")(ids, use_cache=False).logits, want)
    compiled = torch.compile(twin, backend="eager")
    assert_close(in_chunks(compiled, make_cache(compiled), ids, [8, 1]), want)


def test_the_pool_grows_seldom_and_stays_tight(monkeypatch):
    model, sizes = tiny(num_hidden_layers=4), []
    cache, grow = make_cache(model), PagedQuantCache.grow
    monkeypatch.setattr(PagedQuantCache, "grow", lambda self, **size: (sizes.append(size), grow(self, **size)))
    in_chunks(model, cache, tokens(1, 1500), [1000] + [20] * 25)
    report = cache.memory()
    assert 1 <= len(sizes) <= 4
    assert report.free_bytes < report.allocated_bytes / 8
