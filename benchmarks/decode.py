"""Check and time kvquant beside its peers, and write the result files and a plot.

python benchmarks/decode.py [--quick] [--only 'kvquant|sdpa']
TRITON_INTERPRET=1 python benchmarks/decode.py --tiny     # proves the harness on a CPU; its times mean nothing
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import checkout
import grid
import report
import torch
from peers import PEERS, Candidate

from kvquant import PagedQuantCache, ops
from kvquant.measure.timing import Workload, measure
from kvquant.measure.workloads import Problem, kvquant_step
from kvquant.ops.storage import parse_device

FORMATS = "int4", "int8", "fp8"
OURS = [
    Candidate("kvquant", name, "dynamic", [partial(kvquant_step, format=name, backend="triton")]) for name in FORMATS
]
CANDIDATES = OURS + PEERS
TIMEOUT = 300  # seconds for one kernel on one shape, compiles included


@lru_cache(maxsize=1)
def problem_of(case: grid.Case) -> Problem:
    return Problem(case.lengths, *case.heads, parse_device(None), case.tokens, cold=torch.cuda.is_available())


def _measure(workload: Workload) -> dict[str, float]:
    device = parse_device(None)
    timing = measure(workload, device) if device.type == "cuda" else measure(workload, device, steps=1, samples=1)
    times = {"microseconds": timing.median, "fastest": timing.low, "slowest": timing.high}
    return {name: round(value, 2) for name, value in times.items()} | {
        "gb_per_second": float(f"{workload.bytes_read / timing.median / 1e3:.4g}")
    }


def time_candidate(index: int, case: grid.Case) -> dict[str, float]:
    """The candidate's fastest setting among those that give the right result."""
    candidate, results, failure = CANDIDATES[index], [], None
    limit = (grid.OUR_LIMITS if candidate in OURS else grid.PEER_LIMITS)[candidate.format]
    for build in candidate.settings:
        try:
            workload, error = build(problem_of(case))
            if not error <= limit:
                raise ArithmeticError(f"its error is {error:.3f}, above {limit}")
            results.append(_measure(workload) | {"error": round(error, 5)})
        except Exception as caught:
            failure = failure if isinstance(caught, NotImplementedError) and failure else caught
        workload = None
        torch.cuda.empty_cache()
    if not results:
        kind = next((x for x in (ImportError, NotImplementedError) if isinstance(failure, x)), RuntimeError)
        raise kind(checkout.first_line(failure))  # a peer's own exception may not survive pickling
    return min(results, key=lambda result: result["microseconds"])


def time_ceilings(prompt: int) -> dict[str, dict[str, float]]:
    """A plain read and copy, and writing a prompt in each format. Copies and writes count bytes in and out."""
    problem = problem_of(grid.even("write", 1, prompt, grid.MAIN if prompt > grid.K else grid.TINY[0].heads))
    x = torch.randn(prompt * 8 * grid.K, device=problem.device)
    y = torch.empty_like(x)
    reads = (_measure(Workload(read, 1, x.nbytes)) for read in (x.sum, x.amax))
    results = {
        "read": min(reads, key=lambda result: result["microseconds"]),
        "copy": _measure(Workload(lambda: y.copy_(x), 1, 2 * x.nbytes)),
    }
    inputs = [problem.context.clone() for _ in range(problem.copies(problem.dense_bytes))]
    for name in FORMATS:
        cache = PagedQuantCache(
            len(inputs), problem.kv_heads, problem.head_dim, name, max_tokens=prompt, backend="triton"
        )
        cache.begin_step({cache.add_sequence(): prompt})
        calls = [
            partial(ops.store, *both, layer.storage, layer.plan, backend="triton")
            for both, layer in zip(inputs, cache.layers, strict=True)
        ]
        moved = problem.dense_bytes + cache.layers[0].storage.pages.nbytes
        results[f"write {name}"] = _measure(Workload(lambda calls=calls: [call() for call in calls], len(calls), moved))
    return results


def prebuild(indices: list[int]) -> None:
    """FlashInfer takes about a minute to compile each variant, so they are built side by side."""
    problem = problem_of(grid.even("build", 2, 512))
    with ThreadPoolExecutor(8) as threads:
        for build in (build for index in indices for build in CANDIDATES[index].settings):
            threads.submit(build, problem)  # a failure shows again, and is reported, when the candidate is timed


class Worker:
    """A process for the kernels. One that crashes, hangs or spoils the CUDA context is replaced."""

    def __init__(self) -> None:
        self.pool = multiprocessing.get_context("spawn").Pool(1)

    def call(self, function: Any, *arguments: Any) -> Any:
        try:
            return self.pool.apply_async(function, arguments).get(TIMEOUT)
        except (RuntimeError, multiprocessing.TimeoutError) as error:
            if isinstance(error, multiprocessing.TimeoutError) or re.search("CUDA|Accelerator|capture", str(error)):
                self.pool.terminate()
                self.__init__()
            raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="six shapes, stopping after --seconds")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", default="", help="a regular expression for the kernels to run")
    parser.add_argument("--seconds", type=float, help="start no timing after this long (quick: 240)")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.tiny):
        parser.error("there is no CUDA device. --tiny runs the harness in Triton's interpreter")
    out = args.out or (checkout.ROOT / "out" if args.tiny else checkout.RESULTS)
    cases = grid.TINY if args.tiny else grid.QUICK if args.quick else grid.FULL
    deadline = time.monotonic() + (args.seconds or (240 if args.quick else float("inf")))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "interpreter"
    chosen = [i for i, candidate in enumerate(CANDIDATES) if re.search(args.only, candidate.kernel)]

    worker = Worker()
    slow_builds = [i for i in chosen if CANDIDATES[i].kernel.startswith("flashinfer") and not args.tiny]
    if slow_builds:
        builder = Worker()
        checkout.available("Building FlashInfer ahead", lambda: builder.call(prebuild, slow_builds))
        builder.pool.terminate()
    ceilings = worker.call(time_ceilings, 128 if args.tiny else 32 * grid.K)
    rows, failures = [], []
    for case in cases:
        for index in list(chosen):
            row = report.describe(device, CANDIDATES[index], case)
            try:
                if time.monotonic() > deadline:
                    raise NotImplementedError("the run was out of time")
                row |= worker.call(time_candidate, index, case)
                rows.append(row | {"share_of_read": round(row["gb_per_second"] / ceilings["read"]["gb_per_second"], 3)})
            except (RuntimeError, ImportError, multiprocessing.TimeoutError) as error:
                failures.append(row | {"reason": str(error) or "timed out"})
                if isinstance(error, ImportError):
                    chosen.remove(index)
            print(*list(row.values())[1:8], row.get("microseconds") or failures[-1]["reason"], flush=True)
    worker.pool.terminate()
    report.write(out, device, rows, failures, ceilings)
    if wrong := [row for row in failures if row["kernel"] == "kvquant" and "out of time" not in row["reason"]]:
        raise SystemExit(f"kvquant failed on {len(wrong)} shapes")


if __name__ == "__main__":
    main()
