"""The calls as torch.ops.fp8gemm operators, for torch.compile, export and tensor subclasses."""

from __future__ import annotations

import ast
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._problem.config import Config
from .._problem.grouped import check_grouped, check_masked
from .._problem.operand import check_dense, check_microscaled
from .._problem.product import Check, Tensors, check_bmm
from .._runtime.plan import plans

# Library.impl costs a third of the host time of torch.library.custom_op.
LIBRARY = torch.library.Library("fp8gemm", "DEF")

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing

_OPERANDS = "Tensor input, Tensor mat2, Tensor scale_a, Tensor scale_b"
_TYPES = "ScalarType? out_dtype=None, bool use_fast_accum=False"
_DENSE = f"{_OPERANDS}, Tensor? bias=None, Tensor? scale_result=None, {_TYPES}, *, float alpha=1.0"
_MASKED = f"{_OPERANDS}, Tensor counts, Tensor? bias=None, {_TYPES}, *, int? expected_m=None"
_MICROSCALED = (
    f"{_OPERANDS}, Tensor? bias=None, Tensor? global_a=None, Tensor? global_b=None, "
    "ScalarType? out_dtype=None, *"
)
_GROUPED = (
    f"{_OPERANDS}, Tensor? offs=None, Tensor? bias=None, Tensor? scale_result=None, {_TYPES}, *"
)


def need_dispatcher(tensors: tuple[Any, ...], has_gradient: bool = True) -> bool:
    """Whether anything in torch has to see this call. If not, going round it saves host time."""
    if is_dynamo_compiling():
        return meet_dtensor()
    wants_gradient = False
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _PLAIN_TYPES:
                return meet_dtensor()
            wants_gradient = wants_gradient or tensor.requires_grad
    if _dispatch_modes() or _function_modes() or _transforms() or _jit_tracing():
        return True
    return wants_gradient and has_gradient and torch.is_grad_enabled()


def meet_dtensor() -> bool:
    """Registers the sharding rules once DTensor is in use. It is too slow to import otherwise."""
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module(".sharding", __package__)
    return True


# Dynamo calls such a function rather than tracing it. The public decorator would import Dynamo.
meet_dtensor._dynamo_marked_constant = True  # type: ignore[attr-defined]


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, run, key)
    torch.library.register_fake(f"fp8gemm::{name}", fake, lib=LIBRARY)


def config_text(config: Mapping[str, Any] | None) -> str | None:
    """Op schemas have no mappings, so a configuration travels as a Python literal."""
    if config is None:
        return None
    return "{" + ", ".join(f"{name!r}: {value!r}" for name, value in config.items()) + "}"


@functools.lru_cache(maxsize=1024)
def _parse_config(text: str) -> Config:
    try:
        return Config.parse(ast.literal_eval(text))
    except SyntaxError:
        raise ValueError(f"config is {text!r}; use a mapping of numbers and words") from None


def _define_product(name: str, arguments: str, check: Check | None, writes: bool = False) -> None:
    """Defines an op that returns its result, or with `writes` one that takes `out` first."""
    head, tail = ("Tensor(a!) out, ", "()") if writes else ("", "Tensor")
    schema = f"{name}({head}{arguments}, str? config=None) -> {tail}"
    renamed = {"offs": "groups", "counts": "groups"}
    names = [renamed.get(a.name, a.name) for a in torch._C.parse_schema(schema).arguments]

    def unpack(positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Tensors, Check]:
        named.update(zip(names, positional, strict=False))
        tensors = Tensors._make(map(named.get, Tensors._fields))
        return tensors, check or check_masked(named.get("expected_m"))

    def run(*positional: Any, **named: Any) -> Tensor | None:
        (tensors, check_call), get = unpack(positional, named), named.get
        config = _parse_config(text) if (text := get("config")) is not None else None
        options = (check_call, get("out_dtype"), get("use_fast_accum", False), config)
        result = plans.find(tensors, options)(tensors, get("alpha", 1.0), get("beta", 0.0))
        return None if writes else result

    def fake(*positional: Any, **named: Any) -> Tensor | None:
        tensors, check_call = unpack(positional, named)
        product = check_call(tensors, named.get("out_dtype"))
        return None if writes else product.a.new_empty(product.out_shape, dtype=product.out_dtype)

    define(schema, run, fake)


_define_product("scaled_mm", _DENSE, check_dense)
_define_product("scaled_mm_into", f"{_DENSE}, float beta=0.0", check_dense, writes=True)
_define_product("scaled_bmm", _DENSE, check_bmm)
_define_product("scaled_bmm_into", f"{_DENSE}, float beta=0.0", check_bmm, writes=True)
_define_product("microscaled_mm", _MICROSCALED, check_microscaled)
_define_product("scaled_grouped_mm", _GROUPED, check_grouped)
_define_product("masked_grouped_mm", _MASKED, None)
_define_product("masked_grouped_mm_into", _MASKED, None, writes=True)
