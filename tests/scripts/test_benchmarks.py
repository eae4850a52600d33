"""The benchmark scripts, end to end at sizes where their times mean nothing."""

import csv
from importlib.util import find_spec

import pytest
from harness import DEVICE, MODEL, run_python

from kvquant.measure.models import read_text

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, run the benchmarks themselves")


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_decode_reports_missing_peers_and_carries_on(tmp_path):
    run_python(
        "benchmarks/decode.py", "--tiny", "--only", "kvquant|sdpa|flash-attention", "--out", tmp_path, interpret=True
    )
    run_python(
        "benchmarks/decode.py", "--tiny", "--only", "sdpa-flash", "--groups", "large", "--out", tmp_path, interpret=True
    )
    timings, other, failures, targets = (
        rows(tmp_path / f"interpreter-{name}.csv") for name in ("decode", "other", "failures", "targets")
    )
    assert {"device", "kernel", "format", "batch", "context", "q_heads", "kv_heads", "head_dim", "microseconds"} <= set(
        timings[0]
    )
    assert {(row["kernel"], row["format"]) for row in timings} == {
        ("sdpa-flash", "bf16"),
        *(("kvquant", x) for x in ("int4", "int8", "fp8")),
    }
    assert {(row["even"], row["tokens"]) for row in timings} == {("True", "1")}
    assert {row["group"] for row in other} == {"skewed", "drafts", "chunk"}
    assert {"flash-attention-3", "sdpa-cudnn"} <= {row["kernel"] for row in failures}
    assert {row["verdict"] for row in targets} == {"not run"}
    assert (tmp_path / "interpreter-decode.png").exists()


VERDICTS = """
import sys
sys.path.insert(0, "benchmarks")
import grid, report
from pathlib import Path
from peers import PEERS, Candidate

def verdicts(peers):
    ours = report.describe("H100", Candidate("kvquant", "int4", "dynamic", []), grid.QUICK[0]) | {"microseconds": 100}
    theirs = [report.describe("H100", x, grid.QUICK[0]) | {"microseconds": time} for x, time in peers]
    report.write(Path(sys.argv[1]), "H100", [ours, *theirs], [], {})
    first, second, *_ = report.targets(Path(sys.argv[1]), "H100")
    print(first["peer"], first["verdict"], "/", second["verdict"])

dense = [x for x in PEERS if x.format == "bf16"]
verdicts([(dense[0], 400)])
verdicts([(x, 350 + i) for i, x in enumerate(dense[1:])])
verdicts([(dense[2], 290)])
"""

STAGES = """
import sys
sys.path.insert(0, "benchmarks")
import gpu
from pathlib import Path

codes = {"tests": "print('FAILED tests/a.py::test_b'); exit(1)", "timing": "import time; time.sleep(60)"}
stages = [gpu.Stage(name, 3, [sys.executable, "-c", code]) for name, code in codes.items()]
stages.append(gpu.Stage("memcheck", 3, ["a program that is not installed"]))
print(gpu.describe("H100", [gpu.run(stage, Path(sys.argv[1])) for stage in stages], Path(sys.argv[1])))
"""


def test_a_verdict_names_its_peer_and_is_partial_until_all_have_run(tmp_path):
    assert run_python("-c", VERDICTS, tmp_path).splitlines() == [
        "sdpa-flash met, partial / not run",
        "sdpa-cudnn met / not run",
        "flash-attention-3 missed / not run",
    ]


def test_the_gpu_report_survives_stages_that_fail_or_hang(tmp_path):
    text = run_python("-c", STAGES, tmp_path)
    for part in "tests: FAILED", "FAILED tests/a.py::test_b", "timing: out of time", "memcheck: FAILED", "| not run |":
        assert part in text
    assert "| met" not in text


