"""The options, tables and progress bar that the subcommands share."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvquant.format import checks
from kvquant.format.layout import FORMATS
from kvquant.format.units import parse_count

SYNTHETIC = 32, 8, 128, 32  # Llama-3-8B's layers, KV heads, head_dim and query heads
COUNT_HELP = "k is 1,024 and M is 1,048,576."
Formats = Annotated[
    list[str] | None,
    typer.Option(
        "--format", help="int8, fp8, int4 (by default all three), exact, or keys/values such as int8/int4. Repeatable."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also draw a plot, as .png, .svg or .pdf. Needs matplotlib.")
]
Device = Annotated[str | None, typer.Option(help="A torch device. Default: cuda if there is one, else cpu.")]
Backend = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="triton, cpu or reference. Default: triton on cuda, and cpu on a CPU."),
]
TextFile = Annotated[
    Path | None, typer.Option("--text", metavar="FILE", help="UTF-8 text. Default: Python's language reference.")
]


def parse_formats(given: list[str] | None) -> list[str]:
    names = [name.strip().lower() for option in given or FORMATS for name in option.split(",")]
    for name in names:
        checks.parse_format(name)
    return list(dict.fromkeys(names))


def parse_dtype(name: str | None) -> Any:
    """A torch dtype, or None."""
    import torch

    short = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    if name is None:
        return None
    plain = name.strip().lower().removeprefix("torch.")
    if plain not in (*short, *short.values()):
        raise ValueError(f"--dtype must be float32, bfloat16 or float16, got {name!r}")
    return getattr(torch, short.get(plain, plain))


def device_option(name: str | None) -> Any:
    """A torch device that can compute here."""
    from kvquant.ops.devices import parse_device

    try:
        device = parse_device(name)
    except (RuntimeError, AssertionError, ImportError):  # torch's ways to say that it was built without the device
        device = None
    if device is None or device.type == "meta":
        raise ValueError(f"--device must be one that this torch can compute on, such as cpu or cuda:0, got {name!r}")
    return device


def count_option(name: str, text: str, low: int, high: int) -> int:
    return checks.whole(name, parse_count(name, text), low, high)


def show_kl(result: dict[str, Any]) -> str:
    spread = "" if result["kl_error"] is None else f" ± {1e3 * result['kl_error']:.2g}"
    return f"{1e3 * result['kl']:.3g}{spread}"


def printable(text: str) -> str:
    """With control characters written out, so that a name cannot steer the terminal."""
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)


def say(text: str = "") -> None:
    """Model names and paths are text, never markup."""
    Console(soft_wrap=True).print(Text(printable(text)))


def show_table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if i else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say(f"\n{title}")
    console = Console()
    Console(width=console.width if console.is_terminal else 200).print(table)


def show_json(data: Any) -> None:
    """A figure that is not finite becomes null, since JSON has no NaN."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda name: None), indent=2))


@contextmanager
def progress_bar() -> Iterator[Callable[[str], Callable[[float], None]]]:
    """Yields a function that starts a task. That returns a function to advance it by a share of the whole."""
    from rich.progress import Progress, TimeElapsedColumn

    with Progress(*Progress.get_default_columns()[:3], TimeElapsedColumn(), console=Console(stderr=True)) as progress:

        def start(label: str) -> Callable[[float], None]:
            task = progress.add_task(label, total=1 - 1e-9)
            return lambda share: progress.advance(task, share)

        yield start
