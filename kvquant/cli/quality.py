"""`kvquant quality`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

import typer

from kvquant.cli import plots
from kvquant.cli.common import (
    COUNT_HELP,
    Backend,
    Device,
    Formats,
    Json,
    Plot,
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
from kvquant.format.units import parse_count

MIN_TOKENS = 192  # a shorter window reads hardly any quantized page


def _show(report: dict[str, Any]) -> None:
    results = report["results"]
    say(f"{report['model']} in {report['dtype']} on {report['device']}, {report['backend']} back end")
    rows = [
        [
            x["name"],
            f"{x['bits_per_element']:.2f}",
            f"{x['page_bits']:.2f}",
            show_kl(x),
            f"{x['top1']:.2%}",
            f"{x['perplexity_ratio']:.4f}",
        ]
        for x in results
    ]
    title = f"{report['windows']} x {report['tokens']:,} tokens of text, scored from position {report['first']}"
    show_table(title, ["cache", "true bits", "page bits", "KL (1e-3 nats)", "top-1", "perplexity ratio"], rows)
    say("True bits per element count the recent, exact tokens. As the context grows they fall toward the page bits.")
    quantized = results[1:]
    rows = [
        [str(layer), *(f"{x['layer_errors'][layer]:.4f}" for x in quantized)] for layer in quantized[0]["layer_errors"]
    ]
    show_table("Relative error of attention, by layer", ["layer", *(x["name"] for x in quantized)], rows)
    if report["passkey_trials"]:
        rows = [[x["name"], *(f"{share:.0%}" for share in x["passkey"].values())] for x in results]
        title = f"Pass keys found, of {report['passkey_trials']} at each depth of {report['tokens']:,} tokens"
        show_table(title, ["cache", *(f"at {depth:.0%}" for depth in results[0]["passkey"])], rows)


def quality(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model id or a folder.")],
    text: TextFile = None,
    tokens: Annotated[str, typer.Option(metavar="N", help=f"Tokens in a window. {COUNT_HELP}")] = "1k",
    windows: Annotated[str, typer.Option(metavar="N", help="Windows of the text.")] = "4",
    trials: Annotated[int, typer.Option(metavar="N", help="Pass keys at each depth. 0 skips them.")] = 1,
    stepwise: Annotated[
        bool, typer.Option("--stepwise", help="Decode one token a step. The default steps see the same pages, faster.")
    ] = False,
    formats: Formats = None,
    device: Device = None,
    backend: Backend = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Measure what each format costs in quality on a model."""
    length = count_option("--tokens", tokens, MIN_TOKENS, checks.MAX_CONTEXT)
    count, names = parse_count("--windows", windows), parse_formats(formats)
    checks.whole("--trials", trials, 0, 1000)
    plots.check_target(plot)

    from kvquant.kernels import backends
    from kvquant.measure import models
    from kvquant.ops.storage import parse_device

    where, words = parse_device(device), models.read_text(text)
    backend = backends.choose(backend, where)
    network, tokenizer = models.load_model(model, where)
    models.check_context(network, length)
    ids, first = models.text_windows(tokenizer, words, count, length), min(256, length // 2)

    from kvquant.measure.passkey import retrieve
    from kvquant.measure.quality import CONTROL, compare, kvquant_caches

    with progress_bar() as start:
        caches = kvquant_caches(network, [CONTROL, *names], by_layer=True, backend=backend)
        results = [
            asdict(x) for x in compare(network, ids, caches, first=first, stepwise=stepwise, advance=start("Decoding"))
        ]
        if trials:
            caches = kvquant_caches(network, [CONTROL, *names], backend=backend)
            found = retrieve(network, tokenizer, caches, length, trials, start("Pass keys"))
            results = [result | {"passkey": found[result["name"]]} for result in results]
    report = {"model": model, "dtype": str(network.dtype).removeprefix("torch."), "device": str(where)}
    details = {
        "backend": backend,
        "windows": count,
        "tokens": length,
        "first": first,
        "passkey_trials": trials,
    }
    (show_json if as_json else _show)(report | details | {"results": results})
    if plot:
        plots.error_by_bytes_and_layer(plot, model, results)
