"""Reading files that people edit, and writing files that are never seen half-written."""

from __future__ import annotations

import codecs
import os
import re
import uuid
from pathlib import Path

StrPath = str | os.PathLike[str]
MAX_FILE_BYTES = 16 * 2**20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What word processors and spreadsheets put in place of spaces and quotes.
_LOOKALIKES = str.maketrans("\xa0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\ufeff\u200b\x1a")


def read_text(path: StrPath) -> str:
    """The file's text with plain newlines, whatever encoding and line ends it was saved with."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise ValueError(f"{path}: this is not a text file")
    return re.sub(r"\r+\n|\r", "\n", text.translate(_LOOKALIKES))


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
