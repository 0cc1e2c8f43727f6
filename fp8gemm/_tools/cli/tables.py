"""The commands that need no GPU: build, explain, table check and table fit."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from ..._core import dispatch
from ..._core.build import cache_folder
from ..._core.build.prebuild import build_all
from ..._core.dispatch.explanation import explain_problem
from ..._core.dispatch.layers import shipped_tables, user_tables
from ..._core.dispatch.networks import path_beside
from ..._core.dispatch.table import Table
from ..._core.dispatch.table_file import read_table
from ..._core.kernels.instance import SMALL_UNITS, Kernel
from ..._core.kernels.target import named_target
from ..._support.words import printable
from ..model_shapes import usual_variants
from ..tune.run import refit
from . import options


def build(
    arch: options.Arch = None,
    sizes: options.Sizes = None,
    shape: options.ShapeTexts = None,
    shapes: options.ShapeFile = None,
    model: options.Model = None,
    tensor_parallel: options.TensorParallel = 1,
    tokens: options.Tokens = None,
    sm_count: options.SmCount = None,
    recipe: options.Recipe = "rowwise,blockwise",
    blocks: options.Blocks = "none",
    accumulation: options.Accumulation = "fast,accurate",
    a_dtype: options.ADtype = None,
    b_dtype: options.BDtype = None,
    out_dtype: options.OutDtype = "bf16",
    grouping: options.Grouping = "none",
    epilogue: options.Epilogue = "plain",
    layers: Annotated[
        bool, typer.Option(help="Also all that converted models run with those recipes.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=0, help="Compilers at once; 0 for as many as fit.")] = 0,
) -> None:
    """Compile layers' small kernels, and the products that tables name or that shapes need."""
    target = named_target(arch, sm_count)
    variants = options.variants(
        recipe=recipe, blocks=blocks, accumulation=accumulation, grouping=grouping,
        a_dtype=a_dtype, b_dtype=b_dtype, out_dtype=out_dtype, epilogue=epilogue,
    )  # fmt: skip
    if rows := options.shapes(
        [*(sizes or ()), *(shape or ())], shapes, model, tensor_parallel, tokens, variants, target
    ):
        problems = (problem for row in rows for problem in row.problems(variants))
        needed = [(p.variant, dispatch.choose(p, target).config) for p in problems]
    else:
        tables = [
            t
            for t in (*user_tables(), *shipped_tables(target.arch.name))
            if t.arch.name == target.arch.name
        ]
        variants += (
            usual_variants(dict.fromkeys(v.recipe for v in variants), target) if layers else []
        )
        needed = [(v, config) for v in variants for t in tables for config in t.configs_for(v)]
    products = (Kernel.serving(target.arch, *pair) for pair in needed)
    others = (unit(target.arch) for unit in SMALL_UNITS)
    kernels = dict.fromkeys([*products, *others])
    start = time.monotonic()
    built = build_all(kernels, jobs=jobs)
    print(
        f"{len(kernels)} kernels for {target.arch.name} are ready in {cache_folder()}; "
        f"{built} were compiled, in {time.monotonic() - start:.0f} s."
    )


def explain(
    m: Annotated[str | None, typer.Argument(metavar="[MxNxK]...", help="Shapes, or M N K.")] = None,
    n: Annotated[str | None, typer.Argument(hidden=True, metavar="")] = None,
    k: Annotated[str | None, typer.Argument(hidden=True, metavar="")] = None,
    sizes: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    shape: options.ShapeTexts = None,
    shapes: options.ShapeFile = None,
    model: options.Model = None,
    tensor_parallel: options.TensorParallel = 1,
    tokens: options.Tokens = None,
    arch: options.Arch = None,
    sm_count: options.SmCount = None,
    groups: Annotated[int, typer.Option(help="Batches or groups; a grouped size is the mean.")] = 1,
    recipe: options.Recipe = "rowwise",
    blocks: options.Blocks = "none",
    accumulation: options.Accumulation = "accurate",
    a_dtype: options.ADtype = None,
    b_dtype: options.BDtype = None,
    out_dtype: options.OutDtype = "bf16",
    grouping: options.Grouping = "none",
    epilogue: options.Epilogue = "plain",
) -> None:
    """Show the configuration that a shape gets, and why. For a list or a model, a row each."""
    target = named_target(arch, sm_count)
    variants = options.variants(
        recipe=recipe, blocks=blocks, accumulation=accumulation, grouping=grouping,
        a_dtype=a_dtype, b_dtype=b_dtype, out_dtype=out_dtype, epilogue=epilogue,
    )  # fmt: skip
    texts = [text for text in (m, n, k, *(sizes or ())) if text is not None]
    if len(texts) == 3 and "x" not in "".join(texts).lower():
        texts = ["x".join(texts)]
    rows = options.shapes(
        [*texts, *(shape or ())], shapes, model, tensor_parallel, tokens, variants, target
    )
    if not rows:
        raise ValueError("name the shapes as MxNxK, or with --shapes or --model")
    rows = [row._replace(groups=groups) if row.groups == 1 else row for row in rows]
    for problem in dict.fromkeys(problem for row in rows for problem in row.problems(variants)):
        if shapes is None and model is None:
            print(f"{problem} on {target}:\n  {explain_problem(problem, target)}")
        else:
            print(
                f"{problem.shape:22} {problem.variant}: {dispatch.choose(problem, target).config}"
            )


def check(files: list[Path]) -> None:
    """Check table files for unknown keys, illegal configurations and rules that cannot match."""
    faults = []
    for file in files:
        try:
            print(_summary(read_table(file)))
        except ValueError as error:
            faults.append(str(error))
    if faults:
        raise ValueError("\n".join(faults))


def fit(
    measurements: Annotated[list[Path], typer.Argument(help="The tuner's, also as .xz.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The table to write.")],
) -> None:
    """Fit cost models to measurements that the tuner has made. It needs no GPU."""
    for path in (output, path_beside(output)):
        if path.exists():
            raise ValueError(f"{path} exists; choose another name")
    print(_summary(refit(measurements, output)))


def _summary(table: Table) -> str:
    scope = [table.arch.name, table.card, table.sm_count and f"{table.sm_count} SMs"]
    return printable(
        f"{table.name}: ok. Rules: {len(table.rules)}. Cost models: {len(table.models)}. "
        f"For {', '.join(map(str, filter(None, scope)))}; {table.basis}."
    )
