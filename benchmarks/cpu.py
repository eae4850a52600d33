"""Time a decode step on a CPU beside its peers, all on the same threads, and write cpu-decode.csv.

python benchmarks/cpu.py [--only 'kvquant|OpenVINO'] [--groups 'large|short'] [--tiny]

Peers that are not installed are left out: pip install onnxruntime onnx openvino optimum-quanto
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import checkout
import grid
import llama_cpp_peer
import onnxruntime_peer
import openvino_peer
import torch

from kvquant.kernels.cpu import dots
from kvquant.measure.baseline import fastest_dense_step
from kvquant.measure.timing import Timing, Workload, hardware_name, measure, measure_together
from kvquant.measure.workloads import Problem, attend_densely, fastest_sdpa_step, kvquant_step

# A run replaces only the rows that it times, so each kind of CPU and of products keeps its own.
IDENTITY = "hardware", "products", "kernel", "format", "batch", "context", "q_heads", "kv_heads", "head_dim", "tokens"
CPU = torch.device("cpu")
SDPA, DENSE = ("sdpa", "bf16"), ("PyTorch", "dense")
PAUSE = 0.3  # seconds, after which the last library's threads have stopped spinning

Name = tuple[str, str]  # a kernel and a format
Build = Callable[[Problem], tuple[Workload, float]]


class Result(NamedTuple):
    timing: Timing
    error: float | None = None
    setting: str = ""


def quantized_cache_step(problem: Problem) -> tuple[Workload, float]:
    """transformers' 4-bit cache under the fastest SDPA, without the step in 128 that quantizes everything anew."""
    from transformers.cache_utils import QuantoQuantizedLayer

    layer = QuantoQuantizedLayer(nbits=4, residual_length=1024)
    past = problem.context[:, :-1].transpose(1, 2)[:, None].expand(-1, len(problem.lengths), -1, -1, -1)
    layer.update(*past)
    q, k, v = (x[:, :, None] for x in problem.inputs)

    def step() -> torch.Tensor:
        return attend_densely(q, *layer.update(k, v), "heads as padded rows")

    return Workload(step, 1, problem.dense_bytes * 9 // 32, steps=1), problem.error(step())


PEERS: dict[str, dict[str, dict[str, Build]]] = {  # by kernel, format and setting
    "ONNX Runtime": onnxruntime_peer.SETTINGS,
    "OpenVINO": openvino_peer.SETTINGS,
    "QuantizedCache": {"int4": {"": quantized_cache_step}},
}


def after_a_pause(workload: Workload) -> Workload:
    """Each library has threads of its own. Those of the last must sleep, and this one's must be awake."""

    def rewind() -> None:
        time.sleep(PAUSE)
        workload.before()
        workload.run()
        workload.rewind()

    return replace(workload, rewind=rewind)


def fastest_setting(problem: Problem, name: Name, settings: dict[str, Build]) -> tuple[Workload, float, str] | None:
    """A setting that fails or is wrong is reported, and does not count."""
    best, least, limit = None, float("inf"), grid.PEER_LIMITS.get(name[1], grid.PEER_LIMITS["bf16"])
    for setting, build in settings.items():
        try:
            workload, error = build(problem)
            if not error <= limit:
                raise ValueError(f"its error is {error:.3f}, above {limit}")
        except Exception as failure:
            print(f"{' '.join(name)} {setting} is left out. {checkout.first_line(failure)}")
            continue
        if (microseconds := measure(workload, CPU, steps=1, samples=3).low) < least:
            best, least = (workload, error, setting), microseconds
    return best


def time_case(case: grid.Case, formats: list[str], peers: list[str], tiny: bool) -> dict[Name, Result]:
    """If kvquant is wrong, the run ends. ONNX Runtime and OpenVINO are set up for one token a step."""
    chunk = case.group == "chunk"  # it is bound by arithmetic
    problem = Problem(case.lengths, *case.heads, CPU, case.tokens, cold=not (tiny or chunk))
    built = {SDPA: fastest_sdpa_step(problem)}
    built[DENSE] = fastest_dense_step(problem, built[SDPA])
    for format in formats:
        workload, error = kvquant_step(problem, format, "cpu")
        if not error <= grid.OUR_LIMITS[format]:
            raise SystemExit(f"kvquant {format} is wrong on {case.heads}: its error is {error:.3f}")
        built["kvquant", format] = workload, error, ""
    for peer in peers if case.tokens == 1 else ():
        for format, settings in PEERS[peer].items():
            wanted = peer != "QuantizedCache" or case.group in ("large", "short")
            if wanted and (best := fastest_setting(problem, (peer, format), settings)):
                built[peer, format] = best
    workloads = [after_a_pause(workload) if peers and not tiny else workload for workload, _, _ in built.values()]
    timings = measure_together(workloads, CPU, 1 if tiny else 3, 1 if chunk else None)
    return {name: Result(timing, *built[name][1:]) for name, timing in zip(built, timings, strict=True)}


def describe(case: grid.Case, name: Name, results: dict[Name, Result]) -> dict[str, Any]:
    timing, error, setting = results[name]
    sdpa, dense = results[SDPA].timing.median, results[DENSE].timing.median
    fastest_peer = min(result.timing.median for (kernel, _), result in results.items() if kernel != "kvquant")
    return {
        "hardware": hardware_name(CPU),
        "products": dots.FORM_NAME,
        "torch": torch.__version__.split("+")[0],
        "group": case.group,
        "batch": len(case.lengths),
        "context": case.lengths[0],
        **dict(zip(("q_heads", "kv_heads", "head_dim"), case.heads, strict=True)),
        "tokens": case.tokens,
        "kernel": name[0],
        "format": name[1],
        "setting": setting,
        "microseconds": round(timing.median, 1),
        "fastest": round(timing.low, 1),
        "slowest": round(timing.high, 1),
        "speed_against_sdpa": round(sdpa / timing.median, 3),
        "speed_against_dense": round(min(sdpa, dense) / timing.median, 3),
        "speed_against_fastest_peer": round(fastest_peer / timing.median, 3),
        "error": "" if error is None else round(error, 5),
    }


def is_installed(peer: str) -> bool:
    """It tries a quantized cache, since a peer may have no bf16 one for this CPU."""
    build, *_ = (PEERS[peer].get("int8") or PEERS[peer]["int4"]).values()
    return checkout.available(peer, partial(build, Problem((256,), *grid.MAIN, CPU, cold=False)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the kernels to run beside PyTorch's")
    parser.add_argument("--groups", default="", help="a regular expression for the groups of shapes")
    parser.add_argument("--tiny", action="store_true", help="prove the script on shapes whose times mean nothing")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    formats = list(grid.OUR_LIMITS) if re.search(args.only, "kvquant") else []
    peers = [peer for peer in PEERS if re.search(args.only, peer) and is_installed(peer)]
    with_llama_cpp = re.search(args.only, "llama.cpp") and checkout.available("llama.cpp", llama_cpp_peer.require)

    for case in grid.CPU_TINY if args.tiny else grid.CPU:
        if not re.search(args.groups, case.group):
            continue
        results = time_case(case, formats, peers, args.tiny)
        if with_llama_cpp and case.group == "large" and case.lengths[0] <= llama_cpp_peer.LONGEST:
            for name in llama_cpp_peer.FORMATS:
                results["llama.cpp", name] = Result(llama_cpp_peer.time_attention(case, name))
        rows = [describe(case, name, results) for name in results]
        ratios = ", ".join(f"{row['kernel']} {row['format']} {row['speed_against_sdpa']:.2f}x" for row in rows[1:])
        print(
            f"{len(case.lengths)} x {case.lengths[0]}, {case.heads}, SDPA {rows[0]['microseconds']:,.0f} us: {ratios}"
        )
        path = args.out / "cpu-decode.csv"
        checkout.write_csv(path, checkout.merged(checkout.read_csv(path), rows, IDENTITY), quiet=True)


if __name__ == "__main__":
    main()
