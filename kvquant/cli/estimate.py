"""`kvquant estimate`."""

from __future__ import annotations

import re
from collections import Counter
from typing import Annotated, Any

import typer

from kvquant.cli import plots
from kvquant.cli.common import COUNT_HELP, Formats, Json, Plot, count_option, parse_formats, say, show_json, show_table
from kvquant.format import checks
from kvquant.format.units import parse_count, show_bytes, show_count
from kvquant.sizing import configs, estimation
from kvquant.sizing.architecture import Architecture
from kvquant.sizing.config_rules import read_architecture
from kvquant.sizing.deployment import DENSE, GPU_MEBIBYTES, Deployment, parse_gpu

Shape = Annotated[str | None, typer.Option(metavar="N", help="Part of a shape given instead of MODEL.")]


def _parse_params(text: str) -> int:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([mbt])", text.strip().lower())
    return int(float(match[1]) * 1000 ** (2 + "mbt".index(match[2]))) if match else parse_count("--params", text)


def _read_model(
    model: str | None, shape: dict[str, str | None], count_weights: bool
) -> tuple[Architecture, int | None]:
    given = {name: parse_count(name, text) for name, text in shape.items() if text is not None}
    if model is not None:
        if given:
            raise ValueError(f"give either MODEL or a shape, got {model!r} and {', '.join(given)}")
        config = configs.load_config(model)
        return read_architecture(config), configs.count_parameters(config) if count_weights else None
    if missing := [name for name in list(shape)[:3] if name not in given]:
        raise ValueError(f"give a MODEL, or a shape with --layers, --kv-heads and --head-dim: {missing[0]} is missing")
    return Architecture.from_shape(*(checks.whole(name, number, 1, 2**16) for name, number in given.items())), None


def _describe(model: Architecture) -> str:
    kinds = Counter(
        (f"latent of {x.latent}" if x.latent else f"{x.kv_heads} KV heads x {x.key_dim}")
        + (f", {'chunks' if x.chunked else 'window'} of {x.window:,}" if x.window else "")
        for x in model.owners
    )
    kinds["no cache of their own"] = model.num_layers - len(model.owners)
    return "; ".join(f"{count} layers with {kind}" for kind, count in kinds.items() if count)


def _both_units(size: int) -> str:
    return f"{size / 1e9:,.2f} GB = {size / 2**30:,.2f} GiB"


def _show_fit(report: dict[str, Any]) -> None:
    fit = report["fit"]

    def count(value: int | None, otherwise: str) -> str:
        return otherwise if value is None else f"{value:,}"

    lines = {
        "total_bytes": ("weights and cache" if report["weight_bytes"] else "cache alone", show_bytes),
        "passes_weights_at": ("cache passes the weights at context", lambda n: count(n, "never")),
        "fits": ("fits", lambda fits: "yes" if fits else "no"),
        "largest_batch": ("largest batch at this context", lambda n: count(n, "any")),
        "largest_context": ("largest context at this batch", lambda n: count(n, "any")),
        "cards_needed": ("cards needed (tensor parallel)", lambda n: count(n, "no split fits")),
    }
    rows = [[label, *(show(x[key]) for x in fit.values())] for key, (label, show) in lines.items() if key in fit[DENSE]]
    if len(rows) > 1:
        card = report["gpu"]
        title = f"On {card['name']}: {_both_units(card['usable_bytes'])} usable" if card else "With the weights"
        show_table(title, ["", *fit], rows)


def _show(report: dict[str, Any], weight_bits: float) -> None:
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
    if report["weight_bytes"] is not None:
        source = f"{report['parameters']:,} parameters at {weight_bits:g} bits"
        say(f"\nWeights per GPU: {_both_units(report['weight_bytes'])} ({source})")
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


def estimate(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A model id, a folder or a config.json.")
    ] = None,
    context: Annotated[str, typer.Option(metavar="N", help=f"Tokens per sequence. {COUNT_HELP}")] = "32k",
    batch: Annotated[str, typer.Option(metavar="N", help="Sequences.")] = "1",
    gpu: Annotated[str | None, typer.Option(help=f"{', '.join(GPU_MEBIBYTES)}, or a size such as 48GiB.")] = None,
    utilization: Annotated[float, typer.Option(help="The share of the card left for weights and cache.")] = 0.9,
    tp: Annotated[str, typer.Option(metavar="N", help="Tensor-parallel ranks.")] = "1",
    weight_bits: Annotated[float, typer.Option(help="Bits per weight.")] = 16,
    params: Annotated[
        str | None, typer.Option(help="Parameters, such as 135M or 8B (decimal). Default: counted from MODEL.")
    ] = None,
    layers: Shape = None,
    kv_heads: Shape = None,
    head_dim: Shape = None,
    q_heads: Shape = None,
    window: Annotated[str, typer.Option(metavar="N", help="The sliding window to compare with.")] = "4k",
    average: Annotated[
        str | None,
        typer.Option(metavar="N", help="The average length to compare with. Default: a quarter of the context."),
    ] = None,
    formats: Formats = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Size a model's KV cache before allocating it."""
    counts = {"--context": context, "--batch": batch, "--tp": tp, "--window": window, "--average": average}
    number = {name: count_option(name, text, 1, 2**32) for name, text in counts.items() if text is not None}
    for name, value, limit in ("--utilization", utilization, 1), ("--weight-bits", weight_bits, 64):
        if not 0 < value <= limit:
            raise ValueError(f"{name} must be above 0 and at most {limit}, got {value}")
    plots.check_target(plot)
    tokens, names, capacity = number["--context"], parse_formats(formats), None if gpu is None else parse_gpu(gpu)
    parameters = None if params is None else _parse_params(params)
    shape = {"--layers": layers, "--kv-heads": kv_heads, "--head-dim": head_dim, "--q-heads": q_heads}
    architecture, counted = _read_model(model, shape, count_weights=params is None)
    parameters = parameters or counted

    weights, usable = parameters and int(parameters * weight_bits / 8), capacity and int(capacity * utilization)
    plan = Deployment(architecture, tokens, number["--batch"], number["--tp"], tuple(names), weights, usable)
    by_context = {
        n: plan.sizes(n) for n in sorted({tokens, *(2**power for power in range(10, max(18, tokens.bit_length())))})
    }
    sizes, notes = by_context[tokens], list(estimation.estimate(architecture, tokens).notes)
    if weights is None:
        notes.append("Weights are not counted: pass --params.")
    report = {
        "model": model or architecture.name,
        "layers": _describe(architecture),
        "context": tokens,
        "batch": plan.batch,
        "tp": plan.tp,
        "formula_bytes": sizes["formula"],
        "dense_bytes": sizes[DENSE],
        "bytes": sizes,
        "bytes_per_token": {name: size / (tokens * plan.batch) for name, size in sizes.items()},
        "savings": {name: sizes[DENSE] / sizes[name] for name in plan.storable[1:]},
        "parameters": parameters,
        "weight_bytes": weights and plan.weights,
        "gpu": gpu and {"name": gpu, "bytes": capacity, "usable_bytes": usable},
        "fit": {name: plan.fit(name) for name in plan.storable},
        "prefill_peak_bytes": plan.prefill_peak(),
        "contexts": [{"context": n, "bytes": row} for n, row in by_context.items()],
        "levers": plan.levers(number["--window"], number.get("--average", max(1, tokens // 4))),
        "notes": notes,
    }
    if as_json:
        show_json(report)
    else:
        _show(report, weight_bits)
    if plot:
        plots.memory_by_context(plot, f"{report['model']}, batch {plan.batch}", by_context, plan.weights, usable)
