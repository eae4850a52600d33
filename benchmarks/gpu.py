"""Test, time and tune kvquant on a GPU in under ten minutes, from an uninstalled checkout, and write out/report.md.

python benchmarks/gpu.py [--sanitize]
TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny     # proves the script on a CPU; its times mean nothing
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import checkout
import report
import torch

import kvquant

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS = ["tests/cache/test_cuda.py", "tests/cache/test_memory.py", "tests/kernels", "tests/ops"]
# Every kernel and every kind of step, without the tests that are large on purpose.
SANITIZED = "(ragged_decode or share_a_step or options or past_the_table) and triton and not (int8 or fp8)"
GRACE = 5  # seconds in which a stage that is out of time may sum up
NOT_RUN = {  # the other targets, and the scripts that time them
    "other head shapes": "decode.py",
    "tokens per second of the example decoder": "throughput.py",
    "generate at 16k": "generate.py",
    "tokens per second in vLLM": "serving.py",
}


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str]
    env: tuple[tuple[str, str], ...] = ()


class Outcome(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float
    output: str


def run(stage: Stage, folder: Path) -> Outcome:
    """At the deadline it gets Ctrl-C. Whatever it has started is then killed with it."""
    start, log = time.monotonic(), folder / f"{stage.name}.log"
    print(f"== {stage.name}, for at most {stage.seconds:.0f} s, into {log}", flush=True)
    with log.open("wb") as file:
        where = {"cwd": checkout.ROOT, "env": os.environ | dict(stage.env), "start_new_session": True}
        try:
            process = subprocess.Popen(stage.command, stdout=file, stderr=file, **where)
        except OSError as error:
            return Outcome(stage, "FAILED", 0, str(error))
    try:
        verdict = "FAILED" if process.wait(stage.seconds) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "out of time"
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return Outcome(stage, verdict, time.monotonic() - start, log.read_text(encoding="utf-8", errors="replace"))


def stages(folder: Path, tiny: bool) -> list[Stage]:
    decode = [sys.executable, "benchmarks/decode.py", f"--out={folder}"]
    tune = [sys.executable, "-m", "kvquant", "tune", "--format=int4", "--json"]
    if tiny:
        config = folder / "config.json"
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 32}
        config.write_text(json.dumps({"model_type": "llama", "intermediate_size": 32, "vocab_size": 32} | sizes))
        return [
            Stage("tests", 600, [*PYTEST, "tests/ops/test_plan.py"]),
            Stage("timing", 600, [*decode, "--tiny", "--only=kvquant:int4|sdpa-flash", "--groups=large"]),
            Stage("tuning", 600, [*tune, str(config)], (("XDG_CACHE_HOME", str(folder)),)),
        ]
    chosen = "not reference and not test_compiling"
    return [
        Stage("tests", 200, [*PYTEST, f"-n{checkout.gpu_processes()}", *TESTS, "-k", chosen]),
        Stage("timing", 220, [*decode, "--quick", "--seconds=200"]),
        Stage("tuning", 150, tune),
    ]


def sanitizers() -> Iterator[Stage]:
    """Kernels are named so as to leave PyTorch's own out. `initcheck` must see those write, so it takes them all."""
    only_ours = ["--kernel-name", "regex=^(decode|merge|prefill|widen|write|write_pages)$"]
    for tool in "memcheck", "racecheck", "initcheck":
        options = [f"--tool={tool}", "--error-exitcode=1", *([] if tool == "initcheck" else only_ours)]
        env = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), ("KVQUANT_TEST_UNFILLED", str(int(tool == "initcheck")))
        yield Stage(tool, 1200, ["compute-sanitizer", *options, *PYTEST, "tests/kernels", "-k", SANITIZED], env)


def _table(rows: list[dict[str, Any]]) -> list[str]:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return ["| " + " | ".join(map(str, cells)) + " |" for cells in lines]


def _what_failed(outcome: Outcome) -> list[str]:
    """pytest's own summary, or else the last lines."""
    lines = outcome.output.strip().splitlines()
    named = [line for line in lines if re.match("(FAILED|ERROR) ", line)]
    shown = [*named[:20], lines[-1]] if named else lines[-4:]
    return ["", *(f"      {line[:200]}" for line in shown), ""]


def _kept_settings(outcome: Outcome) -> list[dict[str, Any]]:
    (layer,) = json.JSONDecoder().raw_decode(outcome.output[outcome.output.index('{\n  "card"') :])[0]["layers"]
    default = {trial["field"]: trial["microseconds"] for trial in reversed(layer["trials"])}
    return [
        {
            "setting": trial["field"],
            "kept": ", ".join(f"{name} {number}" for name, number in trial["setting"].items()),
            "µs": round(trial["microseconds"], 1),
            "the default's µs": default[trial["field"]] and round(default[trial["field"]], 1),
        }
        for trial in layer["trials"]
        if trial["kept"]
    ]


def describe(device: str, outcomes: list[Outcome], folder: Path) -> str:
    versions = {"kvquant": kvquant.__version__, "Python": platform.python_version(), "CUDA": torch.version.cuda}
    versions |= {name: metadata.version(name) for name in ("torch", "triton")}
    lines = [f"# kvquant on {device}", "", ", ".join(f"{name} {version}" for name, version in versions.items()), ""]
    for outcome in outcomes:
        lines.append(f"- {outcome.stage.name}: {outcome.verdict} after {outcome.seconds:.0f} s")
        lines += _what_failed(outcome) if outcome.verdict != "passed" else []
    lines += ["", "## Targets", "", *_table(report.targets(folder, device)), ""]
    lines += [f"- {name}: {x.microseconds:,.1f} µs" for name, x in report.fixed_times(folder, device).items()]
    lines += [f"- Not run: {target}, by `benchmarks/{script}`" for target, script in NOT_RUN.items()]
    lines += [f"- {name} was not timed everywhere: {reason}" for name, reason in report.reasons(folder, device).items()]
    for outcome in outcomes:
        if (outcome.stage.name, outcome.verdict) == ("tuning", "passed"):
            lines += ["", "## Tuning INT4", "", *_table(_kept_settings(outcome))]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sanitize", action="store_true", help="also run compute-sanitizer, for some minutes more")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, default=checkout.ROOT / "out")
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.tiny):
        parser.error("there is no CUDA device. --tiny runs the script in Triton's interpreter")

    folder, device = args.out.resolve(), checkout.card()
    folder.mkdir(parents=True, exist_ok=True)
    report.clear(folder, device)
    outcomes = [run(stage, folder) for stage in [*stages(folder, args.tiny), *(sanitizers() if args.sanitize else ())]]
    text = describe(device, outcomes, folder)
    (folder / "report.md").write_text(text, encoding="utf-8")
    print(f"\n{text}\nThe report is {folder / 'report.md'}")
    raise SystemExit(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    main()
