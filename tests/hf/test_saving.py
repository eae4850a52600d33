"""A prompt's cache on disk."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
from harness import DEVICE, error, run_python, same
from safetensors.torch import load_file
from tiny_models import tiny, tiny_with_vision, tokens

from kvquant import PagedQuantCache
from kvquant.hf import load_cache, make_cache, save_cache


@pytest.mark.filterwarnings("ignore:kvquant")
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma4_text", {}),
        ("llama4_text", {}),
        ("qwen3_5_text", {}),
        ("falcon_h1", {}),
        ("llama", {}),
        ("gemma4_text", {"global_head_dim": 24}),
    ],
)
def test_a_padded_batch_comes_back_bit_for_bit(kind, changes, tmp_path):
    model, ids, path = tiny(kind, **changes), tokens(2, 330), tmp_path / "prompt.safetensors"
    mask = (torch.arange(330, device=DEVICE) >= torch.tensor([[0], [17]], device=DEVICE)).long()
    cache = make_cache(model, ["int4", "exact"] * (model.config.num_hidden_layers // 2))
    model(ids[:, :300], attention_mask=mask[:, :300], past_key_values=cache)
    if kind == "llama":
        cache.crop(-150)
    start = int(cache.get_seq_length())  # a recurrent layer may give a tensor that goes on counting
    save_cache(model, cache, path)
    results = [
        [
            model(ids[:, start + i : start + i + 1], attention_mask=mask[:, : start + i + 1], past_key_values=x).logits
            for i in range(2)
        ]
        for x in (cache, load_cache(model, path), load_cache(model, path, max_cache_len=400))
    ]
    assert same(results[0], results[1])
    torch.testing.assert_close(results[0], results[2], atol=1e-4, rtol=1e-4)


def without_chance():
    """A hybrid model and its tokens, which are the same with every release of torch."""
    model = tiny("qwen3_5_text")
    for weight in model.parameters():
        weight.copy_((torch.arange(weight.numel()) ** 2 * 37 % 101 - 50).view(weight.shape) / 256)
    return model, (torch.arange(143, device=DEVICE) ** 2 % 95 + 2)[None]


@pytest.mark.parametrize(("name", "length"), [("version-1", 70), ("version-1-pages", 140), ("version-2", 140)])
def test_a_file_of_each_version_opens_whole(name, length):
    """transformers 5.17 wrote them, at INT8. The steps go on until they read the first page."""
    (model, ids), path = without_chance(), Path(__file__).with_name(f"{name}.safetensors")
    cache, fresh = load_cache(model, path), make_cache(model)
    assert cache.get_seq_length() == length
    model(ids[:, :length], past_key_values=fresh)
    for x in cache, fresh:
        model(ids[:, length:142], past_key_values=x)
    assert error(*(torch.stack(x.pools[0].paged.layers[0].read(x.pools[0].rows[0])) for x in (cache, fresh))) < 0.01
    assert error(model(ids[:, 142:], past_key_values=cache).logits, model(ids).logits[:, 142:]) < 3e-4


def test_a_file_has_fields_of_our_own(tmp_path):
    model = tiny("qwen3_5_text")
    save_cache(model, filled(model), tmp_path / "x")
    assert {name for name in load_file(tmp_path / "x") if "state." in name} == {"state.0.conv.0", "state.0.recurrent.0"}


def test_deep_crops_go_on_as_before_the_file(tmp_path):
    """It keeps the room for drafts, and the tokens of a reopened page."""
    model, ids = tiny("mistral"), tokens(1, 900)
    cache = make_cache(model, "int4")
    cache.activate_past_recording()
    model(ids[:, :600], past_key_values=cache)
    cache.crop(-200)
    model(ids[:, 400:600], past_key_values=cache)
    save_cache(model, cache, tmp_path / "x")
    results = []
    for x in cache, load_cache(model, tmp_path / "x"):
        model(ids[:, 600:], past_key_values=x)
        x.crop(400)
        results.append(model(ids[:, 400:401], past_key_values=x).logits)
    assert same(*results)


def filled(model, inner=None):
    cache = make_cache(inner or model)
    (inner or model)(tokens(1, 100), past_key_values=cache)
    return cache


def test_a_model_that_would_make_other_keys_is_refused(tmp_path):
    model, path = tiny(), tmp_path / "x"
    save_cache(model.model, filled(model, model.model), path)
    assert load_cache(tiny(), path).get_seq_length() == 100
    tuned, swapped, unread = tiny(), tiny(), tiny()
    tuned.model.layers[0].self_attn.k_proj.weight.mul_(1.001)
    swapped.model.layers = swapped.model.layers[::-1]
    unread.model.layers[0].mlp.to("meta")
    yarn = tiny(rope_parameters={"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4})
    for other, message in (
        (tuned, "k_proj.weight differs"),
        (swapped, "differs"),
        (unread, "not be read"),
        (yarn, "yarn"),
    ):
        with pytest.raises(ValueError, match=message):
            load_cache(other, path)
    with pytest.raises(ValueError, match="got another model's"):
        save_cache(tuned, filled(model), path)


def test_an_adapter_counts_while_it_is_active(tmp_path):
    peft = pytest.importorskip("peft")
    base, lora = tiny(), {"r": 2, "target_modules": ["k_proj"], "init_lora_weights": False}
    save_cache(base, filled(base), tmp_path / "base")
    model = peft.get_peft_model(tiny(), peft.LoraConfig(**lora))
    save_cache(model, filled(model), tmp_path / "adapted")
    model.add_adapter("other", peft.LoraConfig(**lora))

    def opens(model):
        for name in "base", "adapted":
            with contextlib.suppress(ValueError):
                yield load_cache(model, tmp_path / name) and name

    assert (list(opens(base)), list(opens(model))) == (["base"], ["adapted"])
    with model.disable_adapter():
        assert list(opens(model)) == ["base"]
    model.set_adapter("other")
    assert not list(opens(model))


def test_offloaded_weights_are_compared(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, other = tiny(), tiny()
    save_cache(model, filled(model), tmp_path / "x")
    other.model.layers[0].mlp.up_proj.weight.mul_(2)
    for x in model, other:
        accelerate.cpu_offload(x.model.layers[0].mlp, execution_device=DEVICE)
    assert load_cache(model, tmp_path / "x").get_seq_length() == 100
    with pytest.raises(ValueError, match="differs"):
        load_cache(other, tmp_path / "x")


def test_the_positions_after_an_image_follow_the_cache(tmp_path):
    """Qwen2-VL keeps their offset in the model, where the next prompt replaces it."""
    model, cache = (model := tiny_with_vision()), make_cache(model)
    ids = torch.cat([tokens(1, 5) % 90, torch.tensor([[94] + [95] * 16 + [96]], device=DEVICE), tokens(1, 9) % 90], 1)
    image = {
        "pixel_values": torch.randn(64, 24, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 8, 8]], device=DEVICE),
    }
    model(ids[:, :-2], mm_token_type_ids=(ids[:, :-2] == 95).int(), past_key_values=cache, **image)
    want = model(ids[:, -2:], past_key_values=copy.deepcopy(cache)).logits
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(ids, past_key_values=copy.deepcopy(cache), **options).logits
    model.generate(ids[:, :5], max_new_tokens=1)
    save_cache(model, cache, tmp_path / "x")
    assert same(model(ids[:, -2:], past_key_values=cache).logits, want)
    for fresh in tiny_with_vision(), model:
        assert same(fresh(ids[:, -2:], past_key_values=load_cache(fresh, tmp_path / "x")).logits, want)
    fresh = tiny_with_vision()
    assert same(fresh.generate(ids, past_key_values=load_cache(fresh, tmp_path / "x"), **options).logits, generated)


def test_another_process_goes_on_from_it(tmp_path):
    model, ids = tiny(), tokens(1, 200)
    cache = make_cache(model, "int4")
    model(ids[:, :-1], past_key_values=cache)
    save_cache(model, cache, tmp_path / "prompt")
    script = f"""
