"""The tuner: measures problems on the current GPU and writes a dispatch table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..._core.problem import Variant
from ..._core.shape_list import Shape, read_shapes
from ..._formats.recipe import Recipe
from ..._support.files import StrPath

if TYPE_CHECKING:
    from .report import Report


def tune(
    shapes: Iterable[Sequence[int]] | StrPath,
    output: StrPath,
    *,
    recipe: Recipe | str = "rowwise",
    use_fast_accum: bool = False,
    budget_seconds: float | None = None,
    exhaustive: bool = False,
) -> Report:
    """Times configurations on the current GPU, and writes a table for `load_table`.

    Args:
        shapes: (M, N, K) triples, or the path of a CSV file or a shape log.
        output: The table to write. Measurements are kept beside it, so a second run resumes.
        recipe: The recipe of shapes that do not name their own.
        budget_seconds: No shape is started after this much time spent measuring.
        exhaustive: Times every legal configuration, not only the cost model's favourites.

    Returns:
        A report to print, whose `gain_over_tables` and `gain_over_torch` are geometric means.
    """
    from .run import run

    variant = Variant.for_recipe(recipe, use_fast_accum)
    rows = (
        map(_shape, shapes)
        if isinstance(shapes, Iterable) and not isinstance(shapes, str)
        else read_shapes(shapes)
    )
    problems = [problem for row in rows for problem in row.problems([variant])]
    return run(problems, output, budget_seconds, exhaustive)


def _shape(sizes: Sequence[int]) -> Shape:
    if not isinstance(sizes, Sequence) or len(sizes) != 3:
        raise ValueError(f"the shape {sizes!r} is not of the form (M, N, K)")
    return Shape(sizes[0], sizes[1], sizes[2])
