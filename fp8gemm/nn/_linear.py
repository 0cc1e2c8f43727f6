"""The quantised linear layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.runtime.gradients import wants_gradient
from .._formats.arrangement import Arrangement
from .._formats.elements import WIDE_DTYPES
from .._formats.frozen import FrozenWeight, unpacked
from .._formats.granularities import MICRO_BLOCKS
from .._formats.recipe import Recipe, TokenRule, token_rule
from .._fusion import scopes
from .._fusion.calls import Call
from .._fusion.linears import is_grouped
from .._integrations import accelerate
from .._ops.dense.op import BARE_LINEAR, LINEAR
from .._ops.matmul.calls import scaled_bmm
from .._ops.quantize.calls import quantize_tokens
from .._ops.tokens import autocast
from .._ops.training.linear import trainable_linear
from .._support.checks import check_tensor
from ._layer import Layer, check_recipe


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` with a recipe. Its weights are frozen; or with `training` they stay wide,
    and the forward pass and both gradients are quantised on every call."""

    arrangements = {"weight": Arrangement()}  # noqa: RUF012
    wide_class = torch.nn.Linear
    input_scale: Tensor | None
    place = 0  # Among its siblings, in memory.
    last_call: tuple[Any, ...] | None = None  # What a block last fused it into, for `report`.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "rowwise",
        training: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        (self.make_trainable if training else self.quantize)(check_recipe(recipe, training))

    @staticmethod
    def adopt(layer: Any) -> Linear:
        """Makes a linear layer or a Conv1D one of these, with its weights still wide. It stays the
        same object, so its hooks and all references hold."""
        if not isinstance(layer, Linear):
            if not isinstance(layer, torch.nn.Linear):
                layer.in_features, layer.out_features = layer.weight.shape
                layer.weight = torch.nn.Parameter(layer.weight.t(), layer.weight.requires_grad)
            layer.wide_class = type(layer)
            accelerate.set_class(layer, GroupedLinear if is_grouped(type(layer)) else Linear)
            layer.after_adoption()
        assert isinstance(layer, Linear)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        parameters = self._parameters
        weight = parameters.get("weight")
        if not isinstance(weight, FrozenWeight):
            if self.is_trainable:
                return trainable_linear(input, self.weight, self.bias, self._recipe)
            check_tensor("weight", self.weight, WIDE_DTYPES)
            return torch.nn.functional.linear(input, self.weight, self.bias)
        if weight.requires_grad and torch.is_grad_enabled():
            self._refuse_gradient()
        if not is_dynamo_compiling() and (scope := scopes.current()) is not None:
            if (known := scope.linear(self, input)) is not None:
                return known
        x = given = autocast(input)
        if self.needs_bf16 and getattr(x, "dtype", None) in (torch.float16, torch.float32):
            x = x.bfloat16()
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        # In the order of BARE_LINEAR.Inputs, whose keywords would cost 3% of a call's host time.
        codes, input_scale = unpacked(weight.codes), self._buffers["input_scale"]
        tensors = x, codes, weight.scale, bias, input_scale, weight.global_scale
        result: Tensor = BARE_LINEAR(tensors, self._options)
        return result if x is given else result.to(given.dtype)

    def as_call(self) -> Call | None:
        """None unless it is frozen, and all its tensors are its own."""
        parameters = self._parameters
        weight = parameters.get("weight")
        if not isinstance(weight, FrozenWeight) or weight.requires_grad or "bias" not in parameters:
            return None
        arguments = {
            "weight": unpacked(weight.codes),
            "weight_scale": weight.scale,
            **self._keywords,
        }
        for name, tensor in (
            ("bias", parameters["bias"]),
            ("input_scale", self._buffers["input_scale"]),
            ("global_scale", weight.global_scale),
        ):
            if tensor is not None:
                arguments[name] = tensor
        return Call(LINEAR, arguments, self.fused_form, (self,))

    def can_take(self, shape: Any, dtype: torch.dtype) -> bool:
        """Whether its call could run later on such tokens, and raise nothing."""
        fits = shape[-1:] == (self.in_features,) and 0 not in shape
        is_plain = type(getattr(self._parameters.get("weight"), "codes", None)) is Tensor
        return fits and is_plain and (dtype == torch.bfloat16 or not self.needs_bf16)

    @property
    def early_rule(self) -> TokenRule:
        """For tokens that are quantised before their product is known, as FP8 ones can be."""
        given = self._buffers["input_scale"]
        return self._rule if given is None or self.needs_bf16 else TokenRule("tensorwise", given)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"last_call": None}  # type: ignore[no-untyped-call, no-any-return]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}, training={self.is_trainable}"

    def wide_tensors(
        self, state: Mapping[str, Any], prefix: str, names: Sequence[str]
    ) -> dict[str, Tensor]:
        tensors = super().wide_tensors(state, prefix, names)
        return (
            tensors
            if issubclass(self.wide_class, torch.nn.Linear)
            else {n: t.t() for n, t in tensors.items()}
        )

    def _derive_options(self) -> None:
        recipe = self._recipe
        self.needs_bf16, self._keywords = recipe.needs_bf16, recipe.options
        self._options = tuple(BARE_LINEAR.Options(**self._keywords))
        self._rule = TokenRule(None)
        if not self.needs_bf16:
            self._rule = token_rule(recipe.format, None, recipe.amax_cap, recipe.scale_rounding)
        # Layers with equal ones can run in one call. Those calls quantise tokens only to FP8.
        is_usual = recipe.tokens not in MICRO_BLOCKS
        self.fused_form = (recipe.weights, *recipe.options.values()) if is_usual else None


class GroupedLinear(Linear):
    """Tokens are (..., groups, K), and each group meets its own rows of the weights. Where that is
    no batched FP8 product, the model's own code multiplies by their values."""

    n_groups: int

    def forward(self, input: Tensor) -> Tensor:
        weight, groups = self._parameters.get("weight"), self.n_groups
        rows, x = self.out_features // groups, autocast(input)
        if (
            not isinstance(weight, FrozenWeight)
            or self.needs_bf16
            or rows % (weight.format.block_rows or 1)
            or wants_gradient(x)
            or x.numel() == 0
        ):
            return self.wide_class.forward(self, input)
        tokens = quantize_tokens(x.reshape(-1, self.in_features), self.early_rule)
        data, scale = (_by_group(t, (-1, groups)).transpose(0, 1) for t in tokens[:2])
        codes, scales = (_by_group(t, (groups, -1)).mT for t in (weight.codes, weight.scale))
        fast = self._keywords["use_fast_accum"]
        result = scaled_bmm(data, codes, scale, scales, out_dtype=x.dtype, use_fast_accum=fast)
        return result.transpose(0, 1).reshape(*x.shape[:-2], groups, rows)

    def as_call(self) -> None:
        return None


def _by_group(matrix: Tensor, sizes: tuple[int, int]) -> Tensor:
    """One scale stays one."""
    return matrix[None] if len(matrix) == 1 else torch.unflatten(matrix, 0, sizes)
