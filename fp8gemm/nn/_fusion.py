"""Has a model's own blocks run their FP8 layers together: gated MLPs, and q, k and v.

A block keeps its layers, and reads their tensors at every call. Whenever something has to see one
of those layers being called, such as a hook or an adapter, the block runs as it was written.
"""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .._core.problem import BLOCK
from .._core.runtime import gpu
from .._formats.elements import WIDE_DTYPES
from .._fusion.gates import activation_of
from .._integrations import accelerate
from .._ops.dense.apart import as_rows, autocast, like
from .._ops.dense.check import check_depths
from .._ops.dense.fused import GATED_MLP, QKV_LINEAR
from .._ops.dense.linear import RECIPES
from .._ops.training.mlp import trainable_mlp
from .._support.checks import check_tensor
from .._support.layout import ALIGNMENT
from .._support.torch_internals import runs_only_its_forward
from ._layer import unpacked
from ._linear import Linear

# These give all three projections their first argument, and take results that are views.
_ATTENTION = re.compile(
    r"transformers\.models\..*\.(Llama|Mi[sx]tral|Ministral3?|Qwen[23](Moe)?|Gemma[23]?|GptOss)"
    r"Attention"
)
_classes: dict[tuple[type, type], type[_Fused]] = {}  # By their bases.


class _Fused(torch.nn.Module):
    """It goes in front of a block's own class."""

    together: ClassVar[tuple[str, ...]]  # The layers that read the block's input.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.lay_out()
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, vars(self)

    def lay_out(self) -> None:
        """Matrices that follow each other in memory take one launch."""
        layers: list[Any] = [self._modules[name] for name in self.together]
        if all(type(layer) is Linear and layer.is_frozen for layer in layers):
            for name in ("weight", "weight_scale", "bias"):
                _lay_side_by_side([getattr(layer, name) for layer in layers])


class GatedMlp(_Fused):
    together = ("gate_proj", "up_proj")
    _activation: str
    _other_modules: dict[str, type[torch.nn.Module]]  # As when the activation was recognised.

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        modules = self._modules
        layers: list[Any] = [modules["gate_proj"], modules["up_proj"], modules["down_proj"]]
        if keywords or len(arguments) != 1 or not self._is_as_recognised():
            return super().forward(*arguments, **keywords)
        x, (gate, up, down) = autocast(arguments[0]), layers
        if not _can_fuse(x, layers):
            if not _can_train_fused(x, layers):
                return super().forward(*arguments)
            check_tensor("x", x, WIDE_DTYPES)
            check_depths(x, gate.weight)
            projections = [(layer.weight, layer.bias) for layer in layers]
            return like(x, trainable_mlp(as_rows(x), projections, gate.recipe, self._activation))
        (*first, bias, factor), (*second, down_bias, down_factor) = _tensors(gate), _tensors(down)
        return GATED_MLP(
            (
                *(x, *first, *second, bias, down_bias, factor, down_factor),
                *(None, None, None, None, *_tensors(up), None),
            ),
            (self._activation, 0.0, False, gate.amax_cap, gate.scale_rounding, None),
        )

    def _is_as_recognised(self) -> bool:
        for name, kind in self._other_modules.items():
            module = self._modules[name]
            if module is None or type(module) is not kind or not runs_only_its_forward(module):
                return False
        return True


class SharedProjections(_Fused):
    together = ("q_proj", "k_proj", "v_proj")

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        layers: list[Any] = [self._modules[name] for name in self.together]
        x = autocast(hidden_states)
        if not (torch.is_grad_enabled() and x.requires_grad) and _can_fuse(x, layers):
            q, k, v = map(_tensors, layers)
            results = QKV_LINEAR(
                (x, *q[:2], *k[:2], *v[:2], *q[2:], *k[2:], *v[2:], None),
                (layers[0].amax_cap, layers[0].scale_rounding, None),
            ).split([layer.out_features for layer in layers], dim=-1)
            # The results travel on an alias that lives for this call, so nothing can go stale.
            hidden_states = hidden_states.view(hidden_states.shape)
            hidden_states._fp8gemm_results = dict(zip(layers, results, strict=True))  # type: ignore[attr-defined]
        return super().forward(hidden_states, *arguments, **keywords)


def fuse(model: torch.nn.Module) -> None:
    """Also takes apart the blocks that have no quantised layers any more."""
    for block in model.modules():
        if isinstance(block, _Fused):
            if _has_ours(block, block.together):
                block.lay_out()
            else:
                accelerate.set_class(block, type(block).__bases__[1])
                for name in ("_activation", "_other_modules"):
                    vars(block).pop(name, None)
        elif (kind := _fusion_for(block)) is not None:
            accelerate.set_class(block, _combined(kind, type(block)))
            assert isinstance(block, _Fused)
            block.lay_out()


