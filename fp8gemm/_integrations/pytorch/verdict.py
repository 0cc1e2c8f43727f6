"""Decides whether fp8gemm serves a call that was meant for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _dispatch
from ..._dispatch.layers import shipped_tables
from ..._kernels.target import device_target
from ..._problem.grouped import check_grouped
from ..._problem.operand import check_dense
from ..._problem.product import FP8_DTYPES, Microscale, Product, Tensors
from ..._problem.scale_layouts import MICRO_RECIPES, dense_scale, grouped_scale
from ..._runtime.plan import plans
from ..._support import settings as _settings
from . import contract
from .overloads import Options

# The reason for handing calls back, or else a function of the fields of Tensors that serves them.
Verdict = str | Callable[[tuple[Any, ...]], Tensor]

MALFORMED = "malformed or another format"
NO_KERNEL = "no kernel"

# Versions up to 2.11 validate it and then ignore it, and those before 2.14 may.
_TORCH_APPLIES_SCALE_RESULT = torch.__version__ >= (2, 14)  # type: ignore[operator]


def judge(fields: tuple[Any, ...], *settings: Any, trust_priors: bool) -> Verdict:
    given, options = Tensors(*fields), Options(*settings)
    check = check_grouped if options.grouped else check_dense
    layout = grouped_scale if options.grouped else dense_scale

    def translate(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        if options.recipes is None or options.recipes[0] in MICRO_RECIPES:
            return tensors
        a, b, scale_a, scale_b, *rest = tensors
        recipe_a, recipe_b = options.recipes
        return a, b, layout("a", scale_a, recipe_a, a), layout("b", scale_b, recipe_b, b), *rest

    try:
        product = check(Tensors(*translate(given)), options.out_dtype)
        if reason := _objection(given, options, product) or _doubt(product, options, trust_priors):
            return reason
        plan = plans.find(
            translate(given), (check, options.out_dtype, options.use_fast_accum, None)
        )
    except (ValueError, TypeError, IndexError):
        return MALFORMED
    except RuntimeError:  # An unsupported GPU, or a kernel that cannot be built.
        return NO_KERNEL
    return lambda tensors: plan(translate(tensors), 1.0, 0.0)


def _objection(given: Tensors, options: Options, product: Product) -> str | None:
    """Why serving the call would change what the program means."""
    dtype, fast = product.out_dtype, options.use_fast_accum
    if 0 in (*product.a.shape, *product.b.shape):
        return "empty"
    if isinstance(product.scale_b, Microscale):
        accepted = contract.accepts_microscaled(given, options.recipes, dtype, fast)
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


def _doubt(product: Product, options: Options, trust_priors: bool) -> str | None:
    """Why serving the call might make the program slower."""
    if _settings.current.batch_invariant:
        return None
    target = device_target(product.a.device.index)
    choice = _dispatch.choose(product.problem(options.use_fast_accum), target)
    if choice.torch_is_faster:
        return "torch is faster"
    priors = [t.name for t in shipped_tables(target.arch.name) if t.measured_on is None]
    torch_has_none = product.is_block_scaled or options.grouped  # Hopper's table is no prior.
    return "unmeasured" if choice.file in priors and not (trust_priors or torch_has_none) else None
