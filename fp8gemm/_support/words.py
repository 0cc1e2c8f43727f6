"""Single values that users write: how they are checked, and how they are shown again."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"['\s]*[=+@-]")


def reject_unknown_keys(keys: Iterable[object], known: Iterable[str], where: str) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            advice = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
            raise ValueError(f"{where} has an unknown key {key!r}; {advice}")


def parse_word(name: str, value: object, words: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in words:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(words)}")
    return str(word)


def parse_integer(name: str, value: object, low: int, high: int) -> int:
    """NumPy's integers count, and truth values do not."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not low <= int(value) <= high:  # type: ignore[call-overload]
        raise ValueError(f"{name} is {value!r}; use an integer from {low} to {high}")
    return int(value)  # type: ignore[call-overload, no-any-return]


def parse_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; use true or false")
    return value


def printable(text: object) -> str:
    """Text from a file, with what would steer a terminal spelt out."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def as_cell(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
