"""Reads and checks table files. docs/dispatch.md describes the format."""

from __future__ import annotations

import functools
import math
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..._migrations import stored_config, stored_correction
from ..._support.files import StrPath, read_text
from ..._support.words import parse_flag, parse_integer, parse_word, reject_unknown_keys
from ..config import Config
from ..kernels import Architecture, architecture_named
from ..kernels.target import MAX_SM_COUNT
from ..problem import MAX_DIMENSION, VOCABULARY
from .cost_model import COEFFICIENTS, SHARE_COEFFICIENTS, CostModel
from .networks import path_beside, read_networks
from .quantities import NAMES
from .reachability import first_unreachable
from .table import ANY_SIZE, SIZES, Condition, Region, Rule, Table

FORMAT_VERSION = 2
MAX_ENTRIES = 20_000
_LARGEST = 1e6
_MAX_DOTS = 1000  # tomllib's memory grows with the square of a dotted key's length
_CONDITION_KEYS = (*VOCABULARY, *SIZES)


class TableError(ValueError):
    """A table cannot be used. The message gives file, entry and reason."""


def read_table(path: StrPath) -> Table:
    try:
        text = read_text(path)
    except ValueError as error:
        raise TableError(str(error)) from None
    try:
        if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):
            raise ValueError(f"a line has more than {_MAX_DOTS} dots; it is nested too deeply")
        return _parse_table(str(path), _lower_keys(tomllib.loads(text)))
    except ValueError as error:
        raise TableError(f"{path}: {error}") from None
    except RecursionError:
        raise TableError(f"{path}: the file is nested too deeply") from None


