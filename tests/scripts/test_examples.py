"""The examples, run as users run them, and real keys and values through the kernels."""

import re
import socket

import pytest
import torch
from harness import DEVICE, MODEL, ROOT, add, checked_step, error, make_cache, run_python

from kvquant import PagedQuantCache


@pytest.fixture(scope="module")
def llama():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        import generate
        import llama

    model, tokenizer = llama.load(device="cpu")
    return llama.Runner, model, llama.chat_tokens(tokenizer, generate.PROMPTS[0])


@pytest.mark.model
def test_the_decoder_is_the_checkpoints_model(llama):
    from transformers import AutoModelForCausalLM

    runner, model, prompt = llama
    cache = PagedQuantCache(**model.cache_arguments(), max_tokens=512)
    seq, runner = cache.add_sequence(), runner(model, cache)
    runner.step({seq: prompt[:-1]})
    want = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(
        torch.tensor([prompt]), logits_to_keep=1
    ).logits[0]
    assert error(runner.step({seq: prompt[-1:]}), want.detach()) < 0.01


@pytest.mark.model
def test_real_keys_and_values_through_the_triton_kernels(llama):
    runner, model, prompt = llama
    cache, seen = PagedQuantCache(**model.cache_arguments(), max_tokens=512), []
    runner = runner(model, cache)
    for block in model.blocks:
        block.attend = lambda *inputs, layer=block.attend: (seen.append(inputs), layer(*inputs))[1]
    runner.step({cache.add_sequence(): prompt})
    for fmt, layer, dtype in (
        ("int4", 0, torch.bfloat16),
        ("int4", 14, torch.float32),
        ("int8", 22, torch.float16),
        ("fp8", 29, torch.float16),
    ):
        q, k, v = (x.to(DEVICE, dtype) for x in seen[layer])
        cache = make_cache("triton", fmt, heads=3, dtype=dtype)
        seq = add(cache, k[:-20], v[:-20])
        for rows in slice(-20, -1), slice(-1, None):
            checked_step(cache, {seq: len(q[rows])}, q[rows], k[rows], v[rows])


@pytest.mark.model
@pytest.mark.slow
def test_generate_answers_from_past_300_tokens_in_every_format():
    sections = run_python("examples/generate.py", "--new-tokens", 24).split("== ")[1:]
    assert [section.split(",")[0] for section in sections] == ["int8", "fp8", "int4"]
    for section in sections:
        length, answer = re.search(r"\[(\d+) tokens\] (.*)", section).groups()
        assert int(length) > 300
        assert "1871" in answer


@pytest.mark.model
@pytest.mark.slow
def test_pausing_does_not_change_what_the_server_answers():
    options = "examples/serve.py", "--requests", 3, "--batch", 3, "--new-tokens", 40, "--format", "exact"
    (tight, summary), (roomy, roomy_summary) = (run_python(*options, "--pool", n).split("\n\n") for n in (256, 2048))
    assert re.search(r"tokens/s .* [1-9]\d* pauses\n.* MiB, against", summary)
    assert re.search(r" [1-9]\d* tokens reused, 0 pauses", roomy_summary)
    assert tight == roomy or DEVICE == "cuda"  # bf16 products on a GPU vary with the batch


def test_two_ranks_agree_with_one(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    assert run_python(*launcher, "tests/ranks.py").count("agrees") == 6
