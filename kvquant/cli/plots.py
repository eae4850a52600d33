"""The commands' plots."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kvquant.cli.common import printable
from kvquant.cli.estimate_report import counted_parts
from kvquant.format.units import show_count

SUFFIXES = (".png", ".svg", ".pdf")
TITLE_WIDTH = 60


def check_target(path: Path | None) -> None:
    """Called before the work, so that a long run is not lost to a typo."""
    if path is None:
        return
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--plot must end in {', '.join(SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot must be in a folder that exists, got {path}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from None


def _figure(title: str, panels: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 5 * panels, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for panel in axes:
        panel.grid(alpha=0.3)
    return figure, axes


def _title(report: dict[str, Any]) -> str:
    """A long path keeps its end, which names the model."""
    model = report["model"] if len(report["model"]) <= TITLE_WIDTH else f"...{report['model'][-TITLE_WIDTH:]}"
    card = f"{report['gpu']['name']}, " if report["gpu"] else ""
    return f"{printable(model)}\n{card}tp {report['tp']}, batch {report['batch']:,}"


def memory_figure(report: dict[str, Any]) -> Any:
    """Memory against context, from the report of `kvquant estimate`."""
    figure, (axes,) = _figure(_title(report), 1)
    sizes = {row["context"]: row["bytes"] for row in report["contexts"]}
    weights = report["weight_bytes"] or 0
    fixed = weights + report["state_bytes"]
    lines: dict[tuple[float, ...], list[str]] = {}  # equal lines would hide each other, so they share a label
    for name in report["fit"]:  # the flat formula is left out: it can be seventy times what the model needs
        lines.setdefault(tuple((row[name] + fixed) / 2**30 for row in sizes.values()), []).append(name)
    for totals, names in lines.items():
        axes.plot(list(sizes), totals, marker=".", label=", ".join(names))
    usable = report["gpu"] and report["gpu"]["usable_bytes"]
    for label, size, style in ("weights", weights, "-."), ("usable on the card", usable, "--"):
        if size:
            axes.axhline(size / 2**30, color="black", linestyle=style, linewidth=1, label=label)
    if report["max_context"] and min(sizes) <= report["max_context"] < max(sizes):
        axes.axvspan(report["max_context"], max(sizes), color="gray", alpha=0.15, label="beyond the model's context")
    axes.set_xscale("log", base=2)
    ticks = [context for context in sizes if context.bit_count() == 1]  # another would run into its neighbour
    axes.set_xticks(ticks, map(show_count, ticks))
    axes.set(xlabel="context (tokens)", ylabel=f"GiB per GPU: {counted_parts(report)}")
    highest = max(max(totals) for totals in lines)
    if usable:  # what lies far above both the card and the context that was asked for would flatten the rest
        asked = (fixed + report["dense_bytes"]) / 2**30
        highest = max(usable / 2**30, min(highest, max(2 * max(usable, fixed) / 2**30, asked)))
    axes.set_ylim(0, 1.08 * highest)
    axes.legend()
    return figure


def error_by_bytes_and_layer(path: Path, title: str, results: list[dict[str, Any]]) -> None:
    figure, (by_bytes, by_layer) = _figure(printable(title), 2)
    for result in results:
        if result["layer_errors"]:
            point = result["bits_per_element"] / 8, 1e3 * result["kl"], 1e3 * (result["kl_error"] or 0)
            by_bytes.errorbar(*point, fmt="o", capsize=3, label=result["name"])
            by_layer.plot(*zip(*result["layer_errors"].items(), strict=True), marker=".", label=result["name"])
    by_bytes.set(xlabel="bytes per element, all counted", ylabel="KL (1e-3 nats)", yscale="log")
    by_layer.set(xlabel="layer", ylabel="relative error of attention", yscale="log")
    by_bytes.legend()
    figure.savefig(path)