import sys; sys.path.insert(0, "tests")
import torch, tiny_models, kvquant.hf
model = tiny_models.tiny()
cache = kvquant.hf.load_cache(model, {str(tmp_path / "prompt")!r})
ids = torch.tensor({ids.tolist()}, device=model.device)
print(model.generate(ids, past_key_values=cache, max_new_tokens=9)[0].tolist())
"""
    assert run_python("-c", script).strip() == str(
        model.generate(ids, past_key_values=cache, max_new_tokens=9)[0].tolist()
    )


def test_what_is_refused(tmp_path):
    model, path = tiny(), tmp_path / "prompt"
    cache = make_cache(model)
    with pytest.raises(ValueError, match="got an empty one"):
        save_cache(model, cache, path)
    model(tokens(1, 100), past_key_values=cache)
    save_cache(model, cache, path)
    with pytest.raises(ValueError, match="model with model_type 'qwen2', got 'llama'"):
        load_cache(tiny("qwen2"), path)
    tuned = tiny()
    tuned.model.layers[1].mlp.up_proj.weight.mul_(1.001)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight differs"):
        load_cache(tuned, path)
    with pytest.raises(ValueError, match="max_cache_len=99 positions, got 100"):
        load_cache(model, path, max_cache_len=99)
    with pytest.raises(ValueError, match="must be a sequence saved by kvquant"):
        PagedQuantCache(2, 1, 32, max_tokens=200).load(path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        load_cache(model, path)
