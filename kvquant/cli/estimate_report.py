"""What `kvquant estimate` prints."""

from __future__ import annotations

from typing import Any

from kvquant.cli.common import say, show_table
from kvquant.format.units import show_bytes, show_count
from kvquant.sizing.deployment import DENSE


def _both_units(size: int) -> str:
    return f"{size / 1e9:,.2f} GB = {size / 2**30:,.2f} GiB"


def counted_parts(report: dict[str, Any]) -> str:
    """What a total consists of."""
    others = [name for name, key in (("weights", "weight_bytes"), ("state", "state_bytes")) if report[key]]
    return f"{', '.join(others)} and cache" if others else "cache alone"


def _show_fit(report: dict[str, Any]) -> None:
    fit = report["fit"]

    def count(value: int | None, otherwise: str) -> str:
        return otherwise if value is None else f"{value:,}"

    lines = {
        "total_bytes": (counted_parts(report), show_bytes),
        "passes_weights_at": ("cache passes the weights at context", lambda n: count(n, "never")),
        "fits": ("fits", lambda fits: "yes" if fits else "no"),
        "largest_batch": ("largest batch at this context", lambda n: count(n, "any")),
        "largest_context": ("largest context at this batch", lambda n: count(n, "any")),
        "cards_needed": ("cards needed (tensor parallel)", lambda n: count(n, "no split fits")),
    }
    rows = [[label, *(text(x[key]) for x in fit.values())] for key, (label, text) in lines.items() if key in fit[DENSE]]
    if len(rows) > 1:
        card = report["gpu"]
        title = f"On {card['name']}: {_both_units(card['usable_bytes'])} usable" if card else "With the weights"
        show_table(title, ["", *fit], rows)


def show(report: dict[str, Any]) -> None:
    sizes, tokens = report["bytes"], report["context"] * report["batch"]
    say(f"{report['model']}: {report['layers']}")
    savings = {name: f"{saving:.2f}x" for name, saving in report["savings"].items()}
    rows = [
        [name, f"{n:,}", f"{n / 1e9:,.2f}", f"{n / 2**30:,.2f}", f"{n / tokens:,.0f}", savings.get(name, "")]
        for name, n in sizes.items()
    ]
    title = f"Cache per GPU: context {report['context']:,}, batch {report['batch']:,}, tp {report['tp']}"
    show_table(title, ["", "bytes", "GB", "GiB", "bytes per token", "saving"], rows)
    say("formula: every layer full. 16-bit: what this architecture needs. Savings are against 16-bit.")
    if report["state_bytes"]:
        say(f"\nRecurrent state per GPU: {_both_units(report['state_bytes'])}, at any context and in any format")
    if report["weight_bytes"] is not None:
        say(f"\nWeights per GPU: {_both_units(report['weight_bytes'])} ({report['weight_source']})")
    _show_fit(report)
    peak = report["prefill_peak_bytes"]
    say("\nPrefill peak for the whole batch at once, a rough estimate that is not counted above:")
    say(f"  {_both_units(peak['fused'])} with fused attention")
    say(f"  {_both_units(peak['materialized'])} with a materialized attention matrix")
    contexts = [[show_count(row["context"]), *map(show_bytes, row["bytes"].values())] for row in report["contexts"]]
    show_table("Across contexts", ["context", *sizes], contexts)
    levers = [[label, *map(show_bytes, row.values())] for label, row in report["levers"].items()]
    show_table("Levers, one at a time", ["", *report["fit"]], levers)
    for note in report["notes"]:
        say(f"\n{note}")
