"""Turns a call into a plan once, and finds that plan again for every call like it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from . import _dispatch, _first_use, _memory, _reference, _self_check, _settings, _shape_list
from ._arguments import Check, Product, Tensors
from ._config import Config
from ._launch import Launch, output_is_aligned
from ._target import device_target

# Takes the fields of Tensors in order, then alpha and beta, and returns the output.
Plan = Callable[..., Tensor]
_Step = Callable[[Tensors, float, float], Tensor]
_Replan = Callable[[Tensors], Plan]
_Copies = dict[str, Callable[[Tensor], Tensor]]

_MAX_PLANS = 8192
_plans: dict[Hashable, Plan] = {}
_sm_carve_out = torch._C._get_sm_carveout_experimental


def plan_for(
    tensors: tuple[Any, ...],
    check: Check,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    config: Config | None,
) -> Plan:
    key = (signature(tensors), check, out_dtype, use_fast_accum, config)
    plan = _plans.get(key)
    if plan is None:
        plan = _make_plan(Tensors(*tensors), check, out_dtype, use_fast_accum, config)
        remember(_plans, key, plan)
    return plan


def signature(tensors: tuple[Any, ...]) -> Hashable:
    """All in the tensors and the process that a plan depends on, spelt out for speed."""
    a, b, scale_a, scale_b, bias, scale_result, out, groups = tensors
    # fmt: off
    return (
        a.shape, a.stride(), a.dtype, a.device, a.data_ptr() % 16,
        b.shape, b.stride(), b.dtype, b.device, b.data_ptr() % 16,
        scale_a.shape, scale_a.stride(), scale_a.dtype, scale_a.device,
        scale_b.shape, scale_b.stride(), scale_b.dtype, scale_b.device,
        None if bias is None else _form(bias),
        None if scale_result is None else _form(scale_result),
        None if out is None else (_form(out), out.data_ptr() % 16),
        None if groups is None else _form(groups),
        _settings.current, _sm_carve_out(),
    )
    # fmt: on


def remember(plans: dict[Hashable, Any], key: Hashable, plan: object) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _make_plan(
    tensors: Tensors,
    check: Check,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    config: Config | None,
) -> Plan:
    product = check(tensors, out_dtype)
    replan = functools.partial(
        plan_for, check=check, out_dtype=out_dtype, use_fast_accum=use_fast_accum, config=config
    )
    if tensors.out is not None and tensors.out.shape != product.out_shape:
        return _resizing(product.out_shape, replan)
    if 0 in product.out_shape:
        return _nothing(product.out_shape, product.out_dtype)
    if tensors.input.is_cuda:
        plan = _by_kernel(tensors, product, use_fast_accum, config, replan)
    else:
        plan = _as_plan(
            lambda t, alpha, beta: _reference.evaluate(check(t, out_dtype), t, alpha, beta)
        )
    return plan if tensors.out is None else _guarding_out(tensors, plan)


def _by_kernel(
    tensors: Tensors, product: Product, use_fast_accum: bool, config: Config | None, replan: _Replan
) -> Plan:
    if copies := _needed_copies(tensors, product):
        return _copying_inputs(copies, replan)
    problem = product.problem(use_fast_accum)
    target = device_target(tensors.input.device.index)
    config = _dispatch.choose(problem, target, config).config
    _shape_list.record(problem)
    if target.arch.family(config).stores_anywhere:
        reachable = tensors.out is None or _memory.is_row_major(tensors.out)
    else:
        reachable = output_is_aligned(product, tensors.out)
    plan: Plan
    if reachable:
        plan = Launch(product, tensors.out, problem, target, config)
    else:
        result = torch.empty(product.out_shape, dtype=product.out_dtype, device="meta")
        plan = _copying_output(
            result, Launch(product, _memory.padded_like(result), problem, target, config)
        )
    return _first_use.guarded(
        plan,
        _self_check.subject(target, problem.variant, config),
        functools.partial(_self_check.check, target, problem.variant, config, tensors.input.device),
    )


def _needed_copies(tensors: Tensors, product: Product) -> _Copies:
    """How to replace each input that kernels cannot read as it is."""
    depth = _memory.ALIGNMENT
    if product.a.shape[2] == 0:  # An empty sum is a sum of zeros, whatever the scales hold.
        return {
            "input": lambda a: a.new_zeros((*a.shape[:-1], depth)),
            "mat2": lambda b: b.new_zeros((*b.mT.shape[:-1], depth)).mT,
            **dict.fromkeys(("scale_a", "scale_b"), lambda scale: scale.new_ones(())),
        }
    copies: _Copies = {}
    if not _memory.is_aligned(product.a):
        copies["input"] = lambda a: _memory.padded_like(a).copy_(a)
    if not _memory.is_aligned(product.b):
        copies["mat2"] = lambda b: _memory.padded_like(b.mT).copy_(b.mT).mT
    for name in ("scale_a", "scale_b"):
        if product.is_block_scaled and getattr(tensors, name).dtype != torch.float32:
            copies[name] = Tensor.float
    if tensors.groups is not None and not tensors.groups.is_contiguous():
        copies["groups"] = Tensor.contiguous
    return copies


def _as_plan(step: _Step) -> Plan:
    return lambda *arguments: step(Tensors(*arguments[:-2]), *arguments[-2:])


def _nothing(shape: tuple[int, ...], dtype: torch.dtype) -> Plan:
    return _as_plan(lambda t, *_: t.input.new_empty(shape, dtype=dtype) if t.out is None else t.out)


def _copying_inputs(copies: _Copies, replan: _Replan) -> Plan:
    def step(given: Tensors, alpha: float, beta: float) -> Tensor:
        ready = given._replace(
            **{name: copy(getattr(given, name)) for name, copy in copies.items()}
        )
        return replan(ready)(*ready, alpha, beta)

    return _as_plan(step)


def _copying_output(result: Tensor, launch: Plan) -> Plan:
    def step(given: Tensors, alpha: float, beta: float) -> Tensor:
        out = (
            torch.empty_like(result, device=given.input.device) if given.out is None else given.out
        )
        padded = _memory.padded_like(out)
        if beta != 0 or given.groups is not None:  # Groups may leave rows unwritten.
            padded.copy_(out)
        return out.copy_(launch(*given._replace(out=padded), alpha, beta))

    return _as_plan(step)


def _resizing(shape: tuple[int, ...], replan: _Replan) -> Plan:
    def step(given: Tensors, alpha: float, beta: float) -> Tensor:
        if beta != 0:
            raise ValueError(f"out is empty, so beta={beta} has nothing to multiply")
        assert given.out is not None
        given.out.resize_(shape)
        return replan(given)(*given, alpha, beta)

    return _as_plan(step)


def _guarding_out(tensors: Tensors, inner: Plan) -> Plan:
    """Refuses an `out` that shares memory with an input, or with itself."""
    assert tensors.out is not None
    if _memory.overlaps_itself(tensors.out):
        raise ValueError(f"out has strides {tensors.out.stride()}, with which its elements overlap")
    extents = {i: _memory.extent(t) for i, t in enumerate(tensors) if t is not None and t.numel()}
    place = Tensors._fields.index("out")
    out_extent = extents.pop(place)

    def plan(*arguments: Any) -> Tensor:
        start = arguments[place].data_ptr()
        for index, extent in extents.items():
            if start and -extent < arguments[index].data_ptr() - start < out_extent:
                raise ValueError(f"out overlaps {Tensors._fields[index]} in memory")
        torch.autograd.graph.increment_version(arguments[place])
        return inner(*arguments)

    return plan
