"""Lists of problems: CSV files, the log of a real run, and shapes typed on a command line."""

from __future__ import annotations

import csv
import difflib
import functools
import io
import itertools
import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from .._formats.granularities import MICRO_BLOCKS
from .._support.files import StrPath, read_text
from .._support.words import from_cell
from .problem import NO_BLOCKS, VOCABULARY, Problem, Variant

MAX_SHAPES = 200_000
_SIZES = ("m", "n", "k")
COLUMNS = (*_SIZES, "groups", *VOCABULARY)
# The last two are in the benchmark's reports, which are lists too.
_KNOWN_COLUMN = re.compile("|".join([*COLUMNS, "band", "config", r"\w+_us"]))
_MOST_TITLE_LINES = 100
_DELIMITERS = (",", ";", "\t", "|")


class Shape(NamedTuple):
    """A row of a list. `words` holds what the row says about the variant, which may be nothing."""

    m: int
    n: int
    k: int
    groups: int = 1
    words: tuple[tuple[str, str], ...] = ()
    band: str = ""

    def problems(self, variants: Sequence[Variant]) -> list[Problem]:
        """The row under each of `variants`, with the row's own words taking precedence."""
        own = dict(self.words)
        if own.get("blocks", NO_BLOCKS) != NO_BLOCKS:
            own.setdefault("recipe", "blockwise")
        elif "recipe" in own:
            own["blocks"] = NO_BLOCKS
        merged = dict.fromkeys(_overridden(variant, own) for variant in variants)
        return [Problem(self.m, self.n, self.k, variant, self.groups) for variant in merged]


def _overridden(variant: Variant, own: dict[str, str]) -> Variant:
    words, recipe = asdict(variant), own.get("recipe", variant.recipe)
    if recipe != variant.recipe and (variant.microscaled or recipe in MICRO_BLOCKS):
        del words["a_dtype"], words["b_dtype"]  # Another format has types of its own.
    if recipe in MICRO_BLOCKS and own.get("grouping") == "m":
        words["a_dtype"] = "bf16"  # Groups take nothing else.
    return Variant.of(**{**words, **own})


def parse_shape(text: str) -> Shape:
    """Reads MxNxK, or GxMxNxK for a batch."""
    parts = [part.strip() for part in re.split(r"[x\u00d7]", text.lower())]
    if len(parts) not in (3, 4):
        raise ValueError(f"the shape {text!r} is not of the form MxNxK")
    *groups, m, n, k = (parse_size(f"a size in {text!r}", part) for part in parts)
    return Shape(m, n, k, groups[0] if groups else 1)


def read_shapes(path: StrPath) -> list[Shape]:
    """Reads a CSV file with columns m, n and k; docs/tuning.md lists the optional ones."""
    text, shapes, names = read_text(path), dict[Shape, None](), list[str]()
    reader = csv.reader(io.StringIO(text), delimiter=_delimiter(text), skipinitialspace=True)
    parse = functools.cache(lambda row: _parse_row(dict(row)))  # Ranks log the same shapes.
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if found := _header(cells):  # A log has one for each process.
                if found != names:
                    _check_columns(path, names := found)
            elif names and any(cells[len(names) :]):
                raise ValueError("there are more cells than columns")
            elif names and any(cells):
                shapes[
                    parse(tuple((n, cell) for n, cell in zip(names, cells, strict=False) if cell))
                ] = None
            elif sum(cell.isdigit() for cell in cells) >= len(_SIZES):
                raise ValueError("these sizes come before a header with columns m, n and k")
            if len(shapes) > MAX_SHAPES:
                raise ValueError(f"there are more than {MAX_SHAPES} shapes")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    if not shapes:
        raise ValueError(f"{path}: there are no shapes under a header with columns m, n and k")
    return list(shapes)


def _delimiter(text: str) -> str:
    """The one with which a line is a header."""
    for line, mark in itertools.product(
        text.split("\n", _MOST_TITLE_LINES)[:_MOST_TITLE_LINES], _DELIMITERS
    ):
        if _header(line.replace('"', "").split(mark)):
            return mark
    return ","


def _header(cells: list[str]) -> list[str] | None:
    """It may start with #, as NumPy's does."""
    names = [cell.strip("# ").lower().replace(" ", "_").replace("-", "_") for cell in cells]
    return names if {*_SIZES} <= {*names} else None


def _check_columns(path: StrPath, names: list[str]) -> None:
    if twice := [name for name in COLUMNS if names.count(name) > 1]:
        raise ValueError(f"there are two columns named {twice[0]}")
    for name in (name for name in names if name and not _KNOWN_COLUMN.fullmatch(name)):
        if close := difflib.get_close_matches(name, COLUMNS, n=1, cutoff=0.85):
            raise ValueError(f"there is a column {name!r}; did you mean {close[0]!r}?")
        warnings.warn(f"{path}: the column {name!r} was left out", stacklevel=3)


def _parse_row(row: dict[str, str]) -> Shape:
    if {"total", "totals", "sum"} & {cell.lower() for cell in row.values()}:
        raise ValueError("a total is no shape; delete that row")
    if "\ufffd" in row.get("band", ""):
        raise ValueError("the band is not in UTF-8; save the file as that")
    m, n, k = (parse_size(name, row.get(name, "")) for name in _SIZES)
    words = tuple((name, row[name].lower()) for name in VOCABULARY if name in row)
    groups = parse_size("groups", row.get("groups", "1"))
    shape = Shape(m, n, k, groups, words, from_cell(row.get("band", "")).lower())
    shape.problems([Variant()])
    return shape


def parse_size(name: str, text: str) -> int:
    # Sizes are whole, so 4,096 and 4.096 can only mean thousands. 128.000 could mean either.
    if re.fullmatch(r"[0-9]{1,3}([,.\s'\u2019_][0-9]{3}){1,3}", text) and not text.endswith(".000"):
        return int(re.sub(r"\D", "", text))
    if whole := re.fullmatch(r"\+?([0-9]{1,10})([.,]0{1,2})?", text):
        return int(whole[1])
    raise ValueError(f"{name} is {text[:40]!r}; use a whole number, such as 4096")
