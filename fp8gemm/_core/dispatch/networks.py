"""The file beside a table that holds the weights of its models' corrections."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._support.files import StrPath, read_text

FORMAT_VERSION = 1


def path_beside(table: StrPath) -> Path:
    return Path(table).with_suffix(".networks.json")


def read_networks(table: StrPath) -> dict[str, Any]:
    """By name. The table's reader checks the weights."""
    path = path_beside(table)
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: this is not JSON: {error}") from None
    if not isinstance(content, dict) or not isinstance(networks := content.get("networks"), dict):
        raise ValueError(f"{path}: it has no networks")
    if (version := content.get("format")) != FORMAT_VERSION:
        raise ValueError(f"{path}: format is {version!r}, and this fp8gemm reads {FORMAT_VERSION}")
    return networks


def format_networks(networks: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """A line for each row of weights."""

    def members(lines: Mapping[str, str], indent: str) -> str:
        return ",\n".join(f"{indent}{json.dumps(name)}: {text}" for name, text in lines.items())

    bodies = {
        name: "{\n" + members({k: json.dumps(row) for k, row in rows.items()}, "    ") + "\n  }"
        for name, rows in networks.items()
    }
    return f'{{"format": {FORMAT_VERSION}, "networks": {{\n{members(bodies, "  ")}\n}}}}\n'
