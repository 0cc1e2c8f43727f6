"""The options with which several commands name problems."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from ..._core.kernels.target import Target, named_target
from ..._core.problem import NO_BLOCKS, VOCABULARY, Variant
from ..._core.shape_list import Shape, parse_shape, parse_size, read_shapes
from ..._support.words import parse_word
from ..model_shapes import model_shapes


def _words(field: str, purpose: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        help=f"{purpose}: {', '.join(VOCABULARY[field])}. Commas give several.", metavar="WORDS"
    )
    return option


Recipe = Annotated[str, _words("recipe", "How scales apply")]
Blocks = Annotated[str, _words("blocks", "The scale blocks of A and B")]
Accumulation = Annotated[str, _words("accumulation", "How sums are kept")]
ADtype = Annotated[str | None, _words("a_dtype", "The type of A, by default the recipe's")]
BDtype = Annotated[str | None, _words("b_dtype", "The type of B, by default the recipe's")]
OutDtype = Annotated[str, _words("out_dtype", "The type of the output")]
Grouping = Annotated[str, _words("grouping", "What groups divide")]
Epilogue = Annotated[str, _words("epilogue", "What follows the sums")]
Sizes = Annotated[
    list[str] | None, typer.Argument(metavar="[MxNxK]...", help="Shapes; GxMxNxK for a batch.")
]
Model = Annotated[
    Path | None, typer.Option(help="A config.json of transformers or diffusers, or its folder.")
]
TensorParallel = Annotated[int, typer.Option(help="Ranks that share the model.")]
Tokens = Annotated[str | None, typer.Option(help="The values of M for the model, with commas.")]
ShapeTexts = Annotated[
    list[str] | None, typer.Option("--shape", help="MxNxK, or GxMxNxK for a batch. Repeatable.")
]
ShapeFile = Annotated[
    Path | None, typer.Option("--shapes", help="A CSV file of shapes, or a shape log.")
]
Arch = Annotated[str | None, typer.Option(help="The architecture; the GPU's by default.")]
SmCount = Annotated[int | None, typer.Option(help="How many SMs may be used.")]


def variants(**given: str | None) -> list[Variant]:
    """Every combination of the comma-separated words given for each field of a Variant."""
    lists = {field: text for field, text in given.items() if text is not None}
    choices = [
        [parse_word(field, word, VOCABULARY[field]) for word in text.split(",")]
        for field, text in lists.items()
    ]
    combinations = [dict(zip(lists, words, strict=True)) for words in itertools.product(*choices)]
    if any(words["recipe"] == "blockwise" for words in combinations):
        for words in combinations:
            if words["recipe"] != "blockwise":
                words["blocks"] = NO_BLOCKS
    return list(dict.fromkeys(Variant.of(**words) for words in combinations))


def shapes(
    texts: Sequence[str],
    file: Path | None,
    model: Path | None,
    ranks: int,
    tokens: str | None,
    variants: Sequence[Variant],
    target: Target | None = None,
) -> list[Shape]:
    rows = [*map(parse_shape, texts), *(read_shapes(file) if file else ())]
    if model is not None:
        given = () if tokens is None else tokens.split(",")
        sizes = [parse_size("a value in --tokens", text.strip()) for text in given]
        rows += model_shapes(model, ranks, sizes, variants, target or named_target())
    elif ranks != 1 or tokens is not None:
        warnings.warn("--tensor-parallel and --tokens take effect only with --model", stacklevel=2)
    return rows
