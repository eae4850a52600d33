"""Time the alternatives to the constants in kvquant/kernels/triton/settings.py on a GPU: python kernels/sweep.py

Each setting is varied alone, on the shapes where it matters. The benchmarks' held-out shapes are not among them.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

sys.path[1:1] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("", "benchmarks")]

import checkout
import grid
import torch
from decode import OURS, time_candidate
from report import card_name

from kvquant.format import sizes
from kvquant.kernels.triton import launch, settings

DECODE = [
    grid.QUICK[0],
    grid.QUICK[2],
    grid.even("batch 1", 1, 32 * grid.K),
    grid.same_bytes((32, 8, 64)),
    grid.same_bytes((32, 8, 256)),
]
DRAFTS, CHUNK = ([case for case in grid.FULL if case.group == group] for group in ("drafts", "chunk"))
SWEEPS: list[tuple[list[grid.Case], list[dict[str, Any]]]] = [
    (DECODE, [{"decode_stages": n} for n in (2, 3, 4)] + [{"workers": x} for x in (0.5, 0.75, 1.5, 2)]),
    (DECODE[:3], [{"finish_warps": n} for n in (4, 8)] + [{"merge_heads": n} for n in (1, 4, 8)]),
    (DRAFTS, [{"decode_columns": n} for n in (8, 16)]),
    (
        CHUNK,
        [
            {"prefill_columns": n, "prefill_warps": warps, "prefill_stages": stages}
            for n, warps in ((64, 4), (128, 4), (128, 8))
            for stages in (2, 3)
        ],
    ),
]


@contextmanager
def overridden(changes: dict[str, Any]) -> Iterator[None]:
    """`workers` multiplies their number. The other names are those of `Settings`, and `merge_heads`."""
    chosen, merge_heads, workers = settings.launch_settings, settings.merge_heads, sizes.workers_for
    fields = {name: value for name, value in changes.items() if name in settings.Settings._fields}
    with (
        mock.patch.object(settings, "launch_settings", lambda *args: chosen(*args)._replace(**fields)),
        mock.patch.object(settings, "merge_heads", lambda *args: changes.get("merge_heads") or merge_heads(*args)),
        mock.patch.object(sizes, "workers_for", lambda *args: max(1, int(workers(*args) * changes.get("workers", 1)))),
    ):
        launch.spec_for.cache_clear()
        yield
    launch.spec_for.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", nargs="+", default=["int4", "int8"])
    parser.add_argument("--tiny", action="store_true", help="prove the script in Triton's interpreter")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()
    if not (torch.cuda.is_available() or args.tiny):
        parser.error("there is no CUDA device")
    device, rows = torch.cuda.get_device_name() if torch.cuda.is_available() else "interpreter", []
    for cases, options in (
        [(grid.TINY[:1], [{"workers": 2}, {"decode_columns": 16, "merge_heads": 4}])] if args.tiny else SWEEPS
    ):
        for case, index in ((case, i) for case in cases for i, ours in enumerate(OURS) if ours.format in args.format):
            for changes in {}, *options:
                try:
                    with overridden(changes):
                        result = time_candidate(index, case)["microseconds"]
                except RuntimeError as error:  # such as too little shared memory
                    result = str(error)
                shape = f"{len(case.lengths)} x {case.lengths[0]}, {case.heads}, {case.tokens} new"
                rows.append(
                    {
                        "device": device,
                        "format": OURS[index].format,
                        "shape": shape,
                        "setting": changes or "as shipped",
                        "microseconds": result,
                    }
                )
                print(*list(rows[-1].values())[1:], flush=True)
    checkout.write_csv(args.out / f"{card_name(device)}-sweep.csv", rows)


if __name__ == "__main__":
    main()
