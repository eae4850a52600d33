"""The decode benchmark's files: timings, failures, the targets met and missed, and a plot."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import checkout
from grid import Case
from peers import Candidate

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


def _best_times(rows: list[Row]) -> dict[tuple[Any, ...], dict[str, float]]:
    """For each shape: our time in each format, and the fastest peer's in each class."""
    best: dict[tuple[Any, ...], dict[str, float]] = defaultdict(dict)
    for row in rows:
        names = [f"our {row['format']}"] if row["kernel"] == "kvquant" else [row["format"]]
        if row["kernel"] != "kvquant" and row["scales"] == "dynamic" and row["format"] != "int4":
            names.append("dynamic 8-bit")
        times = best[tuple(row[key] for key in SHAPE)]
        times |= {name: min(times.get(name, row["microseconds"]), row["microseconds"]) for name in names}
    return best


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _targets(rows: list[Row], ceilings: dict[str, Row]) -> Iterator[tuple[Any, str, float | None, str, float]]:
    """The shape, what is compared, its value if both sides were measured, and the bound."""
    best = _best_times(rows)
    unskewed = next((times for shape, times in best.items() if shape[0] == "unskewed"), {})
    for shape, times in best.items():
        for ours, peers, ratio in RATIOS if shape[0] in SHARE_OF_RATIO else ():
            yield (
                shape,
                f"{ours} speed over the best {peers} peer",
                _ratio(times.get(peers), times.get(f"our {ours}")),
                ">=",
                ratio * SHARE_OF_RATIO[shape[0]],
            )
        for name in "int4", "int8", "fp8":
            ours = times.get(f"our {name}")
            if shape[0] == "batch 1" and shape[2] == 1024:
                yield shape, f"{name} microseconds", ours, "<=", 10
            elif shape[0] == "batch 1" and shape[2] >= 4096:
                yield shape, f"{name} speed over the best bf16 peer", _ratio(times.get("bf16"), ours), ">=", 1
            elif shape[0] == "skewed":
                yield shape, f"{name} time over an even batch's", _ratio(ours, unskewed.get(f"our {name}")), "<=", 1.15
            elif shape[0] == "drafts":
                one_token = best.get(("large", *shape[1:-1], 1), {}).get(f"our {name}")
                yield shape, f"{name} time over one token's", _ratio(ours, one_token), "<=", 1.6
            elif shape[0] == "chunk":
                yield shape, f"{name} time over the best bf16 peer's", _ratio(ours, times.get("bf16")), "<=", 1.15
    for name in "int4", "int8", "fp8":
        share = _ratio(ceilings[f"write {name}"]["microseconds"], ceilings["prompt"]["microseconds"])
        yield ("write",), f"{name} time over that of the prompt's attention", share, "<=", 0.05


def _verdict(value: float | None, relation: str, bound: float) -> str:
    if value is None:
        return "not measured"
    met = value >= bound if relation == ">=" else value <= bound
    return "met" if met else "missed"


def _plot(path: Path, device: str, rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    best = {shape: times for shape, times in _best_times(rows).items() if "bf16" in times}
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(best)), layout="constrained")
    axes = figure.subplots()
    for name in "our int4", "our int8", "our fp8", "int4", "int8", "fp8":
        points = [(times["bf16"] / times[name], i) for i, times in enumerate(best.values()) if name in times]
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


def write(folder: Path, device: str, rows: list[Row], failures: list[Row], ceilings: dict[str, Row]) -> None:
    """Earlier runs' rows stay unless this run has timed them again, since not all peers fit in one environment."""
    rows = checkout.merged(_read(folder, device, "decode", "other"), rows, IDENTITY)
    failures, timed = checkout.merged(_read(folder, device, "failures"), failures, IDENTITY), set(map(_identity, rows))
    plain = [row for row in rows if str(row["even"]) == "True" and row["tokens"] == 1]
    files = {
        "decode": plain,
        "other": [row for row in rows if row not in plain],
        "bandwidth": [{"device": device, "kernel": name} | result for name, result in ceilings.items()],
        "failures": [row for row in failures if _identity(row) not in timed],
    }
    for name, table in files.items():
        _path(folder, device, name).unlink(missing_ok=True)
        checkout.write_csv(_path(folder, device, name), table, quiet=True)


def summarize(folder: Path, device: str) -> None:
    """The targets and the plot, from all that the files hold."""
    rows, ceilings = (
        _read(folder, device, "decode", "other"),
        {x["kernel"]: x for x in _read(folder, device, "bandwidth")},
    )
    targets = [
        {
            "shape": " ".join(map(str, shape)),
            "measure": name,
            "value": value and round(value, 3),
            "target": f"{relation} {bound:.3g}",
            "verdict": _verdict(None if device == "interpreter" else value, relation, bound),
        }
        for shape, name, value, relation, bound in _targets(rows, ceilings)
    ]
    checkout.write_csv(_path(folder, device, "targets"), targets, show=True)
    checkout.available("The plot", lambda: _plot(_path(folder, device, "decode").with_suffix(".png"), device, rows))
