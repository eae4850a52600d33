"""`kvquant tune`."""

from __future__ import annotations

from itertools import product
from typing import Annotated, Any

import typer

from kvquant.cli.common import (
    SYNTHETIC,
    Device,
    Formats,
    Json,
    device_option,
    parse_dtype,
    parse_formats,
    progress_bar,
    say,
    show_json,
    show_table,
)
from kvquant.format import checks
from kvquant.model.architecture import Architecture
from kvquant.model.rules import read_architecture

_STEPS = {
    "narrow": "decode",
    "wide": "decode, many queries",
    "few": "merge, few sequences",
    "many": "merge, many sequences",
    "overlap": "overlap of launches",
    "prefill": "chunk kernel",
}


def _show(report: dict[str, Any]) -> None:
    for layer in report["layers"]:
        rows = [
            [
                _STEPS[trial["field"]],
                ", ".join(f"{name} {number}" for name, number in trial["setting"].items()),
                trial["fault"] or f"{trial['microseconds']:,.1f}",
                "kept" if trial["kept"] else "",
            ]
            for trial in layer["trials"]
        ]
        show_table(f"{layer['name']}, on {report['card']}", ["kernel", "setting", "microseconds", ""], rows)
        say(f"Caches of this shape now use {layer['file']}")
    say("\nThe first setting of each kernel is the default. Another is kept only if it is 2% faster.")


def _shapes(architecture: Architecture) -> list[tuple[int, int, int]]:
    """The head_dim, KV heads and group of each kind of layer that pages can hold."""
    layers = [layer for layer in architecture.layers if not layer.obstacle]
    if not layers:
        raise NotImplementedError(f"{architecture.name} has no layer that kvquant can quantize, so nothing to tune")
    return list(dict.fromkeys((x.key_dim, x.kv_heads, x.q_heads // x.kv_heads) for x in layers))


def tune(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A model id, a folder or a config. Default: Llama-3-8B's shape."),
    ] = None,
    formats: Formats = None,
    tp: Annotated[int, typer.Option(metavar="N", help="Tensor-parallel ranks, which divide the heads.")] = 1,
    dtype: Annotated[str, typer.Option(metavar="NAME", help="The model's: bfloat16, float16 or float32.")] = "bfloat16",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time the GPU kernels' launch settings on this card, and keep the fastest for later runs."""
    names = parse_formats(formats)
    architecture = Architecture.from_shape(*SYNTHETIC) if model is None else read_architecture(model)
    shapes = _shapes(architecture.per_rank(tp))

    from kvquant.kernels import backends
    from kvquant.kernels.settings import LayerKind

    where, precision = device_option(device), parse_dtype(dtype)
    try:
        card = backends.load(backends.choose("triton", where)).card_of(where)
    except ValueError as error:
        raise ValueError(f"only the GPU kernels have settings to tune, and {error}") from None

    from kvquant.kernels.triton import tuned
    from kvquant.measure import tuning

    layers = []
    with progress_bar() as start:
        for (head_dim, kv_heads, group), name in product(shapes, names):
            kind = LayerKind(checks.parse_record(head_dim, name), kv_heads, group, precision.itemsize)
            best, trials = tuning.tune(kind, precision, where, start(f"Timing {name}"))
            rows = [
                vars(x) | {"setting": x.setting._asdict(), "kept": x.setting == getattr(best, x.field)} for x in trials
            ]
            layers.append({"name": kind.name, "file": str(tuned.save(kind, card, best)), "trials": rows})
    (show_json if as_json else _show)({"card": card.name, "layers": layers})
