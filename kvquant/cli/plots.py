"""The commands' plots."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from kvquant.format.units import show_count

SUFFIXES = (".png", ".svg", ".pdf")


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


def memory_by_context(
    path: Path, title: str, sizes: dict[int, dict[str, int]], weights: int, usable: int | None
) -> None:
    figure, (axes,) = _figure(title, 1)
    lines: dict[tuple[float, ...], list[str]] = {}  # equal lines would hide each other, so they share a label
    for name in next(iter(sizes.values())):
        lines.setdefault(tuple((row[name] + weights) / 2**30 for row in sizes.values()), []).append(name)
    for totals, names in lines.items():
        axes.plot(list(sizes), totals, ":" if names == ["formula"] else "-", marker=".", label=", ".join(names))
    for label, size, style in ("weights", weights, "-."), ("usable on the card", usable, "--"):
        if size:
            axes.axhline(size / 2**30, color="black", linestyle=style, linewidth=1, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(sizes), map(show_count, sizes))
    axes.set(
        xlabel="context (tokens)", ylabel=f"GiB per GPU, {'weights and cache' if weights else 'cache'}", ylim=(0, None)
    )
    axes.legend()
    figure.savefig(path)


def error_by_bytes_and_layer(path: Path, title: str, results: list[dict[str, Any]]) -> None:
    figure, (by_bytes, by_layer) = _figure(title, 2)
    for result in results:
        if result["layer_errors"]:
            point = result["bits_per_element"] / 8, 1e3 * result["kl"], 1e3 * (result["kl_error"] or 0)
            by_bytes.errorbar(*point, fmt="o", capsize=3, label=result["name"])
            by_layer.plot(*zip(*result["layer_errors"].items(), strict=True), marker=".", label=result["name"])
    by_bytes.set(xlabel="bytes per element, all counted", ylabel="KL (1e-3 nats)", yscale="log")
    by_layer.set(xlabel="layer", ylabel="relative error of attention", yscale="log")
    by_bytes.legend()
    figure.savefig(path)
