"""One call of a block in eager mode. Its layers and norms ask the scope before they run alone."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._ops.norm.check import Norm
from .._support import settings
from .._support.torch_internals import is_any_autocast_enabled, version_of
from .calls import Call, joined
from .evaluating import normalised, note

# For a layer: those that read the same tokens, each with whether its result must be contiguous.
Groups = dict[Any, dict[Any, bool]]
# Tokens times weights, for a layer that takes a Hopper card as long as deferring it takes the host.
_LEAST_WORK = 3e10

_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current = _current.get


def is_bound_by_the_host(x: Tensor, mean_weights: float) -> bool:
    """Not if a graph will replay the call, or if its bits may not depend on its size."""
    if not x.is_cuda or not x.dim() or x.numel() * mean_weights >= _LEAST_WORK * x.shape[-1]:
        return False
    return not settings.current.batch_invariant and not torch.cuda.is_current_stream_capturing()


class Scope:
    has_met_compiler = False

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.ready: dict[tuple[Any, Hashable], Tensor] = {}  # Results, by layer and tokens.

    def call(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        token = _current.set(self)
        try:
            return forward(*args, **kwargs)
        finally:
            _current.reset(token)

    def linear(self, layer: Any, x: Any) -> Tensor | None:
        """The layer's result, or None if it should find that itself."""
        raise NotImplementedError

    def product(self, call: Call, x: Any) -> Tensor | None:
        """The same, for the call of a layer or of a whole MLP."""
        return None

    def norm(self, x: Any, norm: Norm, parameters: Any, dtype: Any) -> Tensor | None:
        """The same, for a norm whose weight and bias are names among the parameters."""
        arguments = {"norm_eps": norm.eps, "norm_kind": norm.kind}
        if norm.weight is not None:
            arguments["norm_weight"] = parameters[norm.weight]
            arguments["norm_weight_offset"] = norm.weight_offset
        if norm.bias is not None:
            arguments["norm_bias"] = parameters[norm.bias]
        return normalised(x, arguments, dtype)

    def from_its_group(
        self, layer: Any, tokens: Hashable, run: Callable[[Call], Tensor]
    ) -> Tensor | None:
        """The first of a group to be called runs them all."""
        if layer not in self.groups:
            return None
        if (layer, tokens) not in self.ready:
            layers = self.groups[layer]
            calls = [each.as_call() for each in layers]
            if not all(calls) or (whole := joined(calls)) is None:
                return None
            parts = run(whole).split_with_sizes([each.out_features for each in layers], -1)
            for each, part in zip(layers, parts, strict=True):
                self.ready[each, tokens] = part.contiguous() if layers[each] else part
        return self.ready.pop((layer, tokens))


class Hurried(Scope):
    """With few tokens the host sets the pace, and putting operations off would cost more than it
    saves. So this runs only norms, and the groups that the block's first such call has shown."""

    def __init__(self, groups: Groups) -> None:
        super().__init__(groups)
        self._read: list[Tensor] = []  # So that no other tensor gets their ids.

    def linear(self, layer: Any, x: Any) -> Tensor | None:
        if (
            layer not in self.groups
            or not self._can_take(x)
            or not layer.can_take(x.shape, x.dtype)
        ):
            return None

        def run(call: Call) -> Tensor:
            note(call)
            self._read.append(x)
            return call.op.by_name(call.arguments | {"x": x})  # type: ignore[no-any-return]

        return self.from_its_group(layer, (id(x), x.is_inference() or version_of(x)), run)

    def norm(self, x: Any, norm: Norm, parameters: Any, dtype: Any) -> Tensor | None:
        return super().norm(x, norm, parameters, dtype) if self._can_take(x) else None

    def _can_take(self, x: Any) -> bool:
        return type(x) is Tensor and not torch.is_grad_enabled() and not is_any_autocast_enabled()
