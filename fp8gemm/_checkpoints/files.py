"""A checkpoint's files. Its tensors are mapped, so they cost no memory until they are read."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from .._support.files import read_text

_INDEX = "model.safetensors.index.json"


class Unserved(ValueError):
    """The checkpoint is sound, and another library may be able to run it."""


class Files:
    def __init__(self, folder: Path, paths: Iterable[Path] | None = None) -> None:
        """Without `paths`, they are those that the folder's index names."""
        from safetensors import SafetensorError, safe_open
        from safetensors.torch import load_file

        index = _read_index(folder / _INDEX) if (folder / _INDEX).exists() else {}
        paths = _shards(folder, index) if paths is None else list(paths)
        if {path.name for path in paths}.isdisjoint(index.values()):
            index = {}  # It is that of another variant.
        self.source: object = folder
        self.tensors: dict[str, Tensor] = {}
        self.header: dict[str, str] = {}
        self.stale: set[str] = set()  # Keys with a copy in a file that the index does not name.
        self._places: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self.header |= file.metadata() or {}
                content = load_file(path)
            except (OSError, SafetensorError) as error:
                raise ValueError(f"{path}: {error}") from error
            for key, tensor in content.items():
                if index.get(key, path.name) != path.name:
                    self.stale.add(key)
                elif key in self.tensors:
                    raise ValueError(f"{path}: {key} is also in {self._places[key].name}")
                else:
                    self.tensors[key], self._places[key] = tensor, path
        if lost := self.stale - self.tensors.keys():
            raise ValueError(f"{folder / _INDEX}: {min(lost)} is not in the file named for it")

    @classmethod
    def of(cls, tensors: dict[str, Tensor], source: object) -> Files:
        """For those that another library has read."""
        self = cls.__new__(cls)
        self.source, self.tensors, self.header = source, tensors, {}
        self.stale, self._places = set(), {}
        return self

    def error(self, key: str, problem: str, kind: type[ValueError] = ValueError) -> ValueError:
        return kind(f"{self._places.get(key, self.source)}: {key} {problem}")


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path}: this is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path}: this is not a JSON object")
    return content


def _read_index(path: Path) -> dict[str, str]:
    if not isinstance(places := read_object(path).get("weight_map"), dict):
        raise ValueError(f"{path}: it has no weight_map")
    return {key: str(name) for key, name in places.items()}


def _shards(folder: Path, index: dict[str, str]) -> list[Path]:
    if not index:
        return [folder / "model.safetensors"]
    present, names = {path.name: path for path in folder.iterdir()}, sorted(set(index.values()))
    if absent := [name for name in names if name not in present]:
        raise ValueError(f"{folder / _INDEX} names {absent[0]!r}, which is not a file beside it")
    return [present[name] for name in names]
