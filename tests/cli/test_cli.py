"""The commands."""

import json
import os
import re
import sys
from unittest import mock

import pytest
from harness import DEVICE, MODEL, run_python
from model_configs import DEEPSEEK, LLAMA_70B

from kvquant import dense_bytes
from kvquant.cli import plots
from kvquant.cli.app import main
from kvquant.kernels import backends
from kvquant.measure import models, workloads

SHAPE = "--layers", 80, "--kv-heads", 8, "--head-dim", 128


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(workloads, "ROTATED_BYTES", 1 << 20)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["kvquant", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        captured = capsys.readouterr()
        assert stopped.value.code == code, captured.err
        return captured.err if code else captured.out

    return run


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """A random model with the real tokenizer, in a folder whose name looks like markup."""
    from tiny_models import tiny
    from transformers import AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("models") / "[bold] $x^$", AutoTokenizer.from_pretrained(MODEL)
    tiny(vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_estimate_from_a_shape_imports_nothing_heavy():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "numba", "numpy", "transformers"]))
sys.argv = {["kvquant", "estimate", *map(str, SHAPE), "--context", "4k", "--batch", "8"]}
from kvquant.cli import plots
from kvquant.cli.app import main
main()
"""
    assert "10,737,418,240" in run_python("-c", script)


def test_estimate_as_json_and_plot(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    options = (
        "--context",
        "128K",
        "--gpu",
        "h100-80gb",
        "--weight-bits",
        4,
        "--params",
        "70B",
        "--plot",
        tmp_path / "plot.png",
    )
    report = json.loads(run("estimate", tmp_path, *options, "--json"))
    assert (report["dense_bytes"], report["weight_bytes"]) == (40 << 30, 35 * 10**9)
    assert [report["fit"][name]["fits"] for name in ("16-bit", "int8", "int4")] == [False, True, True]
    assert report["levers"]["MHA, 64 KV heads"]["16-bit"] == 320 << 30
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_estimate_says_what_it_cannot_store(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK))
    out = run("estimate", tmp_path, "--tp", 8, "--gpu", "141GB")
    assert "70,272" in out
    assert "cannot store latent attention" in out
    assert "int4" not in out


def test_the_json_keeps_its_keys(run):
    report = json.loads(run("estimate", *SHAPE, "--params", "70B", "--gpu", "b200", "--tp", 16, "--json"))
    assert set(report) == {
        *("model", "layers", "context", "batch", "tp", "formula_bytes", "dense_bytes", "bytes", "bytes_per_token"),
        *("savings", "parameters", "weight_bytes", "gpu", "fit", "prefill_peak_bytes", "contexts", "levers", "notes"),
        *("state_bytes", "max_context", "weight_source"),
    }
    assert report["weight_source"] == "70,000,000,000 parameters at 16 bits"
    assert report["dense_bytes"] == report["levers"]["MQA, 1 KV head"]["16-bit"] == 32_768 * 80 * 512


def test_the_plot_names_its_subject_and_is_scaled_to_the_card(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK | {"max_position_embeddings": 8192}))
    options = "--params", "8B", "--gpu", "h100", "--tp", 8, "--context", "4k", "--batch", 64, "--json"
    report = json.loads(run("estimate", tmp_path, *options))
    figure = plots.memory_figure(report)
    assert figure.get_suptitle().endswith(f"{tmp_path.name}\nh100, tp 8, batch 64")
    labels = figure.axes[0].get_legend_handles_labels()[1]
    assert labels == ["16-bit", "weights", "usable on the card", "beyond the model's context"]
    assert 1 < figure.axes[0].get_ylim()[1] * 2**30 / report["gpu"]["usable_bytes"] < 2.5


def test_a_name_cannot_steer_the_terminal(run, tmp_path):
    folder = tmp_path / "a\x1b[2Jb\x9b"
    folder.mkdir()
    refusal = run("estimate", folder, code=1)
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    for text in refusal, run("estimate", folder, "--params", "1B"):
        assert r"a\x1b[2Jb\x9b" in text
        assert "\x1b" not in text


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
def test_text_from_a_pipe_is_held_to_the_limit(run, monkeypatch):
    monkeypatch.setattr(models, "MAX_TEXT_BYTES", 100)
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as pipe:
        pipe.write(b"a" * 101)  # and it stays open, so a read to its end would never return
        refusal = run("quality", MODEL, "--text", f"/dev/fd/{reading}", code=1)
    assert "--text must have at most 100 bytes" in refusal


def test_the_help_explains_k_and_m(run):
    assert "k is 1,024 and M is 1,048,576" in " ".join(run("estimate", "--help").split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("estimate", *SHAPE, "--context", "-5"), "--context must be a positive whole number"),
        (("estimate", *SHAPE[:4]), "--head-dim is missing"),
        (("estimate", *SHAPE, "--gpu", "a100"), "--gpu must be one of"),
        (("estimate", *SHAPE, "--weight-bits", "nan"), "--weight-bits must be"),
        (("estimate", *SHAPE, "--plot", "plot.txt"), "--plot must end in"),
        (("estimate", "missing/config.json"), "does not exist"),
        (("estimate", "README.md"), "not valid JSON"),
        (("estimate", *SHAPE, "--tp", "3"), "one of 1, 2, 4, 8, got 3"),
        (("bench", "--device", "meta"), "--device must be one that this torch can compute on"),
        (("quality", MODEL, "--device", "xla"), "--device must be one that this torch can compute on"),
        (("tune", "--device", "meta"), "--device must be one that this torch can compute on"),
        (("bench", "--format", "int2"), "format must be one of"),
        (("bench", "--synthetic", "--context", "8M", "--batch", "4k"), "must fit"),
        (("bench", "--backend", "numba"), "backend must be 'triton', 'cpu' or 'reference', got 'numba'"),
        (("quality", MODEL, "--backend", "fast"), "backend must be"),
        (("quality", MODEL, "--text", "missing.txt"), "missing.txt"),
        (("quality", MODEL, "--tokens", "10"), "--tokens must be from 192"),
        (("quality", MODEL, "--dtype", "int8"), "--dtype must be float32, bfloat16 or float16, got 'int8'"),
        (("quality", MODEL, "--bits", "nan"), "--bits must be above 4 and at most 16, got nan"),
        (("quality", MODEL, "--format", '["int4",'), "put the list in quotes"),
        (("quality", MODEL, "--format", '["int4", "int2"]'), "format must be one of"),
        (("tune", "--tp", "5"), "so it must be one of 1, 2, 4, 8, 16, 32, got 5"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    (line,) = run(*arguments, code=1).strip().splitlines()[-1:]
    assert line.startswith("kvquant: ")
    assert message in line


def test_bench_on_synthetic_data(run):
    report = json.loads(run("bench", "--synthetic", "--context", 512, "--batch", 1, "--format", "int4", "--json"))
    ours, dense = report["results"]
    assert report["backend"] == ("triton" if DEVICE == "cuda" else "cpu")
    assert ours["dense_bytes"] == dense_bytes(32, 8, 128, 512)
    assert ours["bytes"] == 32 * 8 * (8 * 9216 + 73_728) + 8 * 4
    assert dense["gaussian_error"] < 0.01 < ours["gaussian_error"] < 0.15
    assert ours["microseconds"] > 0
    assert report["verdict"][0].startswith("Choose int4")


def test_bench_runs_the_back_end_that_it_is_given(run, monkeypatch):
    monkeypatch.setattr(backends, "load", mock.Mock(wraps=backends.load))
    out = run("bench", "--synthetic", "--context", 512, "--batch", 1, "--format", "int8", "--backend", "reference")
    assert "with the PyTorch reference" in out
    assert {call.args for call in backends.load.call_args_list} == {("reference",)}


@pytest.mark.model
def test_bench_on_a_model(run, small_model):
    out = run("bench", small_model, "--context", 256, "--batch", 2, "--format", "fp8,int8/int4")
    for expected in str(small_model), "KL", "dense formula", "int8/int4", "microseconds", "plain bf16", "Choose ":
        assert expected in out


@pytest.mark.model
def test_quality(run, small_model, tmp_path):
    options = "quality", small_model, "--tokens", 256, "--windows", 2, "--format", "int4"
    control, ours = json.loads(run(*options, "--json", "--plot", tmp_path / "plot.svg"))["results"]
    assert (control["kl"], control["top1"]) == (0, 1)
    assert ours["kl"] > 0
    assert (len(ours["layer_errors"]), len(ours["passkey"])) == (2, 4)
    assert "<svg" in (tmp_path / "plot.svg").read_text()
    assert re.search(
        "reference back end.*Pass keys found.* of 4.*(Choose|Avoid) int4",
        run(*options, "--backend", "reference"),
        re.DOTALL,
    )
    assert "at most the model's 2,048 positions" in run("quality", small_model, "--tokens", "4k", code=1)


@pytest.mark.model
def test_quality_finds_a_list_within_its_bits_and_takes_it_back(run, small_model):
    options = "quality", small_model, "--tokens", 256, "--windows", 1, "--trials", 0
    printed = run(*options, "--bits", 5.9).splitlines()[-1]
    assert sorted(json.loads(printed)) in (["int4", "int4/int8"], ["int4", "int8/int4"])
    as_typed = [printed, printed.replace('"', ""), printed.replace('"', "\u201d").replace("]", ", ]").upper()]
    report = json.loads(run(*options, *(x for text in as_typed for x in ("--format", text)), "--json"))
    assert [x["format"] for x in report["results"][1:]] == [json.loads(printed)] * 3
    assert {x["page_bits"] for x in report["results"]} == {16, 5.875}
    assert "one entry for each of 2 layers, got 1" in run(*options, "--format", "[int4]", code=1)
    assert "at least this model's 4.875 at INT4, got 4.5" in run(*options, "--bits", 4.5, code=1)


@pytest.mark.model
def test_quality_counts_the_same_bits_in_any_dtype(run, small_model):
    options = "quality", small_model, "--tokens", 256, "--windows", 1, "--trials", 0, "--format", "int4", "--json"
    wide, narrow = (json.loads(run(*options, "--dtype", name)) for name in ("float32", "bf16"))
    assert (wide["dtype"], narrow["dtype"]) == ("float32", "bfloat16")
    for report in wide, narrow:
        bits = [x["bits_per_element"] for x in report["results"]]
        assert bits == pytest.approx([16, 4.875 + 16 * 144 / 256], abs=0.01)
        errors = report["results"][1]["layer_errors"]
        assert [errors[str(layer)] for layer in report["ranked_layers"]] == sorted(errors.values(), reverse=True)
