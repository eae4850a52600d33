"""Check and time kvquant beside its peers, and update the result files and a plot.

python benchmarks/decode.py [--quick] [--only 'kvquant|sdpa'] [--groups 'large|drafts']
TRITON_INTERPRET=1 python benchmarks/decode.py --tiny     # proves the harness on a CPU; its times mean nothing
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import time
from collections import Counter
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import chat
import checkout
import grid
import report
import torch
from peers import PEERS, Candidate
from torch.nn.functional import scaled_dot_product_attention

from kvquant import PagedQuantCache, ops
from kvquant.measure.timing import Workload, measure
from kvquant.measure.workloads import Problem, kvquant_step
from kvquant.ops.devices import parse_device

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
    timing = (
        measure(workload, device, samples=3) if device.type == "cuda" else measure(workload, device, steps=1, samples=1)
    )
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
    if not results:
        kind = next((x for x in (ImportError, NotImplementedError) if isinstance(failure, x)), RuntimeError)
        raise kind(checkout.first_line(failure))  # a peer's own exception may not survive pickling
    return min(results, key=lambda result: result["microseconds"])


def time_ceilings(prompt: int) -> dict[str, dict[str, float]]:
    """A plain read and copy, a first prompt's attention, and its writing in each format. Bytes count in and out."""
    problem = problem_of(grid.even("write", 1, prompt, grid.MAIN if prompt > grid.K else grid.TINY[0].heads))
    x = torch.randn(prompt * 16 * grid.K, device=problem.device)
    y = torch.empty_like(x)
    reads = (_measure(Workload(read, 1, x.nbytes)) for read in (x.sum, x.amax))
    results = {
        "read": min(reads, key=lambda result: result["microseconds"]),
        "copy": _measure(Workload(lambda: y.copy_(x), 1, 2 * x.nbytes)),
    }
    q, (k, v) = problem.inputs[0].expand(prompt, -1, -1).contiguous(), problem.context
    dense = [x.transpose(0, 1)[None] for x in (q, k, v)]
    attend = partial(scaled_dot_product_attention, *dense, is_causal=True, enable_gqa=True)
    results["prompt"] = _measure(Workload(attend, 1, 2 * q.nbytes + problem.dense_bytes, steps=2))
    for name in FORMATS:
        cache = PagedQuantCache(1, problem.kv_heads, problem.head_dim, name, max_tokens=prompt, backend="triton")
        cache.begin_step({cache.add_sequence(): prompt})
        storage, plan = cache.layers[0].storage, cache.layers[0].plan
        write = partial(ops.store, k, v, storage, plan, q=q, backend="triton")
        results[f"write {name}"] = _measure(Workload(write, 1, problem.dense_bytes + storage.pages.nbytes))
    return results


def time_chat(tiny: bool) -> dict[str, dict[str, float]]:
    """A layer's share of a step of many short prompts, which includes the host's time."""
    lengths = chat.prompt_lengths(*((5, 30) if tiny else (chat.PROMPTS, chat.LONGEST)))
    problem = Problem(tuple(lengths), *(grid.TINY[0].heads if tiny else grid.MAIN), parse_device(None))
    ours, dense, error = chat.steps(problem, "int4", 1 if tiny else chat.LAYERS)
    if not error <= grid.PEER_LIMITS["bf16"]:
        raise RuntimeError(f"its error is {error:.3f}")
    return {"chat int4": _measure(ours), "chat padded sdpa": _measure(dense)}


def _compile(index: int, setting: int, case: grid.Case, cold: bool) -> None:
    """A failure shows again, and is reported, when the candidate is timed."""
    with suppress(Exception):
        workload, _ = CANDIDATES[index].settings[setting](
            Problem(case.lengths, *case.heads, parse_device(None), case.tokens, cold)
        )
        workload.before()
        workload.run()
    workload = None
    torch.cuda.empty_cache()


def compile_ahead(chosen: list[int], cases: list[grid.Case], seconds: float) -> None:
    """Kernels take longer to compile than to time, FlashInfer's up to a minute, so many processes share that.

    kvquant's page writer compiles for each number of layers, so it gets all the copies that it is timed on.
    """
    compiled = [i for i in chosen if not CANDIDATES[i].kernel.startswith(("sdpa", "flash-attention"))]
    jobs = [
        (i, setting, case, CANDIDATES[i] in OURS)
        for case in cases
        for i in compiled
        for setting in range(len(CANDIDATES[i].settings))
    ]
    with multiprocessing.get_context("spawn").Pool(checkout.gpu_processes()) as pool:
        pool.starmap_async(_compile, jobs, 1).wait(seconds)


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
    parser.add_argument("--quick", action="store_true", help="eight shapes, stopping after --seconds")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", default="", help="a regular expression for kernel:format, such as kvquant:int4")
    parser.add_argument("--groups", default="", help="a regular expression for the groups of shapes in grid.py")
    parser.add_argument("--compile-only", action="store_true", help="compile the kernels for a later run")
    parser.add_argument("--seconds", type=float, help="start no timing after this long, compiles included (quick: 300)")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.tiny):
        parser.error("there is no CUDA device. --tiny runs the harness in Triton's interpreter")
    out = args.out or (checkout.ROOT / "out" if args.tiny else checkout.RESULTS)
    cases = grid.TINY if args.tiny else grid.QUICK if args.quick else grid.FULL
    cases = [case for case in cases if re.search(args.groups, case.group)]
    device = checkout.card()
    chosen = [i for i, x in enumerate(CANDIDATES) if re.search(args.only, f"{x.kernel}:{x.format}")]

    seconds = args.seconds or (300 if args.quick else float("inf"))
    deadline = time.monotonic() + seconds
    if not args.tiny:
        compile_ahead(chosen, cases, min(TIMEOUT, seconds / 2))
    if args.compile_only:
        return
    worker, rows, failures, fixed, faults = Worker(), [], [], {}, []
    for function, argument in (time_ceilings, 128 if args.tiny else 32 * grid.K), (time_chat, args.tiny):
        try:
            fixed |= worker.call(function, argument)
        except Exception as error:
            faults.append(f"{function.__name__} failed. {checkout.first_line(error)}")
    print(*(f"{name}: {result['microseconds']} us" for name, result in fixed.items()), sep="\n", flush=True)
    read = fixed.get("read", {}).get("gb_per_second")
    for case in cases:
        for index in list(chosen):
            row = report.describe(device, CANDIDATES[index], case)
            try:
                if time.monotonic() > deadline:
                    raise NotImplementedError("the run was out of time")
                row |= worker.call(time_candidate, index, case)
                rows.append(row | {"share_of_read": read and round(row["gb_per_second"] / read, 3)})
            except (RuntimeError, ImportError, multiprocessing.TimeoutError) as error:
                failures.append(row | {"reason": str(error) or "timed out"})
                if isinstance(error, ImportError):
                    chosen.remove(index)
            print(*list(row.values())[1:8], row.get("microseconds") or failures[-1]["reason"], flush=True)
        report.write(out, device, rows, failures, fixed)
    worker.pool.terminate()
    report.summarize(out, device)
    lacking = Counter(row["reason"] for row in failures if row["kernel"] == "kvquant")
    faults += [f"kvquant lacks {count} timings: {reason}" for reason, count in lacking.items()]
    raise SystemExit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
