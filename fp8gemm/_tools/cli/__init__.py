"""The `fp8gemm` command."""

from __future__ import annotations

import sys

import typer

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
app.add_typer(table_app, name="table")


def main() -> None:
    try:
        app(prog_name="fp8gemm")
    except (ValueError, RuntimeError, OSError) as error:
        sys.exit(f"fp8gemm: {error}")
