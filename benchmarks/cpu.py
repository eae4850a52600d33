"""Time a decode step on a CPU beside its peers, all on the same threads, and write cpu-decode.csv.

python benchmarks/cpu.py [--only 'kvquant|sdpa'] [--groups 'large|short'] [--tiny]
"""

from __future__ import annotations

import argparse
import re
from functools import partial
from pathlib import Path
from typing import Any

import checkout
import grid
import llama_cpp_peer
import torch

from kvquant.measure.timing import Timing, Workload, hardware_name, measure_together
from kvquant.measure.workloads import Problem, attend_densely, fastest_sdpa_step, kvquant_step

IDENTITY = "kernel", "format", "batch", "context", "q_heads", "kv_heads", "head_dim", "tokens"
CPU = torch.device("cpu")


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


def sdpa_step(problem: Problem) -> tuple[Workload, float]:
    workload, error, _ = fastest_sdpa_step(problem)
    return workload, error


def time_case(case: grid.Case, builders: dict[tuple[str, str], Any], tiny: bool) -> dict[tuple[str, str], Any]:
    """Each kernel's timing and error. A wrong kernel ends the run."""
    problem = Problem(
        case.lengths, *case.heads, CPU, case.tokens, cold=not tiny and case.group != "chunk"
    )  # it is bound by arithmetic
    built = {}
    for (kernel, format), build in builders.items():
        if kernel == "QuantizedCache" and case.group not in ("large", "short"):
            continue
        built[kernel, format] = _, error = build(problem)
        limit = (grid.OUR_LIMITS if kernel == "kvquant" else grid.PEER_LIMITS)[format]
        if not error <= limit:
            raise SystemExit(f"{kernel} {format} is wrong on {case.heads}: its error is {error:.3f}, above {limit}")
    steps = 1 if case.group == "chunk" else None
    timings = measure_together([workload for workload, _ in built.values()], CPU, 1 if tiny else 3, steps)
    return {name: (timing, error) for (name, (_, error)), timing in zip(built.items(), timings, strict=True)}


def describe(
    case: grid.Case, name: tuple[str, str], timing: Timing, error: float | None, dense: float
) -> dict[str, Any]:
    return {
        "hardware": hardware_name(CPU),
        "torch": torch.__version__.split("+")[0],
        "group": case.group,
        "batch": len(case.lengths),
        "context": case.lengths[0],
        **dict(zip(("q_heads", "kv_heads", "head_dim"), case.heads, strict=True)),
        "tokens": case.tokens,
        "kernel": name[0],
        "format": name[1],
        "microseconds": round(timing.median, 1),
        "fastest": round(timing.low, 1),
        "slowest": round(timing.high, 1),
        "speed_against_sdpa": round(dense / timing.median, 3),
        "error": "" if error is None else round(error, 5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the kernels to run beside SDPA")
    parser.add_argument("--groups", default="", help="a regular expression for the groups of shapes")
    parser.add_argument("--tiny", action="store_true", help="prove the script on shapes whose times mean nothing")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    builders: dict[tuple[str, str], Any] = {("sdpa", "bf16"): sdpa_step}
    if re.search(args.only, "kvquant"):
        builders |= {("kvquant", name): partial(kvquant_step, format=name, backend="cpu") for name in grid.OUR_LIMITS}
    probe = Problem((256,), *grid.MAIN, CPU)
    if re.search(args.only, "QuantizedCache") and checkout.available(
        "QuantizedCache", lambda: quantized_cache_step(probe)
    ):
        builders["QuantizedCache", "int4"] = quantized_cache_step
    with_llama_cpp = re.search(args.only, "llama.cpp") and checkout.available("llama.cpp", llama_cpp_peer.require)

    rows = []
    for case in grid.CPU_TINY if args.tiny else grid.CPU:
        if not re.search(args.groups, case.group):
            continue
        results = time_case(case, builders, args.tiny)
        if with_llama_cpp and case.group == "large" and case.lengths[0] <= llama_cpp_peer.LONGEST:
            for name in llama_cpp_peer.FORMATS:
                results["llama.cpp", name] = llama_cpp_peer.time_attention(case, name), None
        dense = results["sdpa", "bf16"][0].median
        rows += [describe(case, name, timing, error, dense) for name, (timing, error) in results.items()]
        ratios = (f"{' '.join(name)} {dense / timing.median:.2f}x" for name, (timing, _) in results.items())
        print(f"{len(case.lengths)} x {case.lengths[0]}, {case.heads}, {dense:,.0f} us:", ", ".join(ratios), flush=True)
        path = args.out / "cpu-decode.csv"
        checkout.write_csv(path, checkout.merged(checkout.read_csv(path), rows, IDENTITY), quiet=True)


if __name__ == "__main__":
    main()
