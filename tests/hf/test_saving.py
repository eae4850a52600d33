"""A prompt's cache on disk."""

from pathlib import Path

import pytest
import torch
from harness import DEVICE, run_python, same
from tiny_models import tiny, tokens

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
    return model, (torch.arange(73, device=DEVICE) ** 2 % 95 + 2)[None]


def test_a_file_of_version_1_opens_whole():
    """It holds 70 tokens at INT8, and transformers 5.17 wrote it. Its one page is not yet read."""
    model, ids = without_chance()
    cache = load_cache(model, Path(__file__).with_name("version-1.safetensors"))
    assert cache.get_seq_length() == 70
    torch.testing.assert_close(
        model(ids[:, 70:], past_key_values=cache).logits, model(ids).logits[:, 70:], atol=1e-4, rtol=1e-4
    )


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
