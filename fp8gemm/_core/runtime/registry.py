"""Ops as torch.ops.fp8gemm operators, for torch.compile, export and tensor subclasses."""

from __future__ import annotations

import importlib
import sys
from typing import Any, TypeVar

import torch

from ..._support.torch_internals import constant_under_dynamo
from .declaration import Input, Option, Parameter, Scalar
from .op import Checked, Op
from .plan import check_out_shape

# Library.impl costs a third of the host time of torch.library.custom_op.
LIBRARY = torch.library.Library("fp8gemm", "DEF")
REQUIRED = object()  # The default of an option that has none.

_Checked = TypeVar("_Checked", bound=Checked)


@constant_under_dynamo
def meet_dtensor() -> bool:
    """Registers the sharding rules once DTensor is in use. It is too slow to import otherwise."""
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module("..._ops.sharding", __package__)
    return True


@constant_under_dynamo
def meet_inductor() -> bool:
    """Registers the graph rewrite, for code that is being compiled."""
    importlib.import_module("..._ops.quantize.inductor", __package__)
    return True


class RegisteredOp(Op[_Checked]):
    """It has an operator of its name. If it takes an `out`, NAME_into is the form that writes."""

    result_count = 1

    def __init__(self, name: str, *parameters: Parameter) -> None:
        super().__init__(name, *parameters)
        self._returning = self._define(name, [p for p in parameters if not _needs_out(p)])
        if self.out_place is not None:
            rest = (p for p in parameters if p is not self.inputs[self.out_place])
            self._writing = self._define(f"{name}_into", [self.inputs[self.out_place], *rest])

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        meet_dtensor()
        out = arguments.get("out")
        name, positional, keywords = self._returning if out is None else self._writing
        if out is not None and out.numel() == 0 and not arguments.get("beta"):
            out.resize_(self._check_tensors(arguments).results[0].shape)
        result = getattr(torch.ops.fp8gemm, name).default(
            *[arguments[each] for each in positional],
            **{each: arguments[each] for each in keywords},
        )
        return result if out is None else out

    def _check_tensors(self, arguments: dict[str, Any]) -> _Checked:
        return self.check({name: arguments[name] for name in self.planned_names})

    def _define(
        self, name: str, parameters: list[Parameter]
    ) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
        """Returns the name, and those of the positional and of the keyword arguments."""
        writes = _needs_out(parameters[0])
        positional = tuple(p.name for p in parameters if not _is_keyword(p))
        defaults = {p.name: getattr(p, "default", None) for p in self.parameters}

        def unpack(given: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
            return defaults | dict(zip(positional, given, strict=False)) | named

        def run(*given: Any, **named: Any) -> Any:
            get = unpack(given, named).__getitem__
            result = self.plans.call(*(tuple(map(get, names)) for names in self.name_groups))
            return None if writes else result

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
