"""Reading files that people edit, and writing files that are never seen half-written."""

from __future__ import annotations

import io
import json
import os
import uuid
from pathlib import Path

StrPath = str | os.PathLike[str]
MAX_FILE_BYTES = 16 * 2**20


def read_text(path: StrPath) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with plain newlines. Other bytes become U+FFFD."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file is larger than {MAX_FILE_BYTES // 2**20} MiB")
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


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
