"""Dispatch: from a problem and a GPU's description to a configuration. It needs no GPU."""

from .choice import Choice, choose, is_served, rows_alike, rows_unserved
from .explanation import explain
from .layers import load_table

__all__ = ["Choice", "choose", "explain", "is_served", "load_table", "rows_alike", "rows_unserved"]
