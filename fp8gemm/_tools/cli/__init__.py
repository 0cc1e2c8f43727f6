"""The `fp8gemm` command."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

import fp8gemm

from ..._support.words import printable
from . import diagnosis, measuring, tables

app = typer.Typer(
    help="Fast FP8 matrix multiplies for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    diagnosis.demo,
    diagnosis.doctor,
    tables.build,
    tables.explain,
    measuring.tune,
    measuring.bench,
):
    app.command()(command)
table_app = typer.Typer(help="Work with dispatch tables.", no_args_is_help=True)
table_app.command()(tables.check)
table_app.command()(tables.fit)
app.add_typer(table_app, name="table")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fp8gemm {fp8gemm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(printable(f"fp8gemm: {message}"), file=sys.stderr)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="fp8gemm")
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(printable(f"fp8gemm: {error}"))