@contextmanager
def _inside(entry: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{entry}: {error}") from None


def _lower_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    lowered: dict[str, Any] = {}
    for key, item in value.items():
        if key.strip().lower() in lowered:
            raise ValueError(f"{key!r} is written in two ways; use one letter case for it")
        lowered[key.strip().lower()] = _lower_keys(item)
    return lowered


def _parse_table(name: str, data: dict[str, Any]) -> Table:
    if "format" not in data:
        raise ValueError(f"the table must start with format = {FORMAT_VERSION}")
    if (version := parse_integer("format", data["format"], 1, 2**31)) > FORMAT_VERSION:
        raise ValueError(
            f"format {version} is newer than this fp8gemm reads ({FORMAT_VERSION}); upgrade fp8gemm"
        )
    keys = ("format", "arch", "card", "sm_count", "measured_on", "rule", "model", "torch_is_faster")
    reject_unknown_keys(data, keys, "the table")
    arch = architecture_named(data.get("arch"))
    sm_count = data.get("sm_count")
    networks = functools.cache(lambda: read_networks(name))
    table = Table(
        name,
        arch,
        card=_optional_text(data, "card"),
        sm_count=None if sm_count is None else parse_integer("sm_count", sm_count, 1, MAX_SM_COUNT),
        measured_on=_optional_text(data, "measured_on"),
        rules=_entries(data, "rule", lambda entry: _parse_rule(entry, arch)),
        models=_entries(data, "model", lambda entry: _parse_model(entry, arch, networks, name)),
        torch_is_faster=_entries(data, "torch_is_faster", _parse_region),
    )
    if unreachable := first_unreachable(table):
        raise ValueError(unreachable)
    return table


def _optional_text(data: dict[str, Any], key: str) -> str | None:
    if not isinstance(text := data.get(key, ""), str):
        raise ValueError(f"{key} is {text!r}; use text in quotes")
    return text.strip() or None


def _entries(
    data: dict[str, Any], key: str, parse: Callable[[dict[str, Any]], Any]
) -> tuple[Any, ...]:
    entries = data.get(key, [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"{key} must be a list of tables, as [[{key}]] makes")
    if len(entries) > MAX_ENTRIES:
        raise ValueError(f"there are more than {MAX_ENTRIES} entries under {key}")
    parsed = []
    for number, entry in enumerate(entries, start=1):
        with _inside(f"{key} {number}"):
            parsed.append(parse(entry))
    return tuple(parsed)


def _parse_rule(entry: dict[str, Any], arch: Architecture) -> Rule:
    reject_unknown_keys(entry, (*_CONDITION_KEYS, "config", "torch_is_faster"), "it")
    if "config" not in entry:
        raise ValueError("it has no config")
    condition = _parse_condition(entry)
    config = _legal_config(entry["config"], condition, arch)
    return Rule(
        condition, config, parse_flag("torch_is_faster", entry.get("torch_is_faster", False))
    )


def _parse_region(entry: dict[str, Any]) -> Region:
    name = "results_per_sm"
    reject_unknown_keys(entry, (*_CONDITION_KEYS, name), "it")
    results = _parse_range(name, entry[name]) if name in entry else ANY_SIZE
    return Region(_parse_condition(entry), results)


def _parse_model(
    entry: dict[str, Any], arch: Architecture, networks: Callable[[], dict[str, Any]], path: str
) -> tuple[Condition, CostModel]:
    keys = (*_CONDITION_KEYS, "coarse_m", "candidates", "coefficients", "correction")
    reject_unknown_keys(entry, keys, "it")
    if isinstance(network := entry.get("correction"), str):
        if network not in networks():
            raise ValueError(f"{path_beside(path)} has no network named {network!r}")
        entry = {**entry, "correction": networks()[network]}
    condition = _parse_condition(entry)
    candidates = _entries(
        entry, "candidates", lambda fields: _legal_config(fields, condition, arch)
    )
    if not candidates:
        raise ValueError("it has no candidates")
    coefficients = _section(entry, "coefficients", (*COEFFICIENTS, *SHARE_COEFFICIENTS))
    for name, value in coefficients.items():
        if not _is_number(value) or value <= 0:
            raise ValueError(f"{name} is {value!r}; use a positive number up to {_LARGEST:g}")
    entry = {**entry, "correction": stored_correction(entry.get("correction", {}))}
    correction = _section(entry, "correction", (*NAMES, "bias", "output"))
    if correction and not (
        {"bias", "output"} <= correction.keys()
        and all(isinstance(row, list) and all(map(_is_number, row)) for row in correction.values())
        and len(set(map(len, correction.values()))) == 1
    ):
        raise ValueError(
            "correction takes equally long lists of numbers, bias and output among them"
        )
    weights = {name: tuple(row) for name, row in correction.items()}
    coarse_m = parse_flag("coarse_m", entry.get("coarse_m", False))
    return condition, CostModel(candidates, coefficients, weights, coarse_m)


def _section(entry: dict[str, Any], name: str, keys: Iterable[str]) -> dict[str, Any]:
    if not isinstance(section := entry.get(name, {}), dict):
        raise ValueError(f"{name} must be a table, as [model.{name}] makes")
    reject_unknown_keys(section, keys, name)
    return section


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _LARGEST


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_condition(entry: dict[str, Any]) -> Condition:
    condition = Condition(
        {name: _parse_range(name, entry[name]) for name in SIZES if name in entry},
        {
            name: tuple(parse_word(name, word, words) for word in _listed(entry[name]))
            for name, words in VOCABULARY.items()
            if name in entry
        },
    )
    if not condition.variants():
        raise ValueError(
            "it can never match: no call has that recipe, blocks, accumulation and types "
            "(blocks go with the blockwise recipe, whose accumulation is always accurate)"
        )
    return condition


def _parse_range(name: str, value: Any) -> tuple[int, int]:
    if len(bounds := _listed(value)) not in (1, 2):
        raise ValueError(f"{name} is {bounds}; use a size, or [smallest, largest]")
    low = parse_integer(name, bounds[0], 1, MAX_DIMENSION)
    high = parse_integer(
        name, MAX_DIMENSION if bounds[-1] == math.inf else bounds[-1], 1, MAX_DIMENSION
    )
    if low > high:
        raise ValueError(f"it can never match: {name} runs from {low} down to {high}")
    return low, high


def _legal_config(fields: object, condition: Condition, arch: Architecture) -> Config:
    """An entry is passed over for the variants that cannot run it, but some variant has to."""
    config = Config.parse(stored_config(fields, arch.name), arch.name)
    variants = condition.variants()
    if all(arch.why_illegal(config, variant) for variant in variants):
        is_for_weights = config.family in ("dequantizing", "requantizing", "gemv")
        meant = variants[-1 if is_for_weights else 0]
        raise ValueError(f"{config} is illegal: {arch.why_illegal(config, meant)}")
    return config
