"""`kvquant bench`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvquant.cli.common import (
    COUNT_HELP,
    Device,
    Formats,
    Json,
    TextFile,
    count_option,
    parse_formats,
    progress_bar,
    say,
    show_json,
    show_kl,
    show_table,
)
from kvquant.format import checks
from kvquant.format.units import show_bytes
from kvquant.sizing.architecture import Architecture
from kvquant.sizing.config_rules import read_architecture

if TYPE_CHECKING:
    from kvquant.measure.workloads import Problem

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYNTHETIC = 32, 8, 128, 32  # Llama-3-8B's layers, KV heads, head_dim and query heads
DENSE = "bf16 SDPA"
WINDOWS, TOKENS = 2, 768  # of text; `kvquant quality` measures at length


def _model_errors(
    name: str, text: Path | None, formats: list[str], device: Any, start: Any
) -> tuple[Architecture, dict[str, Any]]:
    from kvquant.measure import models

    words = models.read_text(text)
    model, tokenizer = models.load_model(name, device)
    architecture = read_architecture(model.config)
    architecture.cache_arguments()  # refuses a model that the cache cannot serve, before the long part
    models.check_context(model, TOKENS)

    from kvquant.measure.quality import compare, kvquant_caches

    windows = models.text_windows(tokenizer, words, WINDOWS, TOKENS)
    results = compare(model, windows, kvquant_caches(model, formats), advance=start("Error on the model"))
    return architecture, {x.name: {key: asdict(x)[key] for key in ("kl", "kl_error", "top1")} for x in results}


def _bytes(architecture: Architecture, format: str, problem: Problem) -> dict[str, Any]:
    """Read off a real cache's tensors. They are on the meta device, so the model's whole cache need not fit."""
    from kvquant.cache.paged import PagedQuantCache

    batch, context = len(problem.lengths), problem.lengths[0]
    cache = PagedQuantCache.from_config(
        architecture, format, max_tokens=batch * context, max_seqs=batch, max_context=context, device="meta"
    )
    cache.begin_step({cache.add_sequence(): context for _ in range(batch)})
    report = cache.memory()
    return {
        "bytes": report.used_bytes,
        "dense_bytes": report.dense_bytes,
        "saving": report.saving,
        "bits_per_element": report.bits_per_element,
    }


def _time(name: str, problem: Problem, advance: Callable[[], object]) -> dict[str, Any]:
    from kvquant.measure.timing import measure
    from kvquant.measure.workloads import kvquant_step, sdpa_step

    workload, error = sdpa_step(problem) if name == DENSE else kvquant_step(problem, name)
    timing = measure(workload, problem.device, samples=5 if problem.device.type == "cuda" else 3)
    advance()
    return {
        "gaussian_error": error,
        "microseconds": timing.median,
        "gb_per_second": workload.bytes_read / timing.median / 1e3,
    }


def _show(report: dict[str, Any]) -> None:
    results, dense = report["results"], report["results"][-1]
    kernels = (
        "the Triton kernels" if report["backend"] == "triton" else "the PyTorch reference, not the Triton kernels,"
    )
    say(f"{report['model']}, with {kernels} on {report['device']}")
    rows = [
        [
            x["format"],
            show_bytes(x["bytes"]),
            show_bytes(x["dense_bytes"]),
            f"{x['saving']:.2f}x",
            f"{x['bits_per_element']:.2f}",
        ]
        for x in results[:-1]
    ]
    show_table(
        f"Bytes for {report['batch']} x {report['context']:,} tokens",
        ["format", "held", "dense formula", "saving", "bits per element"],
        rows,
    )
    on_model = "kl" in results[0]
    rows = [
        [x["format"], f"{x['gaussian_error']:.4f}", *([show_kl(x), f"{x['top1']:.2%}"] if on_model else [])]
        for x in results[:-1]
    ]
    show_table(
        "Error",
        [
            "format",
            "attention on Gaussian inputs",
            *(["model's KL (1e-3 nats)", "top-1 agreement"] if on_model else []),
        ],
        rows,
    )
    rows = [
        [
            x["format"],
            f"{x['microseconds']:,.1f}",
            f"{x['gb_per_second']:,.1f}",
            f"{dense['microseconds'] / x['microseconds']:.2f}x",
        ]
        for x in results
    ]
    show_table("Decode time of one layer's step", ["format", "microseconds", "GB/s read", "speed against dense"], rows)
    if report["backend"] != "triton":
        say("The reference exists to be right, not fast. These times say nothing about a GPU.")


def bench(
    model: Annotated[str, typer.Argument(metavar="[MODEL]", help="A model id or a folder.")] = DEFAULT_MODEL,
    synthetic: Annotated[
        bool, typer.Option("--synthetic", help="Use random data at Llama-3-8B's shape. Needs no download.")
    ] = False,
    context: Annotated[
        str | None, typer.Option(metavar="N", help=f"Tokens per sequence. {COUNT_HELP} Default: 8k on a GPU, else 4k.")
    ] = None,
    batch: Annotated[str | None, typer.Option(metavar="N", help="Sequences. Default: 32 on a GPU, else 1.")] = None,
    formats: Formats = None,
    text: TextFile = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Print each format's bytes against the dense formula, its error, and its decode time."""
    names = parse_formats(formats)
    if synthetic and (model != DEFAULT_MODEL or text):
        raise ValueError("--synthetic uses no model and no text, so it cannot be given with either")

    from kvquant.kernels import backends
    from kvquant.measure.timing import device_name
    from kvquant.measure.workloads import Problem
    from kvquant.ops.storage import check_fits, parse_device

    where = parse_device(device)
    on_gpu = where.type == "cuda"
    length = count_option("--context", context or ("8k" if on_gpu else "4k"), 1, 2**24)
    count = count_option("--batch", batch or ("32" if on_gpu else "1"), 1, checks.MAX_SEQS)
    with progress_bar() as start:
        architecture, errors = Architecture.from_shape(*SYNTHETIC), {name: dict[str, Any]() for name in names}
        if not synthetic:
            architecture, errors = _model_errors(model, text, names, where, start)
        layer, advance = architecture.layers[0], start("Decode time")
        problem = Problem((length,) * count, layer.q_heads, layer.kv_heads, layer.key_dim, where)
        check_fits(
            problem.dense_bytes + 4 * problem.dense_bytes // count, where, f"--batch {count} and --context {length}"
        )
        results = [
            {"format": name}
            | (_bytes(architecture, name, problem) | errors[name] if name != DENSE else {})
            | _time(name, problem, lambda: advance(1 / (len(names) + 1)))
            for name in [*names, DENSE]
        ]
    report = {
        "model": "Random data at Llama-3-8B's shape" if synthetic else model,
        "backend": backends.choose(None, where),
        "device": device_name(where),
        "context": length,
        "batch": count,
        "results": results,
    }
    (show_json if as_json else _show)(report)
