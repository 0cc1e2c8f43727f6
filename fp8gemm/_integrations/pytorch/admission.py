"""Decides whether fp8gemm serves a call that was meant for PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from ..._core import dispatch
from ..._core.build import BuildError
from ..._core.dispatch.layers import shipped_tables
from ..._core.kernels.target import device_target
from ..._core.runtime.call_cache import Plan
from ..._core.runtime.plan import make_plan
from ..._formats.elements import FP8_DTYPES
from ..._ops.matmul import calls as products
from ..._ops.matmul.check import Product, check_product
from ..._ops.matmul.check_groups import check_grouped
from ..._ops.matmul.scale_layouts import MICRO_RECIPES, dense_scale, grouped_scale
from ..._support import settings
from . import contract
from .overloads import TorchOptions, TorchTensors

MALFORMED = "malformed or another format"
NO_KERNEL = "no kernel"

# Versions up to 2.11 validate it and then ignore it, and those before 2.14 may.
_TORCH_APPLIES_SCALE_RESULT = torch.__version__ >= (2, 14)  # type: ignore[operator]


# Between them, these take all of Call's tensors.
_SHARED = (products.BIAS, products.SCALE_RESULT, products.OUT, *products.TYPES)
DENSE = products.Multiply("torch's dense", check_product, *products.GLOBAL_SCALES, *_SHARED)
GROUPED = products.Multiply("torch's grouped", check_grouped, products.OFFS, *_SHARED)


def plan_or_reason(given: Any, choices: tuple[TorchOptions, bool]) -> Plan:
    """The plan returns the result, or else the reason for handing the call back."""
    options, trust_priors = choices
    op = GROUPED if options.grouped else DENSE
    layout = grouped_scale if options.grouped else dense_scale
    places = [TorchTensors._fields.index(declared.name) for declared in op.inputs]
    op_options = (options.out_dtype, options.use_fast_accum, None)

    def translate(tensors: Any) -> tuple[Any, ...]:
        a, b, scale_a, scale_b, *rest = (tensors[place] for place in places)
        if options.recipes is not None and options.recipes[0] not in MICRO_RECIPES:
            scale_a = layout("a", scale_a, options.recipes[0], a)
            scale_b = layout("b", scale_b, options.recipes[1], b)
        return a, b, scale_a, scale_b, *rest

    try:
        op.check_inputs(ours := translate(given))
        product = op.check(op.arguments(ours, op_options))
        reason = _objection(given, options, product) or _doubt(product, options, trust_priors)
        if reason is None:
            plan = make_plan(op, ours, op_options)
    except (ValueError, TypeError, IndexError):
        reason = MALFORMED
    except RuntimeError:  # An unsupported GPU, or a kernel that cannot be built.
        reason = NO_KERNEL

    def serve(tensors: Any, addresses: list[int], scalars: tuple[float, ...]) -> Any:
        try:  # The translated scales are views that start where torch's do.
            return plan(translate(tensors), [addresses[place] for place in places], scalars)
        except ValueError:  # An `out` that overlaps an input. Nothing has been launched.
            return MALFORMED
        except BuildError:  # The kernel for an `out` that first had to be resized.
            return NO_KERNEL

    return serve if reason is None else lambda *_: reason


def _objection(given: TorchTensors, options: TorchOptions, product: Product) -> str | None:
    """Why serving the call would change what the program means."""
    dtype, fast = product.out_dtype, options.use_fast_accum
    if 0 in (*product.a.data.shape, *product.b.data.shape):
        return "empty"
    if product.b.format.is_microscaled:
        accepted = not options.grouped and contract.accepts_microscaled(
            given, options.recipes, dtype, fast
        )
    elif options.grouped:
        accepted = contract.accepts_grouped(given, options.recipes, dtype)
    elif options.recipes is None:
        accepted = contract.accepts_inferred(given, dtype, fast)
    else:
        accepted = contract.accepts_spelt_out(given, options.recipes, dtype, fast)
    if not accepted:
        return MALFORMED
    if given.scale_result is not None and dtype in FP8_DTYPES and not _TORCH_APPLIES_SCALE_RESULT:
        return "scale_result"
    return None


def _doubt(product: Product, options: TorchOptions, trust_priors: bool) -> str | None:
    """Why serving the call might make the program slower."""
    if settings.current.batch_invariant:
        return None
    target = device_target(product.a.data.device.index)
    choice = dispatch.choose(product.problem(), target)
    if choice.torch_is_faster:
        return "torch is faster"
    priors = [t.name for t in shipped_tables(target.arch.name) if t.measured_on is None]
    torch_has_none = product.is_block_scaled or options.grouped  # Hopper's table is no prior.
    return "unmeasured" if choice.file in priors and not (trust_priors or torch_has_none) else None
