"""Lists of problems: CSV files, the log of a real run, and shapes typed on a command line."""

from __future__ import annotations

import csv
import fcntl
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import NamedTuple

from .._kernels.target import Target
from .._support.files import StrPath, read_text
from .problem import MICRO_BLOCKS, NO_BLOCKS, VOCABULARY, Problem, Variant

MAX_SHAPES = 200_000
_SIZES = ("m", "n", "k")
_LOG_COLUMNS = (*_SIZES, "groups", *VOCABULARY)
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # A spreadsheet's error is no comment.
_DELIMITERS = (",", ";", "\t", "|")

_logged: set[Problem] = set()
_log_lock = threading.Lock()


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
    return Variant.of(**{**words, **own})


def parse_shape(text: str) -> Shape:
    """Reads MxNxK, or GxMxNxK for a batch."""
    parts = re.split(r"\s*[x\u00d7]\s*", text.strip().lower())
    if len(parts) not in (3, 4):
        raise ValueError(f"the shape {text!r} is not of the form MxNxK")
    *groups, m, n, k = (parse_size(f"a size in {text!r}", part) for part in parts)
    return Shape(m, n, k, groups[0] if groups else 1)


def read_shapes(path: StrPath) -> list[Shape]:
    """Reads a CSV file with columns m, n and k; docs/tuning.md lists the optional ones."""
    shapes: list[Shape] = []
    for line, row in _rows(path):
        try:
            shapes.append(_parse_row(row))
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        if len(shapes) > MAX_SHAPES:
            raise ValueError(f"{path}: there are more than {MAX_SHAPES} shapes")
    if not shapes:
        raise ValueError(f"{path}: there are no shapes under a header with columns m, n and k")
    return list(dict.fromkeys(shapes))


def record(problem: Problem) -> None:
    """Adds a problem to the file that FP8GEMM_SHAPE_LOG names. Processes may share the file."""
    path = os.environ.get("FP8GEMM_SHAPE_LOG")
    if not path or problem in _logged or len(_logged) >= MAX_SHAPES:
        return
    cells = {**asdict(problem), **asdict(problem.variant)}
    with _log_lock:
        _logged.add(problem)
        try:
            with open(path, "a", encoding="utf-8", newline="") as log:
                fcntl.flock(log, fcntl.LOCK_EX)
                header = [] if log.seek(0, os.SEEK_END) else [_LOG_COLUMNS]
                csv.writer(log).writerows([*header, [cells[name] for name in _LOG_COLUMNS]])
        except OSError as error:
            warnings.warn(f"cannot write FP8GEMM_SHAPE_LOG={path}: {error.strerror}", stacklevel=2)


def build_command(problem: Problem, target: Target) -> str:
    words = asdict(problem.variant).items()
    options = " ".join(f"--{name.replace('_', '-')} {word}" for name, word in words)
    return (
        f"fp8gemm build --arch {target.arch.name} --sm-count {target.sm_count} "
        f"--shape {problem.shape} {options}"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _column_names(line: str, delimiter: str) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line, delimiter)]


def _rows(path: StrPath) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, without its repeats, blank rows and totals."""
    names: list[str] = []
    delimiter = ","
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if len(line) > csv.field_size_limit():
            raise ValueError(f"{path}, line {number}: the line is too long")
        if _COMMENT.match(line) or not line.strip(' \t",;|'):
            continue
        headers = (d for d in _DELIMITERS if d in line and {*_SIZES} <= {*_column_names(line, d)})
        if found := next(headers, None):
            delimiter, names = found, _column_names(line, found)
            if twice := [name for name in _LOG_COLUMNS if names.count(name) > 1]:
                raise ValueError(f"{path}, line {number}: there are two columns named {twice[0]}")
        elif names:
            cells = _cells(line, delimiter)
            if any(cells[len(names) :]):
                raise ValueError(f"{path}, line {number}: there are more cells than columns")
            if cells[0].lower() not in ("total", "totals", "sum"):
                yield number, {name: cell for name, cell in zip(names, cells, strict=False) if cell}


def _parse_row(row: dict[str, str]) -> Shape:
    m, n, k = (parse_size(name, row.get(name, "")) for name in _SIZES)
    words = tuple((name, row[name].lower()) for name in VOCABULARY if name in row)
    groups = parse_size("groups", row.get("groups", "1"))
    shape = Shape(m, n, k, groups, words, row.get("band", "").lower())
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
