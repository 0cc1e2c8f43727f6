"""The stack of tables: the user's, then the card's, then the architecture's."""

from __future__ import annotations

import functools
import os

from ..._support import paths, settings
from ..._support.files import StrPath
from ..config import Config
from ..kernels.target import Target
from ..problem import Variant
from .table import Table
from .table_file import read_table

_loaded: dict[str, Table] = {}


def load_table(path: StrPath) -> None:
    """Puts a table file on top of all others. Loading a file again replaces its old rules."""
    table, key = read_table(path), os.path.realpath(path)
    _loaded.pop(key, None)
    _loaded[key] = table
    settings.count("table_version", 1)


def user_tables() -> list[Table]:
    return [*reversed([*_loaded.values()]), *_tables_named(os.environ.get("FP8GEMM_TABLES", ""))]


@functools.cache
def shipped_tables(arch: str) -> tuple[Table, ...]:
    by_card = sorted(paths.TABLES.glob(f"{arch}_*.toml"))
    return tuple(map(read_table, [*by_card, paths.TABLES / f"{arch}.toml"]))


def tables_for(target: Target) -> list[Table]:
    layers = [*user_tables(), *shipped_tables(target.arch.name)]
    return [table for table in layers if table.why_not_for(target) is None]


def configs_in_tables(target: Target, variant: Variant) -> list[Config]:
    named = (config for table in tables_for(target) for config in table.configs_for(variant))
    return [c for c in dict.fromkeys(named) if target.arch.why_illegal(c, variant) is None]


@functools.cache
def _tables_named(paths: str) -> tuple[Table, ...]:
    return tuple(read_table(os.path.expanduser(path)) for path in paths.split(os.pathsep) if path)
