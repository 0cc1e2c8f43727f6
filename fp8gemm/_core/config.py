"""One kernel configuration. Table entries, kernel names and C++ instances all derive from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._formats.granularities import BLOCK
from .._support.words import parse_flag, parse_integer, parse_word, reject_unknown_keys

FAMILIES = ("persistent", "dequantizing", "requantizing", "gemv", "mma_sync", "collective")
_WORDS = {
    "family": FAMILIES,
    "schedule": ("cooperative", "pingpong"),
    "raster": ("auto", "m", "n"),
}
_RANGES = {"swizzle": (0, 1024), "split_k": (1, 8), "stages": (0, 16)}


@dataclass(frozen=True)
class Config(Mapping[str, Any]):
    """How to run a problem; docs/dispatch.md describes the fields. It reads as a mapping."""

    tile: tuple[int, int, int]
    family: str = "persistent"
    cluster: tuple[int, int] = (1, 1)
    schedule: str = "cooperative"
    transposed: bool = False
    split_k: int = 1
    stream_k: bool = False
    swizzle: int = 0
    raster: str = "auto"
    stages: int = 0
    share_sm: bool = False
    dependent_launch: bool = True

    @classmethod
    def parse(cls, entries: object, arch: str = "sm90") -> Config:
        """Checks a user's mapping. Only integers and known words get past this point."""
        if not isinstance(entries, Mapping):
            raise ValueError(f"config is {entries!r}; use a mapping such as {{'tile': (128, 128)}}")
        reject_unknown_keys(entries, _FIELDS, "config")
        if "tile" not in entries:
            raise ValueError("config has no tile")
        parsed = {name: _parse_field(name, value) for name, value in entries.items()}
        return cls(**{"family": "persistent" if arch == "sm90" else "mma_sync", **parsed})

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.split_k

    def changed_fields(self) -> dict[str, Any]:
        """The shortest mapping that parses back to this configuration."""
        return {f.name: self[f.name] for f in fields(self) if self[f.name] != f.default}

    def __getitem__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(_FIELDS)

    def __len__(self) -> int:
        return len(_FIELDS)

    def __str__(self) -> str:
        words = [self.family, "x".join(map(str, self.tile)), self.schedule]
        words.append(f"cluster={self.cluster[0]}x{self.cluster[1]}")
        for name, value in self.changed_fields().items():
            if name not in ("family", "tile", "schedule", "cluster"):
                words.append(name if value is True else f"{name}={value}")
        return " ".join(words)


_FIELDS = tuple(field.name for field in fields(Config))


def _parse_field(name: str, value: object) -> Any:
    if name in _WORDS:
        return parse_word(name, value, _WORDS[name])
    if name in _RANGES:
        return parse_integer(name, value, *_RANGES[name])
    if name == "cluster":
        return _parse_sizes(name, value, (2,), 8, "[M, N]")
    if name == "tile":
        return (*_parse_sizes(name, value, (2, 3), 512, "[M, N] or [M, N, K]"), BLOCK)[:3]
    return parse_flag(name, value)


def _parse_sizes(
    name: str, value: object, lengths: tuple[int, ...], high: int, form: str
) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) not in lengths:
        raise ValueError(f"{name} is {value!r}; use {form}")
    return tuple(parse_integer(f"a size in {name}", size, 1, high) for size in value)