def _fusion_for(block: Any) -> type[_Fused] | None:
    kind, names = type(block), (*GatedMlp.together, "down_proj")
    if _has_ours(block, SharedProjections.together):
        known = _ATTENTION.fullmatch(f"{kind.__module__}.{kind.__name__}")
        return SharedProjections if known else None
    if not _has_ours(block, names):
        return None
    found = {activation_of(functools.partial(_gate_of, block, mode)) for mode in (False, True)}
    if len(found) != 1 or None in found:
        return None
    block._activation = found.pop()
    block._other_modules = {n: type(m) for n, m in block.named_children() if n not in names}
    return GatedMlp


def _gate_of(block: torch.nn.Module, training: bool, both: Tensor) -> Tensor:
    """Runs the block with stand-ins for its layers. Raises unless all it does is apply a gate."""
    x, result, inner = torch.ones_like(both), torch.ones_like(both), []

    def first(half: Tensor, given: Tensor) -> Tensor:
        if given is not x:
            raise ValueError("the input is changed")
        return half

    def down(given: Tensor) -> Tensor:
        inner.append(given)
        return result

    twin: Any = copy.copy(block)
    gate, up = (functools.partial(first, half) for half in both.chunk(2, dim=1))
    others = {n: copy.copy(m) for n, m in block.named_children()}
    for module in (twin, *others.values()):
        module.training, module._forward_hooks, module._forward_pre_hooks = training, {}, {}
    twin._modules = others | {"gate_proj": gate, "up_proj": up, "down_proj": down}
    with torch.random.fork_rng(devices=[]):
        returned = type(block).forward(twin, x)
    has_state = any(
        True for m in others.values() if not isinstance(m, Linear) for _ in m.parameters()
    )
    if returned is not result or has_state or not (x.eq(1).all() and result.eq(1).all()):
        raise ValueError("the result is changed")
    (found,) = inner
    return found


def _has_ours(block: torch.nn.Module, names: Sequence[str]) -> bool:
    return all(isinstance(block._modules.get(name), Linear) for name in names)


def _can_fuse(x: Any, layers: list[Any]) -> bool:
    first = layers[0]
    for layer in layers:
        if type(layer) is not Linear or not runs_only_its_forward(layer):
            return False
        buffers = layer._buffers
        if (
            buffers["weight_scale"] is None
            or buffers["input_scale"] is not None
            or layer.recipe != first.recipe
            or layer.amax_cap != first.amax_cap
            or layer.scale_rounding != first.scale_rounding
        ):
            return False
    return isinstance(x, Tensor) and (first.recipe in RECIPES or x.dtype == torch.bfloat16)


def _can_train_fused(x: Any, layers: list[Any]) -> bool:
    """The weights may not be split over GPUs, and neither may the tokens."""
    return (
        isinstance(x, Tensor)
        and x.numel() != 0
        and all(
            type(layer) is Linear
            and runs_only_its_forward(layer)
            and not layer.is_frozen
            and layer.recipe == layers[0].recipe
            and not hasattr(layer.weight, "placements")
            for layer in layers
        )
        and not hasattr(x, "placements")
        and layers[0].weight.shape == layers[1].weight.shape
        and len(layers[0].weight) % BLOCK == 0
    )


def _tensors(layer: Linear) -> tuple[Any, ...]:
    buffers = layer._buffers
    return unpacked(layer.weight), buffers["weight_scale"], layer.bias, buffers.get("global_scale")


def _combined(fusion: type[_Fused], own: type[torch.nn.Module]) -> type[_Fused]:
    """It keeps the block's name, by which transformers finds blocks."""
    if (bases := (fusion, own)) not in _classes:
        _classes[bases] = type(own.__name__, bases, {"__module__": own.__module__})
    return _classes[bases]


def _blank(fusion: type[_Fused], own: type[torch.nn.Module]) -> _Fused:
    """Pickles name this function and the two fusions."""
    return object.__new__(_combined(fusion, own))


def _may_follow(first: Tensor, second: Tensor) -> bool:
    aligned = first.itemsize > 1 or first.nbytes % ALIGNMENT == 0
    return aligned and (first.device, first.dtype) == (second.device, second.dtype)


def _lay_side_by_side(tensors: list[Any]) -> None:
    """Each keeps a storage of its own, so nothing that saves or copies tensors takes them to be
    shared."""
    plain = (Tensor, torch.nn.Parameter)
    if not all(type(t) in plain and gpu.device_of(t) is not None for t in tensors):
        return
    pairs = list(itertools.pairwise(tensors))
    if any(not _may_follow(a, b) for a, b in pairs) or all(
        b.data_ptr() == a.data_ptr() + a.nbytes for a, b in pairs
    ):
        return
    sizes = [tensor.nbytes for tensor in tensors]
    whole = torch.empty(sum(sizes), dtype=torch.uint8, device=tensors[0].device)
    for tensor, part in zip(tensors, whole.split(sizes), strict=True):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            own = from_dlpack(part).view(tensor.dtype).view(tensor.shape)
            tensor.data = own.copy_(tensor)
