"""Quantised layers, and the ways to put them into a model and take them out."""

from .._ops.training.micro_batches import micro_batches
from ._checkpoint import load_checkpoint
from ._convert import convert, restore
from ._experts import Experts
from ._linear import Linear
from ._report import report

__all__ = ["Experts", "Linear", "convert", "load_checkpoint", "micro_batches", "report", "restore"]
