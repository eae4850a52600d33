"""Draws the README's picture of error against bits, docs/error.svg, from the committed results of quality.py."""

from __future__ import annotations

import checkout
import matplotlib
from matplotlib.figure import Figure

MODELS = {"GPT-2": "gpt2", "Pythia-410M": "pythia-410m"}  # where INT4's lead over the best peer is least and greatest
OURS, PEERS = "#0b6e4f", "#666666"
# Where points crowd, their labels move up by so many points.
NUDGES = {
    "GPT-2": {"per-token INT4": 4, "Hadamard + q4_0": -4, "QuantizedCache": 2, "per-token INT8": 8, "kvquant fp8": -2},
    "Pythia-410M": {"Hadamard + q4_0": 10, "QuantizedCache": -9},
}


def draw(axes: matplotlib.axes.Axes, title: str, file: str) -> None:
    for row in checkout.read_csv(checkout.RESULTS / f"quality-{file}.csv"):
        name, bits, kl = row["cache"], float(row["bits"]), float(row["kl_millinats"])
        if kl and "our exact tokens" not in name:
            colour = OURS if name.startswith("kvquant") else PEERS
            label = name.split(" (")[0].removeprefix("transformers ")
            axes.plot(bits, kl, "o" if colour == OURS else "x", color=colour)
            offset = 6, NUDGES[title].get(label, 0)
            axes.annotate(label, (bits, kl), offset, textcoords="offset points", va="center", color=colour, fontsize=9)
    axes.set(title=title, xlabel="bits per element, scales included", yscale="log", xlim=(4.2, 10.4), ylim=(2e-3, 5e3))
    axes.grid(alpha=0.25)


def main() -> None:
    figure = Figure(figsize=(9.5, 4.6), layout="constrained")
    panels = figure.subplots(1, len(MODELS), sharey=True)
    for axes, (title, file) in zip(panels, MODELS.items(), strict=True):
        draw(axes, title, file)
    panels[0].set_ylabel("KL from the unquantized model, 1e-3 nats")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvquant"}):
        figure.savefig(checkout.ROOT / "docs" / "error.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
