"""`kvquant quality`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvquant.cli import plots, quality_report
from kvquant.cli.common import (
    COUNT_HELP,
    Backend,
    Device,
    Json,
    Plot,
    TextFile,
    count_option,
    device_option,
    parse_dtype,
    parse_formats,
    progress_bar,
    show_json,
)
from kvquant.format import checks
from kvquant.format.units import parse_count

MIN_TOKENS = 192  # a shorter window reads hardly any quantized page
LEAST_BITS, MOST_BITS = 4, 16
CHOSEN = "best list"
_QUOTES = " \t\r\n'\"\u2018\u2019\u201c\u201d"  # a shell strips the straight ones, and an editor may curl them

FormatsOrLists = Annotated[
    list[str] | None,
    typer.Option(
        "--format",
        help="""int8, fp8, int4, keys/values such as int8/int4, or a list with an entry for each layer, such as"""
        """ '["int8", "int4"]'. Repeat it for several. Default: all three, or int4 and int8 beside --bits.""",
    ),
]


def _parse_list(text: str) -> list[str]:
    if not text.endswith("]"):
        raise ValueError(f"--format must be a whole list that ends in ], got {text!r}: put the list in quotes")
    names = [name.strip(_QUOTES).lower() for name in text[1:-1].rstrip().removesuffix(",").split(",")]
    for name in names:
        checks.parse_format(name)
    return names


def _parse_caches(given: list[str] | None) -> dict[str, str | list[str]]:
    """Each cache's format, by its name in the tables."""
    caches: dict[str, str | list[str]] = {}
    for option in (x.strip(_QUOTES) for x in given or parse_formats(None)):
        if option.startswith("["):
            caches[f"list {1 + sum(isinstance(x, list) for x in caches.values())}"] = _parse_list(option)
        else:
            caches |= {name: name for name in parse_formats([option])}
    return caches


def _best_list(model: Any, windows: Any, first: int, bits: float, backend: str, advance: Any) -> list[str]:
    from kvquant.measure.mixing import CHOICES, best_mix
    from kvquant.measure.sensitivity import layer_costs

    chosen = best_mix(layer_costs(model, windows, CHOICES, first, backend, advance), bits)
    layers = model.config.get_text_config(decoder=True).num_hidden_layers
    return [chosen.get(layer, CHOICES[0]) for layer in range(max(layers, max(chosen) + 1))]


def _pass_keys(found: dict[float, int], trials: int) -> dict[str, Any]:
    return {
        "passkey": {depth: count / trials for depth, count in found.items()},
        "passkeys_found": sum(found.values()),
        "passkeys_tried": trials * len(found),
    }


def quality(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model id or a folder.")],
    text: TextFile = None,
    tokens: Annotated[str, typer.Option(metavar="N", help=f"Tokens in a window. {COUNT_HELP}")] = "1k",
    windows: Annotated[str, typer.Option(metavar="N", help="Windows of the text.")] = "4",
    trials: Annotated[int, typer.Option(metavar="N", help="Pass keys at each depth. 0 skips them.")] = 1,
    stepwise: Annotated[
        bool, typer.Option("--stepwise", help="Decode one token a step. The default steps see the same pages, faster.")
    ] = False,
    formats: FormatsOrLists = None,
    bits: Annotated[
        float | None,
        typer.Option(metavar="B", help="Also find the per-layer list with the least error within B bits in its pages."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="float32, bfloat16 or float16. Default: float32 on a CPU, else the model's."),
    ] = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Measure what each format costs in quality on a model, and say what to choose."""
    length, count = count_option("--tokens", tokens, MIN_TOKENS, checks.MAX_CONTEXT), parse_count("--windows", windows)
    caches = _parse_caches(formats or (None if bits is None else ["int4", "int8"]))
    checks.whole("--trials", trials, 0, 1000)
    if bits is not None and not LEAST_BITS < bits <= MOST_BITS:
        raise ValueError(f"--bits must be above {LEAST_BITS} and at most {MOST_BITS}, got {bits:g}")
    plots.check_target(plot)

    from kvquant.kernels import backends
    from kvquant.measure import models

    where, words, precision = device_option(device), models.read_text(text), parse_dtype(dtype)
    backend = backends.choose(backend, where)
    network, tokenizer = models.load_model(model, where, precision)
    models.check_context(network, length)
    first = min(256, length // 2)

    from kvquant.measure.passkey import retrieve
    from kvquant.measure.quality import CONTROL, compare, kvquant_caches

    for make in kvquant_caches(network, caches, backend=backend).values():
        make()  # refuses a list of the wrong length before the long part
    with progress_bar() as start:
        if bits is None:
            ids = models.text_windows(tokenizer, words, count, length)
        else:
            ids, others = models.two_sets_of_windows(tokenizer, words, count, length)
            caches[CHOSEN] = _best_list(network, others, first, bits, backend, start("Weighing the layers"))
        caches = {CONTROL: CONTROL} | caches
        factories = kvquant_caches(network, caches, by_layer=True, backend=backend)
        scores = compare(network, ids, factories, first=first, stepwise=stepwise, advance=start("Decoding"))
        results = [asdict(x) | {"format": caches[x.name]} for x in scores]
        if trials:
            factories = kvquant_caches(network, caches, backend=backend)
            found = retrieve(network, tokenizer, factories, length, trials, start("Pass keys"))
            results = [result | _pass_keys(found[name], trials) for name, result in zip(caches, results, strict=True)]
    report = {
        "model": model,
        "dtype": str(network.dtype).removeprefix("torch."),
        "device": str(where),
        "backend": backend,
        "windows": count,
        "tokens": length,
        "first": first,
        "passkey_trials": trials,
        "bits": bits,
        "results": results,
        "ranked_layers": quality_report.ranked_layers(results),
        "verdict": quality_report.verdict(results),
    }
    (show_json if as_json else quality_report.show)(report)
    if plot:
        plots.error_by_bytes_and_layer(plot, model, results)
