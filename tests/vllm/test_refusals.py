"""What cannot be served stops vLLM at start-up, and the plugin leaves any other vLLM alone."""

import json
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
from harness import ROOT

import kvquant.vllm as plugin


@pytest.mark.vllm
def test_each_refusal_says_what_to_do(vllm_env, tmp_path):
    command = [sys.executable, ROOT / "tests/vllm/rig/refused.py", tmp_path]
    result = subprocess.run(command, env=vllm_env, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert "FOUND " in result.stdout, result.stdout[-6000:] + result.stderr[-6000:]
    found = json.loads(result.stdout.split("FOUND ")[1].splitlines()[0])
    ways_on = {
        "dtype": "--kv-cache-dtype bfloat16",
        "blocks": "drop --block-size",
        "hits": "drop --prefix-match-unit",
        "head_dim": "a head_dim of 24: use another",
        "encoder": "encoder_only attention: use another",
        "drafts": "2 steps in flight: lower num_speculative_tokens to 14",
        "loader": "--load-format safetensors, which never calls",
        "twice": "twice in a pass: use another",
        "twice, unknown": "twice in a pass: use another",
        "one kind": "drop --disable-hybrid-kv-cache-manager",
    }
    for case, way_on in ways_on.items():
        assert way_on in found[case]
    assert len(found["features"]) > 10
    assert [name for name, reasons in found["features"].items() if len(reasons) != 1] == []
    assert (found["served"], len(found["unknown"])) == ([], 1)
    assert "use_news, which it does not know" in found["unknown"][0]
    assert found["graphs"] == "UNIFORM_BATCH"


@pytest.mark.parametrize(
    ("release", "platform", "message"),
    [("0.9.2", "vllm.platforms.cuda", "need vLLM 0.36, got 0.9.2"), ("0.36.0", "vllm.platforms.cpu", "NVIDIA GPU")],
)
def test_only_a_command_that_asks_for_kvquant_is_stopped(release, platform, message, monkeypatch):
    platforms = ModuleType("vllm.platforms")
    platforms.current_platform = SimpleNamespace(get_attn_backend_cls=SimpleNamespace(__module__=platform))
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends", None)  # as in a release that lacks it
    monkeypatch.setattr(plugin, "version", lambda name: release)
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model"])
    plugin.register()
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", "--attention-backend=kvquant_int4"])
    with pytest.raises(ImportError, match=message):
        plugin.register()
