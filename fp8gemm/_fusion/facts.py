"""What a trace of a module read from it. Its result holds for as long as these do."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._ops.norm.check import Norm
from .._support.torch_internals import runs_only_its_forward

ABSENT, ANY_VALUE = object(), object()


class Facts:
    def __init__(self, kind: type, is_plain: bool = True) -> None:
        self.kind, self.forward = kind, getattr(kind, "forward", None)
        self.is_plain = is_plain  # Whether calling it is just its `forward`.
        self.attributes: dict[str, tuple[type, Any]] = {}
        self.parameters: dict[str, tuple[torch.Size, torch.dtype]] = {}
        self.children: dict[str, Facts] = {}

    def hold_for(self, module: torch.nn.Module) -> bool:
        if self.kind.forward is not self.forward:  # type: ignore[attr-defined]
            return False
        for name, (kind, value) in self.attributes.items():
            found = getattr(module, name, ABSENT)
            if type(found) is not kind:
                return False
            if value is not ANY_VALUE and getattr(found, "__func__", found) != value:
                return False
        for name, form in self.parameters.items():
            found = module._parameters.get(name)
            if type(found) is not torch.nn.Parameter or (found.shape, found.dtype) != form:
                return False
        for name, facts in self.children.items():
            child = module._modules.get(name)
            if child is None or type(child) is not facts.kind:
                return False
            if runs_only_its_forward(child) != facts.is_plain or not facts.hold_for(child):
                return False
        return True


class Finding(NamedTuple):
    facts: Facts
    activation: str | None = None  # None if it is none that kernels have.
    layers: tuple[str, ...] = ()  # An MLP's gate if it is a layer of its own, then up and down.
    is_gated: bool = True
    is_interleaved: bool = False
    norm: Norm | None = None
    dtype: torch.dtype | None = None  # Of the norm's result.
    is_fp32: bool = False  # Whether the norm's code measures its rows in FP32.
