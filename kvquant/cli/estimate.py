"""`kvquant estimate`."""

from __future__ import annotations

import re
from collections import Counter
from typing import Annotated

import typer

from kvquant.cli import estimate_report, plots
from kvquant.cli.common import COUNT_HELP, Formats, Json, Plot, count_option, parse_formats, show_json
from kvquant.format.units import parse_count
from kvquant.model.architecture import Architecture, Attention
from kvquant.model.configs import Model, open_model
from kvquant.model.rules import read_architecture
from kvquant.sizing import estimation
from kvquant.sizing.deployment import DENSE, Deployment
from kvquant.sizing.gpus import GPU_MEBIBYTES, parse_gpu
from kvquant.sizing.weights import read_weights

Shape = Annotated[str | None, typer.Option(metavar="N", help="Part of a shape given instead of MODEL.")]


def _parse_params(text: str) -> int:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([mbt])", text.strip().lower())
    return int(float(match[1]) * 1000 ** (2 + "mbt".index(match[2]))) if match else parse_count("--params", text)


def _read_model(name: str | None, shape: dict[str, str | None], tp: int) -> tuple[Architecture, Model | None]:
    given = {option: count_option(option, text, 1, 2**16) for option, text in shape.items() if text is not None}
    if name is not None:
        if given:
            raise ValueError(f"give either MODEL or a shape, got {name!r} and {', '.join(given)}")
        model = open_model(name)
        return read_architecture(model), model
    if missing := [option for option in list(shape)[:3] if option not in given]:
        raise ValueError(f"give a MODEL, or a shape with --layers, --kv-heads and --head-dim: {missing[0]} is missing")
    if tp % given["--kv-heads"] == 0:  # ranks beyond the KV heads imply at least as many query heads
        given.setdefault("--q-heads", tp)
    return Architecture.from_shape(*given.values()), None


def _describe_layer(layer: Attention) -> str:
    parts = [f"latent of {layer.latent}" if layer.latent else f"{layer.kv_heads} KV heads x {layer.key_dim}"]
    if layer.window:
        parts.append(f"{'chunks' if layer.aligned else 'window'} of {layer.window:,}")
    if layer.compressed:
        parts.append(f"a compressed key for each {layer.compressed.stride} tokens")
    if layer.indexer:
        parts.append(f"indexer keys of {layer.indexer.width}")
    return ", ".join(parts)


def _describe(model: Architecture) -> str:
    kinds = Counter(map(_describe_layer, model.owners))
    kinds["no cache of their own"] = model.num_layers - len(model.owners)
    return "; ".join(f"{count} layers with {kind}" for kind, count in kinds.items() if count)


def estimate(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A model id, a folder, a config file or a GGUF file.")
    ] = None,
    context: Annotated[str, typer.Option(metavar="N", help=f"Tokens per sequence. {COUNT_HELP}")] = "32k",
    batch: Annotated[str, typer.Option(metavar="N", help="Sequences.")] = "1",
    gpu: Annotated[str | None, typer.Option(help=f"{', '.join(GPU_MEBIBYTES)}, or a size such as 48GiB.")] = None,
    utilization: Annotated[float, typer.Option(help="The share of the card left for weights and cache.")] = 0.9,
    tp: Annotated[str, typer.Option(metavar="N", help="Tensor-parallel ranks.")] = "1",
    weight_bits: Annotated[
        float | None, typer.Option(help="Bits per weight. Default: the checkpoint's own, or 16.")
    ] = None,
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
        if value is not None and not 0 < value <= limit:
            raise ValueError(f"{name} must be above 0 and at most {limit}, got {value}")
    plots.check_target(plot)
    tokens, names, capacity = number["--context"], parse_formats(formats), None if gpu is None else parse_gpu(gpu)
    parameters = None if params is None else _parse_params(params)
    shape = {"--layers": layers, "--kv-heads": kv_heads, "--head-dim": head_dim, "--q-heads": q_heads}
    architecture, source = _read_model(model, shape, number["--tp"])
    notes = estimation.estimate(architecture, tokens, tp=number["--tp"]).notes
    weights, usable = read_weights(source, parameters, weight_bits), capacity and int(capacity * utilization)

    plan = Deployment(architecture, tokens, number["--batch"], number["--tp"], tuple(names), weights.bytes, usable)
    by_context = {
        n: plan.sizes(n) for n in sorted({tokens, *(2**power for power in range(10, max(18, tokens.bit_length())))})
    }
    sizes = by_context[tokens]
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
        "state_bytes": plan.state_bytes,
        "max_context": architecture.max_context,
        "parameters": weights.parameters,
        "weight_bytes": weights.bytes and plan.weights,
        "weight_source": weights.source,
        "gpu": gpu and {"name": gpu, "bytes": capacity, "usable_bytes": usable},
        "fit": {name: plan.fit(name) for name in plan.storable},
        "prefill_peak_bytes": plan.prefill_peak(),
        "contexts": [{"context": n, "bytes": row} for n, row in by_context.items()],
        "levers": plan.levers(number["--window"], number.get("--average", max(1, tokens // 4))),
        "notes": [*notes, *weights.notes],
    }
    (show_json if as_json else estimate_report.show)(report)
    if plot:
        plots.memory_figure(report).savefig(plot)
