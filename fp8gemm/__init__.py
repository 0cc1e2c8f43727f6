"""A fast, drop-in FP8 `scaled_mm` for PyTorch."""

import importlib as _importlib

from . import functional, nn
from ._core.dispatch import explain, load_table
from ._formats.recipe import Recipe
from ._formats.swizzle import swizzle_scales, unswizzle_scales
from ._integrations.pytorch import install, installed, stats, uninstall
from ._ops.dense.calls import Residual, gated_mlp, linear, mlp
from ._ops.experts.calls import masked_moe, moe
from ._ops.matmul.calls import masked_grouped_mm, scaled_bmm, scaled_grouped_mm, scaled_mm
from ._ops.norm.calls import normalize
from ._ops.norm.check import Norm
from ._ops.quantize.calls import dequantize, quantize
from ._support.settings import batch_invariant
from ._tools.tune import tune
from .nn._warm_up import warm_up

__version__ = "0.2.0"
__all__ = [
    "Norm",
    "Recipe",
    "Residual",
    "batch_invariant",
    "dequantize",
    "explain",
    "functional",
    "gated_mlp",
    "install",
    "installed",
    "linear",
    "load_table",
    "masked_grouped_mm",
    "masked_moe",
    "mlp",
    "moe",
    "nn",
    "normalize",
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


def __getattr__(name: str) -> object:
    """Those libraries are optional, and slow to import."""
    if name in ("diffusers", "torchtitan", "transformers"):
        return _importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'fp8gemm' has no attribute {name!r}")
