"""These tests start the real vLLM in processes of their own, on a CPU. `.ci/vllm` installs it and runs them."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from harness import ROOT

RIG = Path(__file__).parent / "rig"


@pytest.fixture(scope="session")
def vllm_env(tmp_path_factory):
    """The environment in which vLLM finds the rig's platform, and speaks to nothing but 127.0.0.1."""
    try:
        metadata.version("vllm")
    except metadata.PackageNotFoundError:
        pytest.skip("needs vLLM: run .ci/vllm")
    folder = tmp_path_factory.mktemp("plugin")
    info = folder / "rig-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: rig\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nrig = on_cpu:platform\n")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (folder, RIG, ROOT, ROOT / "tests"))),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


@pytest.fixture
def engine(vllm_env, tmp_path):
    def run(model, rounds=(None,), new_tokens=10, triton=False, graphs=False, **arguments):
        job = {"model": model, "arguments": arguments, "rounds": rounds, "new_tokens": new_tokens, "triton": triton}
        command = [sys.executable, RIG / "engine.py", json.dumps(job | {"graphs": graphs, "folder": str(tmp_path)})]
        result = subprocess.run(command, env=vllm_env, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert "FOUND " in result.stdout, result.stdout[-6000:] + result.stderr[-6000:]
        return json.loads(result.stdout.split("FOUND ")[1].splitlines()[0]) | {"log": result.stdout + result.stderr}

    return run
