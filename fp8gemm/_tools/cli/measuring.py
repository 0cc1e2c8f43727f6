"""The commands that time kernels: tune and bench."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ..._core.kernels.target import current_target
from ..._core.shape_list import Shape
from ..._support.words import parse_word
from ..bench import measure, peers, report
from ..bench import quantizers as quantizer_bench
from ..bench.suites import SUITES, band_of
from ..tune.run import run
from . import options

Suite = Annotated[list[str] | None, typer.Option(help=f"Repeatable: {', '.join(SUITES)}.")]


def tune(
    output: Annotated[Path, typer.Option("--output", "-o", help="The table to write.")],
    sizes: options.Sizes = None,
    shape: options.ShapeTexts = None,
    shapes: options.ShapeFile = None,
    model: options.Model = None,
    tensor_parallel: options.TensorParallel = 1,
    tokens: options.Tokens = None,
    suite: Suite = None,
    recipe: options.Recipe = "rowwise",
    blocks: options.Blocks = "none",
    accumulation: options.Accumulation = "accurate",
    a_dtype: options.ADtype = None,
    b_dtype: options.BDtype = None,
    out_dtype: options.OutDtype = "bf16",
    grouping: options.Grouping = "none",
    epilogue: options.Epilogue = "plain",
    budget: Annotated[float | None, typer.Option(help="Seconds to spend measuring.")] = None,
    exhaustive: Annotated[bool, typer.Option(help="Time every legal configuration.")] = False,
    fit: Annotated[bool, typer.Option(help="Also fit a cost model, for all other shapes.")] = False,
) -> None:
    """Find the fastest configurations on this GPU, and write them to a table."""
    variants = options.variants(
        recipe=recipe, blocks=blocks, accumulation=accumulation, grouping=grouping,
        a_dtype=a_dtype, b_dtype=b_dtype, out_dtype=out_dtype, epilogue=epilogue,
    )  # fmt: skip
    rows = options.shapes(
        [*(sizes or ()), *(shape or ())], shapes, model, tensor_parallel, tokens, variants
    ) + _suite_shapes(suite)
    if not rows:
        raise ValueError("name the shapes to tune as MxNxK, or with --shapes, --suite or --model")
    problems = dict.fromkeys(problem for row in rows for problem in row.problems(variants))
    print(run(list(problems), output, budget, exhaustive, fit))


def bench(
    suite: Suite = None,
    sizes: options.Sizes = None,
    shape: options.ShapeTexts = None,
    shapes: options.ShapeFile = None,
    model: options.Model = None,
    tensor_parallel: options.TensorParallel = 1,
    tokens: options.Tokens = None,
    recipe: options.Recipe = "rowwise,blockwise",
    blocks: options.Blocks = "none",
    accumulation: options.Accumulation = "fast,accurate",
    a_dtype: options.ADtype = None,
    b_dtype: options.BDtype = None,
    out_dtype: options.OutDtype = "bf16",
    grouping: options.Grouping = "none",
    epilogue: options.Epilogue = "plain",
    elementwise: Annotated[
        bool, typer.Option(help="Put an ordinary kernel after each call.")
    ] = False,
    skewed: Annotated[bool, typer.Option(help="Route rows to experts unevenly.")] = False,
    quantizers: Annotated[bool, typer.Option(help="Time the quantisers instead.")] = False,
    csv: Annotated[Path | None, typer.Option(help="Write every timing here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the bands here (.png, .svg).")] = None,
) -> None:
    """Time fp8gemm against every installed peer. The default is the standard suite."""
    if quantizers:
        if suite or sizes or shape or shapes or model or csv or plot:
            raise ValueError("--quantizers has shapes of its own, and prints only a table")
        Console().print(quantizer_bench.table(current_target("the benchmark").card))
        return
    variants = options.variants(
        recipe=recipe, blocks=blocks, accumulation=accumulation, grouping=grouping,
        a_dtype=a_dtype, b_dtype=b_dtype, out_dtype=out_dtype, epilogue=epilogue,
    )  # fmt: skip
    rows = (
        options.shapes(
            [*(sizes or ()), *(shape or ())], shapes, model, tensor_parallel, tokens, variants
        )
        + _suite_shapes(suite)
        or SUITES["standard"]
    )
    bands = dict.fromkeys(
        (p, row.band or band_of(row.m)) for v in variants for row in rows for p in row.problems([v])
    )
    for path in filter(None, (csv, plot)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: its folder does not exist")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    target = current_target("the benchmark")

    results = list(measure.measure(list(bands), target, elementwise, skewed))
    if csv is not None:
        report.write_csv(results, csv)
    Console(width=max(Console().width, 130)).print(report.band_table(results, target.card))
    for result in results:
        if wrong := [name for name, failure in result.failures.items() if failure == "wrong"]:
            print(f"Left out for a wrong result on {result.problem}: {', '.join(wrong)}")
    if absent := [name for name in peers.NAMES if name not in peers.installed()]:
        print(f"Not installed, so not compared: {', '.join(absent)}")
    host = ", ".join(f"{name} {time:.1f} us" for name, time in measure.measure_host_time().items())
    print(f"Host time per eager call: {host}")
    if plot is not None:
        report.plot(results, target.card, plot)


def _suite_shapes(names: list[str] | None) -> list[Shape]:
    return [row for name in names or () for row in SUITES[parse_word("suite", name, tuple(SUITES))]]
