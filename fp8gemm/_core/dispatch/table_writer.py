"""Writes table files."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..._support.files import StrPath, write_text
from ..problem import MAX_DIMENSION
from .networks import format_networks, path_beside
from .table import Condition, Table
from .table_file import FORMAT_VERSION


def write_table(path: StrPath, table: Table, network_names: Sequence[str] = ()) -> None:
    """With a name for each model, their corrections go into a file of their own beside it."""
    models = zip(network_names, table.models, strict=False)
    if networks := {name: model.correction for name, (_, model) in models if model.correction}:
        write_text(path_beside(path), format_networks(networks))
    write_text(path, format_table(table, network_names))


def format_table(table: Table, network_names: Sequence[str] = ()) -> str:
    header = {
        "format": FORMAT_VERSION,
        "arch": table.arch.name,
        "card": table.card,
        "sm_count": table.sm_count,
        "measured_on": table.measured_on,
    }
    sections = [_assignments(header)]
    for rule in table.rules:
        entries = {
            **_condition_entries(rule.condition),
            "config": rule.config.changed_fields(),
            "torch_is_faster": rule.torch_is_faster or None,
        }
        sections.append(f"[[rule]]\n{_assignments(entries)}")
    for condition, results in table.torch_is_faster:
        entries = {**_condition_entries(condition), "results_per_sm": _range_entry(*results)}
        sections.append(f"[[torch_is_faster]]\n{_assignments(entries)}")
    for (condition, model), network in itertools.zip_longest(table.models, network_names):
        entries = {
            **_condition_entries(condition),
            "coarse_m": model.coarse_m or None,
            "correction": network if model.correction else None,
        }
        rows = "".join(f"  {toml_value(c.changed_fields())},\n" for c in model.candidates)
        sections.append(f"[[model]]\n{_assignments(entries)}candidates = [\n{rows}]\n")
        if model.coefficients:
            sections.append(f"[model.coefficients]\n{_assignments(model.coefficients)}")
        if model.correction and network is None:
            sections.append(f"[model.correction]\n{_assignments(model.correction)}")
    return "\n".join(sections)


def _condition_entries(condition: Condition) -> dict[str, Any]:
    entries: dict[str, Any] = {k: v[0] if len(v) == 1 else v for k, v in condition.words.items()}
    return entries | {name: _range_entry(*bounds) for name, bounds in condition.sizes.items()}


def _range_entry(low: int, high: int) -> object:
    return low if low == high else (low, math.inf if high == MAX_DIMENSION else high)


def _assignments(entries: Mapping[str, Any]) -> str:
    return "".join(f"{k} = {toml_value(v)}\n" for k, v in entries.items() if v is not None)


def toml_value(value: Any) -> str:
    """TOML writers spread arrays over lines; one entry per line keeps a table easy to edit."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{k} = {toml_value(v)}" for k, v in value.items()) + " }"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return "inf" if value == math.inf else json.dumps(value, ensure_ascii=False)
