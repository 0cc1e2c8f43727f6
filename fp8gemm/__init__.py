"""A fast, drop-in FP8 `scaled_mm` for PyTorch."""

from . import _ops, functional, nn
from ._api import masked_grouped_mm, scaled_bmm, scaled_grouped_mm, scaled_mm
from ._dispatch import explain, load_table
from ._linear import linear
from ._microscales import swizzle_scales, unswizzle_scales
from ._quantize import dequantize, quantize
from ._settings import batch_invariant
from ._takeover import install, installed, stats, uninstall
from ._tune import tune
from ._warm_up import warm_up

_ops.meet_dtensor()

__version__ = "0.1.0"
__all__ = [
    "batch_invariant",
    "dequantize",
    "explain",
    "functional",
    "install",
    "installed",
    "linear",
    "load_table",
    "masked_grouped_mm",
    "nn",
    "quantize",
    "scaled_bmm",
    "scaled_grouped_mm",
    "scaled_mm",
    "stats",
    "swizzle_scales",
    "tune",
    "uninstall",
    "unswizzle_scales",
    "warm_up",
]
