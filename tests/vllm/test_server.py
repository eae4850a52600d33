"""`vllm serve` on 127.0.0.1, with real requests."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from harness import MODEL, ROOT

pytestmark = [pytest.mark.vllm, pytest.mark.model]

STORY = "Marta keeps the lighthouse on Gull Island. Her dog is called Biscuit. Her boat is painted yellow. "
STORY += " ".join(f"On day {day} she cleaned the lamp and watched the sea." for day in range(1, 9))
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def server(vllm_env, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--attention-backend", "KVQUANT_INT4"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--enable-prompt-tokens-details"]
    command += ["--kv-cache-memory-bytes", str(1 << 26), "--max-model-len", "1024", "--max-num-seqs", "2"]
    log, deadline = tmp_path / "log", time.monotonic() + 600
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=vllm_env, cwd=tmp_path, stdout=file, stderr=file, start_new_session=True
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(1)
        assert "kvquant stores the KV cache as int4" in log.read_text()
        yield f"http://127.0.0.1:{port}/v1/chat/completions"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(url, question):
    messages = [{"role": "user", "content": f"{STORY}\n\n{question}"}]
    body = json.dumps({"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 12}).encode()
    with LOCAL.open(urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=300) as response:
        answer = json.load(response)
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_smollm2_answers_from_a_cached_prefix(server):
    first, cached = ask(server, "What colour is Marta's boat?")
    assert ("yellow" in first.lower(), cached) == (True, 0), first
    second, cached = ask(server, "What is the name of Marta's dog?")
    assert ("Biscuit" in second, cached) == (True, 128), second


def test_the_benchmark_runs_and_leaves_out_what_does_not_start(vllm_env, tmp_path):
    """On a CPU, none of vLLM's own caches does."""
    engine = json.dumps(
        {"enforce_eager": True, "max_num_seqs": 2, "hf_overrides": {"num_hidden_layers": 8}, "load_format": "dummy"}
    )
    command = [
        sys.executable,
        ROOT / "benchmarks/serving.py",
        MODEL,
        "--only",
        "nvfp4|kvquant int4",
        "--engine",
        engine,
    ]
    command += [
        "--chat",
        "--context",
        "100",
        "--new-tokens",
        "3",
        "--requests",
        "2",
        "--cache-gib",
        "0.0625",
        "--out",
        tmp_path,
    ]
    result = subprocess.run(command, env=vllm_env, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert "nvfp4 is left out" in result.stdout, result.stdout[-6000:] + result.stderr[-6000:]
    (row,) = csv.DictReader((tmp_path / "cpu-serving.csv").read_text().splitlines())
    assert row["cache"] == "kvquant int4"
    assert min(float(row[name]) for name in ("capacity_tokens", "tokens_per_second", "ms_per_token")) > 0
