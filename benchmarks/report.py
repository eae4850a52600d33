"""The decode benchmark's files: timings, failures, the targets met and missed, and a plot."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import checkout
from grid import QUICK, Case
from peers import PEERS, Candidate

Row = dict[str, Any]
SHAPE = "group", "batch", "context", "q_heads", "kv_heads", "head_dim", "tokens"
IDENTITY = "kernel", "format", *SHAPE
NUMBERS = dict.fromkeys(SHAPE[1:], int) | {"microseconds": float}
# Our format, the peers that it is held against, and how many times as fast it should be on a large shape.
RATIOS = [
    ("int4", "bf16", 3.0),
    ("int4", "int4", 2.0),
    ("int4", "fp8", 1.6),
    ("int8", "bf16", 1.7),
    ("fp8", "bf16", 1.7),
    ("int8", "dynamic 8-bit", 1.0),
    ("fp8", "dynamic 8-bit", 1.0),
]
SHARE_OF_RATIO = {"large": 1.0, "other heads": 0.8, "held out": 0.8}


def describe(device: str, candidate: Candidate, case: Case) -> Row:
    """A ragged batch's context is its mean length."""
    sizes = len(case.lengths), sum(case.lengths) // len(case.lengths), *case.heads
    row = {"device": device, "kernel": candidate.kernel, "format": candidate.format} | dict(
        zip(SHAPE[1:6], sizes, strict=True)
    )
    return row | {"tokens": case.tokens, "group": case.group, "even": case.even, "scales": candidate.scales}


class Time(NamedTuple):
    microseconds: float
    kernel: str = ""


class Target(NamedTuple):
    shape: tuple[Any, ...]
    measure: str
    value: float | None  # if both sides were timed
    relation: str
    bound: float
    peers: str = ""  # the class that it is held against


def _classes(format: str, scales: str) -> list[str]:
    """Those that a peer belongs to."""
    return [format, "dynamic 8-bit"] if scales == "dynamic" and format != "int4" else [format]


def _shape(row: Row) -> tuple[Any, ...]:
    return tuple(row[key] for key in SHAPE)


def _best_times(rows: list[Row]) -> dict[tuple[Any, ...], dict[str, Time]]:
    """For each shape: our time in each format, and the fastest peer's in each class."""
    best: dict[tuple[Any, ...], dict[str, Time]] = defaultdict(dict)
    for row in rows:
        names = [f"our {row['format']}"] if row["kernel"] == "kvquant" else _classes(row["format"], row["scales"])
        times, time = best[_shape(row)], Time(row["microseconds"], row["kernel"])
        times |= {name: min(times.get(name, time), time) for name in names}
    return best


def _ratio(a: Time | None, b: Time | None) -> float | None:
    return a.microseconds / b.microseconds if a and b else None


def _targets(best: dict[tuple[Any, ...], dict[str, Time]], fixed: dict[str, Time]) -> Iterator[Target]:
    unskewed = next((times for shape, times in best.items() if shape[0] == "unskewed"), {})
    for shape, times in best.items():
        group, _, context, *_ = shape
        for name, peers, ratio in RATIOS if group in SHARE_OF_RATIO else ():
            speed, bound = _ratio(times.get(peers), times.get(f"our {name}")), ratio * SHARE_OF_RATIO[group]
            yield Target(shape, f"{name} speed over {peers}", speed, ">=", bound, peers)
        for name in "int4", "int8", "fp8":
            ours, dense = times.get(f"our {name}"), times.get("bf16")
            if group == "batch 1" and context == 1024:
                yield Target(shape, f"{name} microseconds", ours and ours.microseconds, "<=", 10)
            elif group == "batch 1" and context >= 4096:
                yield Target(shape, f"{name} speed over bf16", _ratio(dense, ours), ">=", 1, "bf16")
            elif group == "skewed":
                even = unskewed.get(f"our {name}")
                yield Target(shape, f"{name} time over an even batch's", _ratio(ours, even), "<=", 1.15)
            elif group == "drafts":
                one_token = best.get(("large", *shape[1:-1], 1), {}).get(f"our {name}")
                yield Target(shape, f"{name} time over one token's", _ratio(ours, one_token), "<=", 1.6)
            elif group == "chunk":
                yield Target(shape, f"{name} time over bf16", _ratio(ours, dense), "<=", 1.15, "bf16")
    for name in "int4", "int8", "fp8":
        share = _ratio(fixed.get(f"write {name}"), fixed.get("prompt"))
        yield Target(("write",), f"{name} time over that of the prompt's attention", share, "<=", 0.05)


