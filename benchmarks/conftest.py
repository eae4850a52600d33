"""`pytest benchmarks` keeps each call's median time in the results folder."""

from __future__ import annotations

from typing import Any

import checkout
import torch

from kvquant.measure.timing import hardware_name


def pytest_sessionfinish(session: Any) -> None:
    hardware, path = hardware_name(torch.device("cpu")), checkout.RESULTS / "cpu-host.csv"
    timed = [x for x in session.config._benchmarksession.benchmarks if x.stats.data]
    rows = [
        {"hardware": hardware, "call": x.name.removeprefix("test_"), "microseconds": round(1e6 * x.stats.median, 1)}
        for x in timed
    ]
    if rows:
        checkout.write_csv(path, checkout.merged(checkout.read_csv(path), rows, ["hardware", "call"]), quiet=True)
