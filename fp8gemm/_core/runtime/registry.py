"""Ops as torch.ops.fp8gemm operators, for torch.compile, export and tensor subclasses."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._support.torch_internals import below_autograd, constant_under_dynamo, is_intercepted
from .declaration import Input, Option, Parameter, Scalar
from .gradients import LIBRARY, WithoutGradient, wants_gradient
from .op import PLAIN_TYPES, Checked, Op
from .plan import check_out_shape

REQUIRED = object()  # The default of an option that has none.

_Checked = TypeVar("_Checked", bound=Checked)


# Our rules for parts of torch that are slow to import, by the module that shows their use.
LATE_RULES: dict[str, str] = {}
COMPILER_RULES: list[str] = []


@constant_under_dynamo
def register_rules(is_compiling: bool = False) -> bool:
    used = [ours for theirs, ours in LATE_RULES.items() if theirs in sys.modules]
    for ours in used + COMPILER_RULES * is_compiling:
        if ours not in sys.modules:
            importlib.import_module(ours)
    return True


class RegisteredOp(Op[_Checked]):
    """It has an operator of its name. If it takes an `out`, NAME_into is the form that writes."""

    result_count = 1

    def __init__(self, name: str, *parameters: Parameter) -> None:
        super().__init__(name, *parameters)
        self._returning = self._define(name, [p for p in parameters if not _needs_out(p)])
        self.operator = getattr(torch.ops.fp8gemm, name).default
        if self.out_place is not None:
            rest = (p for p in parameters if p is not self.inputs[self.out_place])
            self._writing = self._define(f"{name}_into", [self.inputs[self.out_place], *rest])

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        register_rules(torch.compiler.is_compiling())
        out = arguments.get("out")
        name, positional, keywords = self._returning if out is None else self._writing
        if out is not None and out.numel() == 0 and not arguments.get("beta"):
            out.resize_(self._check_tensors(arguments).results[0].shape)
        result = getattr(torch.ops.fp8gemm, name).default(
            *[arguments[each] for each in positional],
            **{each: arguments[each] for each in keywords},
        )
        return result if out is None else out

    def named(self, given: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A call of `operator` by name."""
        return {**self.defaults, **dict(zip(self._returning[1], given, strict=False)), **keywords}

    def spelt_out(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The other way round."""
        _, positional, keywords = self._returning
        given = tuple(arguments.get(name, self.defaults[name]) for name in positional)
        return given, {name: arguments[name] for name in keywords if name in arguments}

    def differentiate(self, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        """The operator's results, where its inputs want gradients. `call` gives them without."""
        if arguments.get("out") is not None:
            raise RuntimeError(f"{self.name} has no gradient, so with out= no input may want one")
        return WithoutGradient.apply(f"the inputs of {self.name}", call, *arguments.values())

    def _check_tensors(self, arguments: dict[str, Any]) -> _Checked:
        return self.check({name: arguments[name] for name in self.planned_names})

    def _define(
        self, name: str, parameters: list[Parameter]
    ) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """Returns the name, and those of the positional and of the keyword arguments."""
        writes = _needs_out(parameters[0])
        positional = tuple(p.name for p in parameters if not _is_keyword(p))

        def unpack(given: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
            return self.defaults | dict(zip(positional, given, strict=False)) | named

        def run(*given: Any, **named: Any) -> Any:
            arguments = unpack(given, named)
            result = self.plans.call(*[group(arguments) for group in self._groups_in])
            return None if writes else result

        def differentiable(*given: Any, **named: Any) -> Any:
            tensors = [each for each in given if isinstance(each, Tensor)]

            def call() -> Any:
                with below_autograd():
                    return getattr(torch.ops.fp8gemm, name).default(*given, **named)

            if wants_gradient(*tensors):
                return self.differentiate(unpack(given, named), call)
            is_plain = not is_intercepted() and PLAIN_TYPES.issuperset(map(type, tensors))
            return run(*given, **named) if is_plain else call()

        def fake(*given: Any, **named: Any) -> Any:
            arguments = unpack(given, named)
            tensors = tuple(arguments[declared.name] for declared in self.inputs)
            self.check_inputs(tensors)
            results = self._check_tensors(arguments).results
            if writes:
                check_out_shape(arguments["out"], results[0])
                return None
            made = tuple(result.like(tensors[0]) for result in results)
            return made if len(made) > 1 else made[0]

        returns = "" if writes else ", ".join(["Tensor"] * self.result_count)
        schema = f"{name}({_signature(parameters)}) -> ({returns})"
        LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CPU", "CUDA"):
            LIBRARY.impl(name, run, key)
            if below_autograd is not None:
                LIBRARY.impl(name, differentiable, f"Autograd{key}")
        if writes:  # torch's own handling of negated views needs an operator to return its `out`.
            LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")
        torch.library.register_fake(f"fp8gemm::{name}", fake, lib=LIBRARY)
        return name, positional, tuple(p.name for p in parameters if _is_keyword(p))


def _needs_out(parameter: Parameter) -> bool:
    return getattr(parameter, "written", False) or getattr(parameter, "only_with_out", False)


def _is_keyword(parameter: Parameter) -> bool:
    return isinstance(parameter, Scalar) or getattr(parameter, "keyword_only", False)


def _signature(parameters: list[Parameter]) -> str:
    positional = [_spelt_out(p) for p in parameters if not _is_keyword(p)]
    keywords = [_spelt_out(p) for p in parameters if _is_keyword(p)]
    return ", ".join([*positional, *["*"] * bool(keywords), *keywords])


def _spelt_out(parameter: Parameter) -> str:
    if isinstance(parameter, Input):
        kind = "Tensor(a!)" if parameter.written else "Tensor?" if parameter.optional else "Tensor"
        return f"{kind} {parameter.name}" + "=None" * parameter.optional
    kind = parameter.kind if isinstance(parameter, Option) else "float"
    default = "" if parameter.default is REQUIRED else f"={parameter.default!r}"
    return f"{kind} {parameter.name}{default}"
