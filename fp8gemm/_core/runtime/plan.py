"""Turns a call into a plan: a program of kernels, and what has to happen around it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._support.layout import Layout, Result, extent, overlaps_itself
from ..._support.torch_internals import holds_its_values
from . import copies, gpu, rehearsal
from .call_cache import SKEW, Neighbours, Plan, Tensors, touching
from .program import Evaluate, Program, Replace, input_word

if TYPE_CHECKING:
    from .op import Op


def make_plan(op: Op[Any], tensors: Tensors, options: tuple[Any, ...]) -> Plan:
    key = op.templates.key_of(tensors, (options, pairs := touching(tensors, op.neighbours)))
    out = None if op.out_place is None else tensors[op.out_place]
    if (plan := op.templates.find(key, tensors)) is not None:
        return plan if out is None else _guarding_out(op, tensors, plan)
    op.check_inputs(tensors)
    layouts = layouts_of(tensors, pairs)
    checked = op.check(op.arguments(layouts, options))
    results = checked.results
    if out is not None and check_out_shape(out, results[0]):
        return _resizing(op, options, results[0].shape)
    if (device := gpu.device_of(tensors[0])) is None:
        plan = _evaluating(op, options, may_rehearse=tensors[0].is_meta)
    else:
        with gpu.current(device):
            program = Program(device, results, op.scalars, len(tensors))
            other_way = _lower(op, tensors, options, checked, layouts, program)
        plan = other_way or program.finish()
        if other_way is None and (out is None or op.inputs[op.out_place or 0].by_token):
            op.templates.add(key, program)
    return plan if out is None else _guarding_out(op, tensors, plan)


def _lower(
    op: Op[Any],
    tensors: Tensors,
    options: tuple[Any, ...],
    checked: Any,
    layouts: list[Any],
    program: Program,
) -> Plan | None:
    """Fills the program, or returns a plan that takes its place."""
    try:
        if needed := _declared_copies(op, tensors, layouts):
            raise Replace(needed)
        if op.out_place is not None and (out := tensors[op.out_place]) is not None:
            program.write_to(op.out_place, layouts, reachable=holds_its_values(out))
        op.lower(checked, op.arguments(layouts, options), program)
    except Replace as replace:
        return _replacing(op, options, replace)
    except Evaluate:
        return _evaluating(op, options)
    return None


def _rehearse(
    op: Op[Any], tensors: Tensors, options: tuple[Any, ...], scalars: tuple[float, ...]
) -> Any:
    layouts = layouts_of(tensors, touching(tensors, op.neighbours))
    checked = op.check(op.arguments(layouts, options))
    program = Program(0, checked.results, op.scalars, len(tensors), rehearsal.current())
    if plan := _lower(op, tensors, options, checked, layouts, program):
        return plan(tensors, [], scalars)
    made = tuple(result.like(tensors[0]) for result in checked.results)
    return made if len(made) > 1 else made[0]


def layouts_of(tensors: Tensors, pairs: Neighbours = ()) -> list[Layout | None]:
    """The second tensor of a touching pair is addressed from the first."""
    words = [input_word(index) for index in range(len(tensors))]
    for earlier, later in pairs:
        words[later] = words[earlier] + tensors[earlier].nbytes
    return [
        t if t is None else Layout(t.shape, t.stride(), t.dtype, word, (t.data_ptr() - word) % SKEW)
        for t, word in zip(tensors, words, strict=True)
    ]


def check_out_shape(out: Tensor, result: Result) -> bool:
    """Returns whether it has to be resized, which only an empty one may."""
    differs = tuple(out.shape) != result.shape
    if differs and out.numel() != 0:
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has {result.shape}")
    return differs


def _declared_copies(op: Op[Any], tensors: Tensors, layouts: list[Any]) -> copies.Copies:
    needed: copies.Copies = {}
    for declared, tensor, layout in zip(op.inputs, tensors, layouts, strict=True):
        if tensor is None or declared.written or 0 in layout.shape:
            continue
        if not holds_its_values(tensor):
            needed[declared.name] = copies.materialised
        elif declared.need is not None and not declared.need.is_met(layout):
            needed[declared.name] = declared.need.copy
    return needed


def _evaluating(op: Op[Any], options: tuple[Any, ...], may_rehearse: bool = False) -> Plan:
    def plan(tensors: Tensors, _: list[int], scalars: tuple[float, ...]) -> Any:
        if may_rehearse and rehearsal.current() is not None:
            return _rehearse(op, tensors, options, scalars)
        return op.evaluate(op.arguments(tensors, options), scalars)

    return plan


def _replacing(op: Op[Any], options: tuple[Any, ...], replace: Replace) -> Plan:
    """Makes the call again, with other inputs."""
    makers = [replace.copies.get(declared.name) for declared in op.inputs]
    pairs = zip(op.options, options, strict=True)
    options = tuple(replace.options.get(declared.name, value) for declared, value in pairs)

    def plan(tensors: Tensors, _: list[int], scalars: tuple[float, ...]) -> Any:
        with torch.no_grad():
            ready = tuple(
                t if copy is None else copy(t) for copy, t in zip(makers, tensors, strict=True)
            )
        return op.plans.call(ready, options, scalars)

    return plan


def _resizing(op: Op[Any], options: tuple[Any, ...], shape: tuple[int, ...]) -> Plan:
    def plan(tensors: Tensors, _: list[int], scalars: tuple[float, ...]) -> Any:
        for declared, value in zip(op.scalars, scalars, strict=True):
            if declared.only_with_out and value != declared.default:
                raise ValueError(
                    f"out is empty, so {declared.name}={value} has nothing to multiply"
                )
        assert op.out_place is not None
        tensors[op.out_place].resize_(shape)
        return op.plans.call(tensors, options, scalars)

    return plan


def _guarding_out(op: Op[Any], tensors: Tensors, inner: Plan) -> Plan:
    """Refuses an `out` that shares memory with an input, or with itself."""
    place = op.out_place
    assert place is not None
    if overlaps_itself(tensors[place]):
        raise ValueError(
            f"out has strides {tensors[place].stride()}, with which its elements overlap"
        )
    extents = {i: extent(t) for i, t in enumerate(tensors) if t is not None and t.numel()}
    out_extent = extents.pop(place, 0)

    def plan(given: Tensors, addresses: list[int], scalars: tuple[float, ...]) -> Any:
        start = addresses[place]
        for index, size in extents.items():
            if start and out_extent and -size < addresses[index] - start < out_extent:
                raise ValueError(f"out overlaps {op.inputs[index].name} in memory")
        torch.autograd.graph.increment_version(given[place])
        return inner(given, addresses, scalars)

    return plan
