"""What the benchmark scripts share. Importing it lets them find kvquant in an uninstalled checkout."""

from __future__ import annotations

import csv
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
sys.path.insert(0, str(ROOT))


def card() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "interpreter"


def gpu_processes() -> int:
    """How many may compile at once, if each takes 5 GiB of the card."""
    import torch

    return max(1, min(14, os.cpu_count() or 1, torch.cuda.get_device_properties(0).total_memory // (5 << 30)))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"


def available(name: str, probe: Callable[[], Any]) -> bool:
    """A peer that is missing or broken is reported, and the run goes on without it."""
    try:
        probe()
    except Exception as error:
        print(f"{name} is left out. {first_line(error)}")
        return False
    return True


def write_csv(path: Path, rows: list[dict[str, Any]], show: bool = False, quiet: bool = False) -> None:
    if not rows:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    if show:
        table = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table))
    if not quiet:
        print(f"wrote {path}", flush=True)


def read_csv(path: Path) -> list[dict[str, Any]]:
    """No rows if there is no file."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def merged(old: list[dict[str, Any]], new: list[dict[str, Any]], keys: Sequence[str]) -> list[dict[str, Any]]:
    """A new row takes the place of the old one with the same `keys`, so that a partial run loses nothing."""
    return list({tuple(str(row[key]) for key in keys): row for row in (*old, *new)}.values())


def beside_other_hardware(path: Path, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows of a whole run, after those that other kinds of processor have left in the file."""
    return [row for row in read_csv(path) if row["hardware"] != rows[0]["hardware"]] + rows
