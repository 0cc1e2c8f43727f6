"""The commands that need no GPU: build, explain and table check."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from ... import _build as _store
from ... import _dispatch
from ..._build.prebuild import build_all
from ..._dispatch.layers import shipped_tables, user_tables
from ..._dispatch.table_file import read_table
from ..._kernels.target import named_target
from ..._problem.problem import Problem
from . import options


def build(
    arch: options.Arch = None,
    shape: options.ShapeTexts = None,
    shapes: options.ShapeFile = None,
    sm_count: options.SmCount = None,
    recipe: options.Recipe = "rowwise,blockwise",
    blocks: options.Blocks = "none",
    accumulation: options.Accumulation = "fast,accurate",
    a_dtype: options.ADtype = None,
    b_dtype: options.BDtype = None,
    out_dtype: options.OutDtype = "bf16",
    grouping: options.Grouping = "none",
    jobs: Annotated[int, typer.Option(min=0, help="Compilers at once; 0 for as many as fit.")] = 0,
) -> None:
    """Compile the quantisers, and all kernels that the tables name or that some shapes need."""
    target = named_target(arch, sm_count)
    variants = options.variants(
        recipe=recipe, blocks=blocks, accumulation=accumulation, grouping=grouping,
        a_dtype=a_dtype, b_dtype=b_dtype, out_dtype=out_dtype,
    )  # fmt: skip
    if rows := options.shapes(shape, shapes):
        problems = (problem for row in rows for problem in row.problems(variants))
        needed = [(p.variant, _dispatch.choose(p, target).config) for p in problems]
    else:
        tables = [
            t
            for t in (*user_tables(), *shipped_tables(target.arch.name))
            if t.arch.name == target.arch.name
        ]
        needed = [(v, config) for v in variants for t in tables for config in t.configs_for(v)]
    products = (_store.Kernel.serving(target.arch, *pair) for pair in needed)
    kernels = dict.fromkeys([*products, _store.Quantizers(target.arch)])
    start = time.monotonic()
    built = build_all(kernels, jobs=jobs)
    print(
        f"{len(kernels)} kernels for {target.arch.name} are ready in {_store.cache_folder()}; "
        f"{built} were compiled, in {time.monotonic() - start:.0f} s."
    )


def explain(
    m: int,
    n: int,
    k: int,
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
) -> None:
    """Show the configuration that a shape gets, and the table and rule behind it."""
    target = named_target(arch, sm_count)
    variants = options.variants(
        recipe=recipe, blocks=blocks, accumulation=accumulation, grouping=grouping,
        a_dtype=a_dtype, b_dtype=b_dtype, out_dtype=out_dtype,
    )  # fmt: skip
    for problem in (Problem(m, n, k, variant, groups) for variant in variants):
        print(f"{problem} on {target}:\n  {_dispatch.choose(problem, target)}")


def check(files: list[Path]) -> None:
    """Check table files for unknown keys, illegal configurations and rules that cannot match."""
    for file in files:
        table = read_table(file)
        scope = [table.arch.name, table.card, table.sm_count and f"{table.sm_count} SMs"]
        print(
            f"{file}: ok. Rules: {len(table.rules)}. Cost models: {len(table.models)}. "
            f"For {', '.join(map(str, filter(None, scope)))}; {table.basis}."
        )
