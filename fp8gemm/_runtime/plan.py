"""Turns a call into a plan once, and finds that plan again for every call like it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _dispatch
from .._kernels.target import device_target
from .._problem import layout as _memory
from .._problem import shape_list as _shape_list
from .._problem.config import Config
from .._problem.product import Check, Microscale, Product, Tensors, check_mm
from .._verify import first_use as _first_use
from .._verify import reference as _reference
from .._verify import self_check as _self_check
from . import copies as _copies
from .call_cache import CallCache
from .program import Launch, output_is_aligned

# Takes the fields of Tensors, alpha and beta, and returns the output.
Plan = Callable[[tuple[Any, ...], float, float], Tensor]
_Step = Callable[[Tensors, float, float], Tensor]
_Replan = Callable[[Tensors], Plan]


def _make_plan(
    given: tuple[Any, ...],
    check: Check,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    config: Config | None,
) -> Plan:
    tensors = Tensors(*given)
    product = check(tensors, out_dtype)
    replan = functools.partial(plans.find, options=(check, out_dtype, use_fast_accum, config))
    if tensors.out is not None and tensors.out.shape != product.out_shape:
        return _resizing(product.out_shape, replan)
    if 0 in product.out_shape:
        return _nothing(product.out_shape, product.out_dtype)
    if (
        tensors.input.is_cuda
        and product.a.shape[2] == 0
        and isinstance(product.scale_b, Microscale)
    ):
        as_fp8 = functools.partial(plans.find, options=(check_mm, product.out_dtype, False, None))
        plan = _copying_inputs(_copies.for_any_kernel(tensors, product), as_fp8)
    elif tensors.input.is_cuda:
        plan = _by_kernel(tensors, product, use_fast_accum, config, replan)
    else:
        plan = _as_plan(
            lambda t, alpha, beta: _reference.evaluate(check(t, out_dtype), t, alpha, beta)
        )
    return plan if tensors.out is None else _guarding_out(tensors, plan)


plans = CallCache(_make_plan)


def _by_kernel(
    tensors: Tensors, product: Product, use_fast_accum: bool, config: Config | None, replan: _Replan
) -> Plan:
    if copies := _copies.for_any_kernel(tensors, product):
        return _copying_inputs(copies, replan)
    problem = product.problem(use_fast_accum)
    target = device_target(tensors.input.device.index)
    config = _dispatch.choose(problem, target, config).config
    family = target.arch.family(config)
    needs_atoms = problem.variant.microscaled and not family.reads_ragged_atoms
    if needs_atoms and (copies := _copies.for_whole_atoms(product)):
        return _copying_inputs(copies, replan)
    if not family.shares_small_operands and (copies := _copies.for_separate_batches(product)):
        return _copying_inputs(copies, replan)
    _shape_list.record(problem)
    if family.stores_anywhere:
        reachable = tensors.out is None or _memory.is_row_major(tensors.out)
    else:
        reachable = output_is_aligned(product, tensors.out)
    plan: Plan
    if reachable:
        plan = Launch(product, tensors.out, problem, target, config).run
    else:
        result = torch.empty(product.out_shape, dtype=product.out_dtype, device="meta")
        plan = _copying_output(
            result, Launch(product, _memory.padded_like(result), problem, target, config).run
        )
    return _first_use.guarded(
        plan,
        _self_check.subject(target, problem.variant, config),
        functools.partial(_self_check.check, target, problem.variant, config, tensors.input.device),
    )


def _as_plan(step: _Step) -> Plan:
    return lambda tensors, alpha, beta: step(Tensors(*tensors), alpha, beta)


def _nothing(shape: tuple[int, ...], dtype: torch.dtype) -> Plan:
    return _as_plan(lambda t, *_: t.input.new_empty(shape, dtype=dtype) if t.out is None else t.out)


def _copying_inputs(copies: _copies.Copies, replan: _Replan) -> Plan:
    def step(given: Tensors, alpha: float, beta: float) -> Tensor:
        ready = given._replace(
            **{name: copy(getattr(given, name)) for name, copy in copies.items()}
        )
        return replan(ready)(ready, alpha, beta)

    return _as_plan(step)


def _copying_output(result: Tensor, launch: Plan) -> Plan:
    def step(given: Tensors, alpha: float, beta: float) -> Tensor:
        out = (
            torch.empty_like(result, device=given.input.device) if given.out is None else given.out
        )
        padded = _memory.padded_like(out)
        if beta != 0 or given.groups is not None:  # Groups may leave rows unwritten.
            padded.copy_(out)
        return out.copy_(launch(given._replace(out=padded), alpha, beta))

    return _as_plan(step)


def _resizing(shape: tuple[int, ...], replan: _Replan) -> Plan:
    def step(given: Tensors, alpha: float, beta: float) -> Tensor:
        if beta != 0:
            raise ValueError(f"out is empty, so beta={beta} has nothing to multiply")
        assert given.out is not None
        given.out.resize_(shape)
        return replan(given)(given, alpha, beta)

    return _as_plan(step)


def _guarding_out(tensors: Tensors, inner: Plan) -> Plan:
    """Refuses an `out` that shares memory with an input, or with itself."""
    assert tensors.out is not None
    if _memory.overlaps_itself(tensors.out):
        raise ValueError(f"out has strides {tensors.out.stride()}, with which its elements overlap")
    extents = {i: _memory.extent(t) for i, t in enumerate(tensors) if t is not None and t.numel()}
    place = Tensors._fields.index("out")
    out_extent = extents.pop(place)

    def plan(arguments: tuple[Any, ...], alpha: float, beta: float) -> Tensor:
        start = arguments[place].data_ptr()
        for index, extent in extents.items():
            if start and -extent < arguments[index].data_ptr() - start < out_extent:
                raise ValueError(f"out overlaps {Tensors._fields[index]} in memory")
        torch.autograd.graph.increment_version(arguments[place])
        return inner(arguments, alpha, beta)

    return plan
