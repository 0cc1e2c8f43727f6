"""Dispatch: from a problem and a GPU's description to a configuration. It needs no GPU."""

from .choice import Choice, choose, coarse_range, fusion_pays, is_served, rows_alike
from .explanation import explain
from .layers import load_table

__all__ = [
    "Choice",
    "choose",
    "coarse_range",
    "explain",
    "fusion_pays",
    "is_served",
    "load_table",
    "rows_alike",
]