@pytest.mark.slow
def test_one_command_tests_times_and_tunes(tmp_path):
    run_python("benchmarks/gpu.py", "--tiny", "--out", tmp_path, interpret=True)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    for part in "triton 3.", "tests: passed", "timing: passed", "| sdpa-flash |", "chat int4", "| overlap | own 0":
        assert part in text


def test_the_cpu_is_timed_beside_sdpa(tmp_path):
    run_python("benchmarks/cpu.py", "--tiny", "--only", "kvquant|llama", "--out", tmp_path)
    timings = rows(tmp_path / "cpu-decode.csv")
    assert {("sdpa", "bf16", "1"), ("PyTorch", "dense", "1"), ("kvquant", "int4", "1"), ("kvquant", "fp8", "4")} <= {
        (row["kernel"], row["format"], row["tokens"]) for row in timings
    }
    assert all(float(row["microseconds"]) > 0 for row in timings if row["kernel"] != "llama.cpp")


@pytest.mark.slow
def test_the_cpus_peers_are_right_and_another_cpus_rows_stay(tmp_path):
    if not all(map(find_spec, ["onnxruntime", "onnx", "openvino"])):
        pytest.skip("needs the peers")
    command = "benchmarks/cpu.py", "--tiny", "--only", "ONNX|OpenVINO", "--out", tmp_path
    path = tmp_path / "cpu-decode.csv"
    run_python(*command)
    first = rows(path)
    for peer in "ONNX Runtime", "OpenVINO":
        assert len([row for row in first if row["kernel"] == peer]) == 3  # a format that is wrong would be left out
    path.write_text(path.read_text().replace(first[0]["hardware"], "another CPU"))
    run_python(*command)
    assert len(rows(path)) == 2 * len(first)


@pytest.mark.slow
@pytest.mark.model
def test_real_activations(tmp_path):
    (tmp_path / "text").write_text(read_text(None)[:20_000], encoding="utf-8")
    run_python("benchmarks/activations.py", tmp_path / "text", "--models", MODEL, "--tiny", "--out", tmp_path)
    timings = rows(tmp_path / "cpu-activations.csv")
    assert [(row["format"], row["q_heads"], row["kv_heads"]) for row in timings] == [
        (spec, "9", "3") for spec in ("int4", "int8", "fp8")
    ]


def test_throughput_gives_both_caches_the_same_memory(tmp_path):
    run_python("benchmarks/throughput.py", "--tiny", "--gib", 0.001, "--context", 2048, "--out", tmp_path)
    assert [(row["format"], row["batch"]) for row in rows(tmp_path / "cpu-throughput.csv")] == [
        ("bf16", "2"),
        ("int4", "5"),
    ]


@pytest.mark.slow
def test_generate(tmp_path):
    sizes = "--shapes", "1x200", "--layers", 1, "--hidden", 64, "--new-tokens", 3
    run_python("benchmarks/generate.py", *sizes, "--out", tmp_path)
    assert {"kvquant int4", "DynamicCache"} <= {row["cache"] for row in rows(tmp_path / "cpu-generate.csv")}


def test_a_short_soak():
    assert "no page leaked" in run_python("benchmarks/soak.py", "--operations", 20_000)


def test_the_host_benchmarks_run():
    assert " passed" in run_python("-m", "pytest", "-q", "benchmarks", "--benchmark-disable", "-k", "small or 1024")


@pytest.mark.model
@pytest.mark.slow
def test_long_context(tmp_path):
    (tmp_path / "text").write_text(read_text(None)[:20_000], encoding="utf-8")
    options = "--model", MODEL, "--tokens", 1024, "--scored", 70, "--only", "kvquant int8$", "--out", tmp_path
    run_python("benchmarks/long_context.py", tmp_path / "text", *options)
    exact, ours = rows(tmp_path / "long-smollm2-135m-instruct-1024.csv")
    assert 0 == float(exact["kl_millinats"]) < float(ours["kl_millinats"]) < 0.05
    assert float(ours["probability"]) == pytest.approx(float(exact["probability"]), abs=0.01)
