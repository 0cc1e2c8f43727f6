"""Reading files that people edit, and writing files that are never seen half-written."""

from __future__ import annotations

import json
import os
import re
import uuid
from pathlib import Path

StrPath = str | os.PathLike[str]
MAX_FILE_BYTES = 16 * 2**20

# What word processors and spreadsheets put in place of spaces and quotes.
_LOOKALIKES: dict[int, int | str | None] = dict(
    str.maketrans("\xa0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\ufeff\u200b\x1a")
)
# Bytes that are not UTF-8 come as escapes, and mean what they do on Windows.
_LOOKALIKES |= {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace").translate(_LOOKALIKES)
    for byte in range(0x80, 0x100)
}


def read_text(path: StrPath) -> str:
    """The file's text with plain newlines, whatever encoding and line ends it was saved with."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    text = data.decode(
        json.detect_encoding(data), errors="replace" if b"\0" in data else "surrogateescape"
    )
    if "\0" in text:
        raise ValueError(f"{path}: this is not a text file")
    return re.sub(r"\r+\n?", _as_newlines, text.translate(_LOOKALIKES))


def _as_newlines(ends: re.Match[str]) -> str:
    """Windows can double the carriage return before a newline."""
    return "\n" if ends[0].endswith("\n") else "\n" * len(ends[0])


def write_text(path: StrPath, text: str) -> None:
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
