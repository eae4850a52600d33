"""Timing whole steps with cold caches: under CUDA-graph replay on a GPU, and by the clock elsewhere."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

# Those that change which kernel is fastest, by PyTorch's names.
_EXTENSIONS = {
    "avx512_vnni": "VNNI",
    "avx_vnni": "VNNI",
    "avx512_bf16": "bf16",
    "amx_bf16": "AMX",
    "dot": "dot product",
}


class Timing(NamedTuple):
    """Microseconds per call: the median, least and greatest of the samples."""

    median: float
    low: float
    high: float


@dataclass
class Workload:
    """`run` makes `copies` calls, each on data of its own.

    `before` plans a run, and quantizes the pages that the run before has filled. It is timed too.
    """

    run: Callable[[], object]
    copies: int
    bytes_read: int  # by one call
    before: Callable[[], object] = lambda: None  # each run
    rewind: Callable[[], object] = lambda: None  # before each sample
    steps: int = 8  # runs in a sample
    graphed: bool = True  # whether a GPU replays `run` as a graph. Nobody captures a chunk


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def hardware_name(device: torch.device) -> str:
    """What a reader needs to know about where a time was measured."""
    if device.type != "cpu":
        return device_name(device)
    about, threads = torch.cpu.get_capabilities(), torch.get_num_threads()
    name = about.get("cpu_name") or about["architecture"]
    extensions = dict.fromkeys(label for feature, label in _EXTENSIONS.items() if about.get(feature))
    kind = ", ".join([torch.backends.cpu.get_cpu_capability(), *extensions])
    return f"{name} ({kind}), {threads} thread{'s' if threads > 1 else ''}"


def _event_sampler(workload: Workload, steps: int) -> Callable[[], float]:
    run = workload.run
    if workload.graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            workload.run()
        run = graph.replay
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        run()  # keeps the GPU busy while the first timed step is queued
        start.record()
        for _ in range(steps):
            workload.before()
            run()
        end.record()
        end.synchronize()
        return 1e-3 * start.elapsed_time(end)

    return sample


def _clock_sampler(workload: Workload, steps: int) -> Callable[[], float]:
    def sample() -> float:
        seconds = 0.0
        for _ in range(steps):
            start = time.perf_counter()
            workload.before()
            workload.run()
            seconds += time.perf_counter() - start
        return seconds

    return sample


def measure_together(
    workloads: Sequence[Workload], device: torch.device, samples: int = 5, steps: int | None = None
) -> list[Timing]:
    """The workloads take turns, so that a change in the machine's load meets all alike. `steps` replaces their own."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        samplers = []
        for workload in workloads:
            workload.before()
            workload.run()  # compiles
            sampler = _event_sampler if device.type == "cuda" else _clock_sampler
            samplers.append(sampler(workload, steps or workload.steps))
        times: list[list[float]] = [[] for _ in workloads]
        for _ in range(samples):
            for workload, sample, found in zip(workloads, samplers, times, strict=True):
                workload.rewind()
                found.append(1e6 * sample() / (steps or workload.steps) / workload.copies)
    return [Timing(statistics.median(found), min(found), max(found)) for found in times]


def measure(workload: Workload, device: torch.device, steps: int | None = None, samples: int = 5) -> Timing:
    """Each sample is the mean of the workload's runs, or of `steps` runs."""
    return measure_together([workload], device, samples, steps)[0]
