"""Lists of problems: CSV files, the log of a real run, and shapes typed on a command line."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import NamedTuple

from .._support.files import StrPath, read_text
from .._support.words import from_cell
from .problem import MICRO_BLOCKS, NO_BLOCKS, VOCABULARY, Problem, Variant

MAX_SHAPES = 200_000
_SIZES = ("m", "n", "k")
COLUMNS = (*_SIZES, "groups", *VOCABULARY)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # A spreadsheet's error is no comment.
_ONLY_NUMBERS = re.compile(r'[\s"]*+\d++(?:[\s",;|]++\d++){2,}+[\s",;|]*+')
_EXPECTED = {*COLUMNS, "band", "", "id", "index", "no.", "row"}  # Or plainly no sizes.
_MOST_NOTES = 5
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
    shapes: list[Shape] = []
    notes: list[str] = []
    unread: dict[str, None] = {}
    for line, row in _rows(path, notes):
        unread |= {n: None for n, cell in row.items() if n not in _EXPECTED and cell.isdigit()}
        try:
            shapes.append(_parse_row(row))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        if len(shapes) > MAX_SHAPES:
            raise ValueError(f"{path}: there are more than {MAX_SHAPES} shapes")
    if not shapes:
        raise ValueError(f"{path}: there are no shapes under a header with columns m, n and k")
    notes += [
        f"the column {name!r} was left out; if it counts batches, name it groups" for name in unread
    ]
    if notes:
        more = f"; and {len(notes) - _MOST_NOTES} more" * (len(notes) > _MOST_NOTES)
        warnings.warn(f"{path}: {'; '.join(notes[:_MOST_NOTES])}{more}", stacklevel=2)
    return list(dict.fromkeys(shapes))


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _column_names(line: str, delimiter: str) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line, delimiter)]


def _rows(path: StrPath, notes: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, without its repeats, blank rows, comments and totals. What is left
    out although it has sizes is noted."""
    names: list[str] = []
    delimiter, sums = ",", [0, 0, 0]
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if len(line) > csv.field_size_limit():
            raise ValueError(f"{path}, line {number}: the line is too long")
        if not line.strip(' \t",;|'):
            continue
        is_remark = bool(_COMMENT.match(line))
        if found := _header(line, is_remark and bool(names)):
            delimiter, names = found
            if twice := [name for name in COLUMNS if names.count(name) > 1]:
                raise ValueError(f"{path}, line {number}: there are two columns named {twice[0]}")
            continue
        if not names:
            if _ONLY_NUMBERS.fullmatch(line):
                notes.append(f"line {number} was left out, since it comes before the header")
            continue
        cells = _cells(line, delimiter)
        row = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
        sizes, is_total = _sizes(row), cells[0].lower() in ("total", "totals", "sum")
        if (is_remark or is_total) and (sizes is None or any(cells[len(names) :])):
            labelled = names[0] not in _SIZES
            if labelled and any(row.get(name, "")[:1].isdigit() for name in _SIZES):
                notes.append(f"line {number} was left out as a remark, since its sizes do not read")
        elif is_total and sizes == sums:
            notes.append(f"line {number} was left out as the total of the rows above it")
        elif any(cells[len(names) :]):
            raise ValueError(f"{path}, line {number}: there are more cells than columns")
        else:
            sums = [total + size for total, size in zip(sums, sizes or (0, 0, 0), strict=True)]
            yield number, row


def _header(line: str, is_remark: bool) -> tuple[str, list[str]] | None:
    """The delimiter and the columns' names. A first header may start with #, as NumPy's does."""
    for delimiter in _DELIMITERS:
        if delimiter in line and "k" in line.lower():
            first, *others = _column_names(line, delimiter)
            names = [first.lstrip("#_"), *others]
            if {*_SIZES} <= {*names} and not (is_remark and names[0]):
                return delimiter, names
    return None


def _sizes(row: dict[str, str]) -> list[int] | None:
    try:
        return [parse_size(name, row.get(name, "")) for name in _SIZES]
    except ValueError:
        return None


def _parse_row(row: dict[str, str]) -> Shape:
    m, n, k = (parse_size(name, row.get(name, "")) for name in _SIZES)
    words = tuple((name, row[name].lower()) for name in VOCABULARY if name in row)
    groups = parse_size("groups", row.get("groups", "1"))
    shape = Shape(m, n, k, groups, words, from_cell(row.get("band", "")).lower())
    shape.problems([Variant()])
    return shape


def parse_size(name: str, text: str) -> int:
    # Sizes are whole, so 4,096 and 4.096 can only mean thousands. 128.000 could mean either.
    if re.fullmatch(r"[0-9]{1,3}([,. '_][0-9]{3}){1,3}", text) and not text.endswith(".000"):
        return int(re.sub(r"\D", "", text))
    if whole := re.fullmatch(r"\+?([0-9]{1,10})([.,]0{1,2})?", text):
        return int(whole[1])
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+?0?[0-9]", text) and Decimal(text) % 1 == 0:
        return int(Decimal(text))
    raise ValueError(f"{name} is {text[:40]!r}; use a whole number, such as 4096")
