"""Runs a module's own code on symbols.

The result says what the code does for any input, because nothing else can reach it: it may name
only the module's attributes, which are noted as facts, and the operations that symbols have.
"""

from __future__ import annotations

import dis
import functools
import inspect
import math
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from .._support.torch_internals import runs_only_its_forward
from .facts import ABSENT, ANY_VALUE, Facts
from .nodes import Node
from .symbols import OPERATIONS, Symbol, Untraceable

_NAMESPACES = (math, torch, torch.nn, torch.nn.functional)
_HARMLESS = {*OPERATIONS, "nn", "functional", "sqrt", "pi", "getattr", "hasattr", "float", "dtype"}
_HARMLESS |= {"float32", "float16", "bfloat16"}
# diffusers' RMSNorm has a branch for another vendor's cards.
_HARMLESS |= {"torch_npu", "npu_rms_norm"}
_CONSTANT_FUNCTIONS = {("diffusers.utils.import_utils", "is_torch_npu_available")}
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


class Watched:
    """Stands for a module as `self`. Its layers' calls and its parameters are named nodes."""

    def __init__(
        self,
        module: Any,
        facts: Facts,
        is_layer: Callable[[Any], bool],
        training: bool | None = None,
        has_parameters: bool = False,
    ) -> None:
        object.__setattr__(self, "state", (module, facts, is_layer, training, has_parameters))

    def __getattribute__(self, name: str) -> Any:
        module, facts, is_layer, training, has_parameters = object.__getattribute__(self, "state")
        if name == "training" and training is not None:
            return training
        value: Any = getattr(module, name, ABSENT)
        if is_layer(value):
            return lambda x: Symbol(Node("call", (x.node,), x.node.shape, None, name))
        if has_parameters and type(module._parameters.get(name)) is torch.nn.Parameter:
            facts.parameters[name] = form = value.shape, value.dtype
            return Symbol(Node(None, (), *form, name), is_shared=True)
        if isinstance(value, torch.nn.Module) and module._modules.get(name) is value:
            own = facts.children.setdefault(name, Facts(type(value), runs_only_its_forward(value)))
            if not own.is_plain:
                raise Untraceable(f"its {name} has a hook")
            # Only the block's own layers can be fused.
            return Watched(value, own, lambda _: False, training)
        facts.attributes[name] = type(value), ANY_VALUE
        if value is ABSENT:
            raise AttributeError(name)
        if isinstance(value, MethodType) and value.__self__ is module:
            facts.attributes[name] = MethodType, value.__func__
            return MethodType(checked(value.__func__, module), self)
        if _is_constant(value) or _is_operation(value) or type(value) is FunctionType:
            facts.attributes[name] = type(value), value
            return value if _is_constant(value) else checked(value, module)
        raise Untraceable(f"it reads its {name}, a {type(value).__name__}")

    def __setattr__(self, name: str, _: object) -> None:
        raise Untraceable(f"it sets its {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, facts, *_ = object.__getattribute__(self, "state")
        return checked(facts.forward, module)(self, *args, **kwargs)


def checked(function: Any, module: object) -> Any:
    """Raises unless all that the function names is known."""
    if _is_operation(function):
        return function
    if type(function) is not FunctionType or CodeType in map(type, function.__code__.co_consts):
        raise Untraceable("it calls code that cannot be followed")
    enclosed = inspect.getclosurevars(function).nonlocals
    outside = {**function.__globals__, **enclosed}
    steps = dis.get_instructions(function)
    variables = {*enclosed, *(step.argval for step in steps if step.opname == "LOAD_GLOBAL")}
    for name in (*function.__code__.co_names, *enclosed):
        if name not in variables:
            is_known = name in _HARMLESS or hasattr(module, name)
        elif name in outside:
            value = outside[name]
            is_known = _is_operation(value) or any(value is each for each in _NAMESPACES)
            is_known |= (getattr(value, "__module__", None), name) in _CONSTANT_FUNCTIONS
        else:
            is_known = name in _HARMLESS
        if not is_known:
            raise Untraceable(f"it uses {name}")
    return function


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _is_operation(value: Any) -> bool:
    if isinstance(value, functools.partial):
        constants = (*value.args, *value.keywords.values())
        return _is_operation(value.func) and _is_constant(constants)
    name = getattr(value, "__name__", None) if callable(value) else None
    return name in OPERATIONS and any(getattr(n, str(name), None) is value for n in _NAMESPACES)
