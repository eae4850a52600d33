"""The measuring code, and a short run of the quality protocol on a real model."""

import pytest
import torch
from harness import DEVICE, MODEL, ROOT
from tiny_models import tiny, tokens

from kvquant.measure import models
from kvquant.measure.passkey import retrieve
from kvquant.measure.quality import CONTROL, compare, kvquant_caches


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_aligned_steps_measure_what_single_tokens_do(kind):
    model, windows = tiny(kind), tokens(5, 230)
    caches = kvquant_caches(model, [CONTROL, "int4"], by_layer=True)
    (control, fast), (_, stepwise) = (compare(model, windows, caches, first=140, stepwise=x) for x in (False, True))
    assert (control.kl, control.top1, control.perplexity_ratio) == (0, 1, 1)
    assert fast.kl > 3 * fast.kl_error > 0
    assert fast.kl == pytest.approx(stepwise.kl, rel=0.01)
    assert fast.layer_errors == pytest.approx(stepwise.layer_errors, rel=0.01)


def test_layer_errors_point_at_the_narrow_layer():
    from kvquant.hf import make_cache
    from kvquant.measure.quality import LayerErrors

    def make():
        cache = make_cache(model, ["int8", "int4"])
        cache.observer = LayerErrors(model.config)
        return cache

    model = tiny()
    (result,) = compare(model, tokens(1, 300), {"mixed": make})
    assert result.layer_errors[1] > 4 * result.layer_errors[0] > 0


def test_text_as_editors_save_it(tmp_path):
    path = tmp_path / "text"
    path.write_text("café\nau lait\n", encoding="utf-8-sig", newline="\r\n")
    assert models.read_text(path) == "café\nau lait\n"
    for encoding in "cp1252", "utf-16", "utf-16-le":
        path.write_text("café" if encoding == "cp1252" else "cafe", encoding=encoding)
        with pytest.raises(ValueError, match="save it as UTF-8"):
            models.read_text(path)


@pytest.fixture(scope="module")
def smol():
    return models.load_model(MODEL, torch.device(DEVICE), torch.float32)


@pytest.mark.model
def test_the_short_protocol(smol, monkeypatch):
    """The full protocol's limits, on one window of other text."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from emulations import SCHEMES, emulated_cache

    model, tokenizer = smol
    windows = models.text_windows(tokenizer, models.read_text(None), 1, 640)
    caches = kvquant_caches(model, ["int4", "fp8", "int8"]) | {
        "peer": lambda: emulated_cache(30, SCHEMES["Hadamard + q4_0"], False)
    }
    kl = {result.name: 1e3 * result.kl for result in compare(model, windows, caches)}
    assert 0 < kl["int8"] <= 0.007 < kl["fp8"] <= 0.3 < kl["int4"] <= min(1.8, kl["peer"] / 4)


@pytest.mark.model
def test_pass_keys_are_found_unless_the_cache_loses_them(smol):
    from transformers import DynamicCache

    class Forgetful(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values * (values.shape[2] < 100), *args, **kwargs)

    model, tokenizer = smol
    found = retrieve(model, tokenizer, kvquant_caches(model, ["int4"]) | {"forgetful": Forgetful}, 320, 1)
    assert (set(found["int4"].values()), set(found["forgetful"].values())) == ({1}, {0})
