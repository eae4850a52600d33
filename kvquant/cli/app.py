"""The entry point."""

from __future__ import annotations

import os
import sys

import typer

from kvquant.cli.bench import bench
from kvquant.cli.common import printable
from kvquant.cli.estimate import estimate
from kvquant.cli.quality import quality
from kvquant.cli.tune import tune
from kvquant.format.errors import OutOfPagesError

app = typer.Typer(
    help="A paged KV cache at INT8, FP8 or INT4: its bytes, its error and its speed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in bench, quality, estimate, tune:
    app.command()(command)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app()
    except (ValueError, NotImplementedError, ImportError, OSError, OutOfPagesError) as error:
        print(f"kvquant: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        sys.exit(1)
