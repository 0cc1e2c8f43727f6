"""FP8 layers, and the two ways to put them into a model."""

from ._checkpoint import load_checkpoint
from ._experts import Experts
from ._linear import Linear, convert

__all__ = ["Experts", "Linear", "convert", "load_checkpoint"]
