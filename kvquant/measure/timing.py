"""Timing whole steps: under CUDA-graph replay with a cold L2 on a GPU, and by the clock elsewhere."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvquant.format.layout import PAGE

ROTATED_BYTES = 512 << 20  # ten times an H100's L2, and enough work per replay for the host to stay ahead
MAX_COPIES = 1024


class Timing(NamedTuple):
    """Microseconds per call: the median, least and greatest of the samples."""

    median: float
    low: float
    high: float


@dataclass
class Workload:
    """`run` makes `copies` calls, each on data of its own. Host planning in `before` and `rewind` is not timed."""

    run: Callable[[], object]
    copies: int
    bytes_read: int  # by one call
    before: Callable[[], object] = lambda: None  # each run
    rewind: Callable[[], object] = lambda: None  # after each sample


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def copies_for(size: int, device: torch.device) -> int:
    return min(MAX_COPIES, -(-ROTATED_BYTES // size)) if device.type == "cuda" else 1


def _graph_sampler(workload: Workload, steps: int) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload.run()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(steps)]

    def sample() -> float:
        graph.replay()  # keeps the GPU busy while the first timed replay is queued
        for start, end in events:
            workload.before()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return 1e-3 * sum(start.elapsed_time(end) for start, end in events)

    return sample


def _clock_sampler(workload: Workload, steps: int) -> Callable[[], float]:
    def sample() -> float:
        seconds = 0.0
        for _ in range(steps):
            workload.before()
            start = time.perf_counter()
            workload.run()
            seconds += time.perf_counter() - start
        return seconds

    return sample


def measure(workload: Workload, device: torch.device, steps: int = PAGE, samples: int = 5) -> Timing:
    """Each sample is the mean of `steps` runs. With 64 of them, every sequence fills one page, as it would in use."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        workload.before()
        workload.run()  # compiles
        sample = (_graph_sampler if device.type == "cuda" else _clock_sampler)(workload, steps)
        times = []
        for _ in range(samples):
            workload.rewind()
            times.append(1e6 * sample() / steps / workload.copies)
    return Timing(statistics.median(times), min(times), max(times))