def _verdict(target: Target, timed: set[tuple[str, str]]) -> str:
    """A target that is met is only partly so while a peer of its class has no timing at all."""
    if target.value is None:
        return "not run"
    if not (target.value >= target.bound if target.relation == ">=" else target.value <= target.bound):
        return "missed"
    rivals = {(x.kernel, x.format) for x in PEERS if target.peers in _classes(x.format, x.scales)}
    return "met" if rivals <= timed else "met, partial"


def _plot(path: Path, device: str, rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    best = {shape: times for shape, times in _best_times(rows).items() if "bf16" in times}
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(best)), layout="constrained")
    axes = figure.subplots()
    for name in "our int4", "our int8", "our fp8", "int4", "int8", "fp8":
        points = [(_ratio(times["bf16"], times[name]), i) for i, times in enumerate(best.values()) if name in times]
        if points:
            ours = name.startswith("our")
            axes.plot(
                *zip(*points, strict=True),
                "o" if ours else "x",
                label=f"kvquant {name[4:]}" if ours else f"best {name} peer",
            )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(best)), ["{}: {} x {}, {}/{} x {}".format(*shape) for shape in best])
    axes.set(title=device, xlabel="speed over the fastest bf16 kernel", xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)


def card_name(device: str) -> str:
    known = re.search(r"\b[A-Z]{1,2}\d{2,3}[A-Z]?\b", device)
    return known[0].lower() if known else re.sub(r"\W+", "-", device).lower()


def _path(folder: Path, device: str, name: str) -> Path:
    return folder / f"{card_name(device)}-{name}.csv"


def _read(folder: Path, device: str, *names: str) -> list[Row]:
    rows = [row for name in names for row in checkout.read_csv(_path(folder, device, name))]
    return [row | {key: kind(row[key]) for key, kind in NUMBERS.items() if key in row} for row in rows]


def _identity(row: Row) -> tuple[Any, ...]:
    return tuple(row[key] for key in IDENTITY)


def write(folder: Path, device: str, rows: list[Row], failures: list[Row], fixed: dict[str, Row]) -> None:
    """Earlier runs' rows stay unless this run has timed them again, since not all peers fit in one environment."""
    rows = checkout.merged(_read(folder, device, "decode", "other"), rows, IDENTITY)
    failures, timed = checkout.merged(_read(folder, device, "failures"), failures, IDENTITY), set(map(_identity, rows))
    plain = [row for row in rows if str(row["even"]) == "True" and row["tokens"] == 1]
    files = {
        "decode": plain,
        "other": [row for row in rows if row not in plain],
        "bandwidth": [{"device": device, "kernel": name} | result for name, result in fixed.items()],
        "failures": [row for row in failures if _identity(row) not in timed],
    }
    for name, table in files.items():
        _path(folder, device, name).unlink(missing_ok=True)
        checkout.write_csv(_path(folder, device, name), table, quiet=True)


def clear(folder: Path, device: str) -> None:
    for name in "decode", "other", "bandwidth", "failures", "targets":
        _path(folder, device, name).unlink(missing_ok=True)


def reasons(folder: Path, device: str) -> dict[str, str]:
    """For each kernel that lacks a timing, the first reason."""
    return {row["kernel"]: row["reason"] for row in reversed(_read(folder, device, "failures"))}


def fixed_times(folder: Path, device: str) -> dict[str, Time]:
    """Those of every run, whatever its shapes: the ceilings, a prompt and chat traffic."""
    return {row["kernel"]: Time(row["microseconds"]) for row in _read(folder, device, "bandwidth")}


def targets(folder: Path, device: str) -> list[Row]:
    """From all that the files hold. The quick run's shapes are listed even if they were not timed."""
    rows = _read(folder, device, "decode", "other")
    best = {_shape(describe(device, PEERS[0], case)): {} for case in QUICK} | _best_times(rows)
    timed = {(row["kernel"], row["format"]) for row in rows}
    return [
        {
            "shape": " ".join(map(str, x.shape)),
            "measure": x.measure,
            "peer": best[x.shape][x.peers].kernel if x.peers and x.value else "",
            "value": round(x.value, 3) if x.value else "",
            "target": f"{x.relation} {x.bound:.3g}",
            "verdict": "not run" if device == "interpreter" else _verdict(x, timed),
        }
        for x in _targets(best, fixed_times(folder, device))
    ]


def summarize(folder: Path, device: str) -> None:
    checkout.write_csv(_path(folder, device, "targets"), targets(folder, device), show=True)
    rows, picture = _read(folder, device, "decode", "other"), _path(folder, device, "decode").with_suffix(".png")
    checkout.available("The plot", lambda: _plot(picture, device, rows))
