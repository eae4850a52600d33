"""`kvquant bench`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvquant.cli import bench_report
from kvquant.cli.common import (
    COUNT_HELP,
    SYNTHETIC,
    Backend,
    Device,
    Formats,
    Json,
    TextFile,
    count_option,
    device_option,
    parse_formats,
    progress_bar,
    show_json,
)
from kvquant.format import checks
from kvquant.model.architecture import Architecture
from kvquant.model.rules import read_architecture

if TYPE_CHECKING:
    from kvquant.measure.workloads import Problem

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DENSE = "dense"
WINDOWS, TOKENS = 2, 768  # of text; `kvquant quality` measures at length
SLOW_STEPS = 2  # in a sample of the reference or of Triton's interpreter


def _model_errors(
    name: str, text: Path | None, formats: list[str], device: Any, backend: str, start: Any
) -> tuple[Architecture, dict[str, Any]]:
    from kvquant.measure import models

    words = models.read_text(text)
    model, tokenizer = models.load_model(name, device)
    architecture = read_architecture(model.config)
    architecture.cache_arguments()  # refuses a model that the cache cannot serve, before the long part
    models.check_context(model, TOKENS)

    from kvquant.measure.quality import PLAIN, compare, kvquant_caches

    windows = models.text_windows(tokenizer, words, WINDOWS, TOKENS)
    caches = kvquant_caches(model, formats, backend=backend)
    if model.dtype.itemsize > 2:  # a 16-bit model's plain cache is what the others are measured against
        caches[DENSE] = kvquant_caches(model, [PLAIN])[PLAIN]
    results = compare(model, windows, caches, advance=start("Error on the model"))
    errors = {x.name: {"kl": x.kl, "kl_error": x.kl_error, "top1": x.top1} for x in results}
    return architecture, {DENSE: {"kl": 0.0, "kl_error": None, "top1": 1.0}} | errors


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


def _is_tuned(format: str, problem: Problem) -> bool:
    from kvquant.kernels.settings import LayerKind
    from kvquant.kernels.triton import devices, tuned

    record, group = checks.parse_record(problem.head_dim, format), problem.q_heads // problem.kv_heads
    kind = LayerKind(record, problem.kv_heads, group, problem.context.element_size())
    return tuned.load(kind, devices.card_of(problem.device)) is not None


def _time(name: str, problem: Problem, backend: str) -> dict[str, Any]:
    from kvquant.measure.baseline import fastest_dense_step
    from kvquant.measure.timing import measure
    from kvquant.measure.workloads import fastest_sdpa_step, kvquant_step

    result: dict[str, Any] = {}
    if name == DENSE:
        sdpa = _, error, _ = fastest_sdpa_step(problem)  # the error of plain bf16, whichever way is fastest
        workload, _, result["way"] = fastest_dense_step(problem, sdpa)
    else:
        workload, error = kvquant_step(problem, name, backend)
        result["tuned"] = _is_tuned(name, problem) if backend == "triton" else None
    if problem.device.type == "cuda":
        timing = measure(workload, problem.device)
    else:
        timing = measure(workload, problem.device, None if problem.cold or name == DENSE else SLOW_STEPS, samples=3)
    return result | {
        "gaussian_error": error,
        "microseconds": timing.median,
        "gb_per_second": workload.bytes_read / timing.median / 1e3,
    }


def bench(
    model: Annotated[str, typer.Argument(metavar="[MODEL]", help="A model id or a folder.")] = DEFAULT_MODEL,
    synthetic: Annotated[
        bool, typer.Option("--synthetic", help="Use random data at Llama-3-8B's shape. Needs no download.")
    ] = False,
    context: Annotated[
        str | None, typer.Option(metavar="N", help=f"Tokens per sequence. {COUNT_HELP} Default: 8k on a GPU, else 32k.")
    ] = None,
    batch: Annotated[str | None, typer.Option(metavar="N", help="Sequences. Default: 32 on a GPU, else 1.")] = None,
    formats: Formats = None,
    text: TextFile = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Print each format's bytes against the dense formula, its error and its decode time, and what to choose."""
    names = parse_formats(formats)
    if synthetic and (model != DEFAULT_MODEL or text):
        raise ValueError("--synthetic uses no model and no text, so it cannot be given with either")

    from kvquant.kernels import backends
    from kvquant.measure.timing import device_name, hardware_name
    from kvquant.measure.workloads import Problem
    from kvquant.ops.devices import check_fits

    where = device_option(device)
    backend = backends.choose(backend, where)
    on_gpu = where.type == "cuda"
    length = count_option("--context", context or ("8k" if on_gpu else "32k"), 1, 2**24)
    count = count_option("--batch", batch or ("32" if on_gpu else "1"), 1, checks.MAX_SEQS)
    with progress_bar() as start:
        architecture = Architecture.from_shape(*SYNTHETIC)
        errors: dict[str, Any] = {}
        if not synthetic:
            architecture, errors = _model_errors(model, text, names, where, backend, start)
        layer, advance = architecture.layers[0], start("Decode time")
        cold = on_gpu or backend == "cpu"  # the others are too slow to wait for, and too slow for memory to matter
        problem = Problem((length,) * count, layer.q_heads, layer.kv_heads, layer.key_dim, where, cold=cold)
        # A CPU also holds the fastest dense cache so far and the next one, which may both be fp32.
        check_fits(
            (1 if on_gpu else 5) * problem.dense_bytes + 4 * problem.dense_bytes // count,
            where,
            f"--batch {count} and --context {length}",
        )
        results = []
        for name in *names, DENSE:
            sizes = {} if name == DENSE else _bytes(architecture, name, problem)
            results.append({"format": name} | sizes | errors.get(name, {}) | _time(name, problem, backend))
            advance(1 / (len(names) + 1))
    report = {
        "model": "Random data at Llama-3-8B's shape" if synthetic else model,
        "backend": backend,
        "device": device_name(where),
        "hardware": hardware_name(where),
        "context": length,
        "batch": count,
        "results": results,
    }
    report["verdict"] = bench_report.verdict(report, on_gpu)
    (show_json if as_json else bench_report.show)(report)
