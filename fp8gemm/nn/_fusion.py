"""Has a model's own blocks run their quantised layers together: gated MLPs, and q, k and v.

A block keeps its layers, and reads their tensors at every call. Whenever something has to see one
of those layers being called, such as a hook or an adapter, the block runs as it was written.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .. import _migrations
from .._core.runtime import gpu
from .._formats.elements import WIDE_DTYPES
from .._formats.frozen import FrozenWeight, unpacked
from .._formats.granularities import BLOCK
from .._fusion.facts import Finding
from .._integrations import accelerate
from .._ops.dense.check import check_depths
from .._ops.dense.fused import GATED_MLP, QKV_LINEAR
from .._ops.tokens import as_rows, autocast, like
from .._ops.training.mlp import trainable_mlp
from .._support.checks import check_tensor
from .._support.layout import ALIGNMENT
from .._support.torch_internals import runs_only_its_forward, with_own_storage
from ._linear import Linear

# These give all three projections their first argument, and take results that are views.
_ATTENTION = re.compile(
    r"transformers\.models\..*\.(Llama|Mi[sx]tral|Ministral3?|Qwen[23](Moe)?|Gemma[23]?|GptOss)"
    r"Attention"
)
_QKV = ("q_proj", "k_proj", "v_proj")
_classes: dict[tuple[type, type], type[Fused]] = {}  # By their bases.


class Fused(torch.nn.Module):
    """It goes in front of a block's own class."""

    together: tuple[str, ...] = ()  # The layers that read the block's input.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.prepare()
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_finding", None)
        return _blank, self.combined_class().__bases__, state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.pickled_block(state))  # type: ignore[no-untyped-call]
        self.prepare()

    @classmethod
    def combined_class(cls) -> Any:
        """That of a fusion and the block's own. Other libraries may have put more in front."""
        return next(kind for kind in cls.__mro__ if kind in _classes.values())

    def prepare(self) -> None:
        """Lays its matrices side by side in memory, where they take one launch."""
        layers: list[Any] = [self._modules.get(name) for name in self.together]
        if layers and all(
            type(layer) is Linear and isinstance(layer._parameters.get("weight"), FrozenWeight)
            for layer in layers
        ):
            for tensors in zip(*(_tensors(layer)[:3] for layer in layers), strict=True):
                _lay_side_by_side(tensors)


class GatedMlp(Fused):
    _finding: Finding

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._finding.facts.hold_for(self):
            if torch.compiler.is_compiling():
                return super().forward(*arguments, **keywords)
            self._recognise()
        _, activation, names, _ = self._finding
        if activation is None or keywords or len(arguments) != 1:
            return super().forward(*arguments, **keywords)
        x, modules = autocast(arguments[0]), self._modules
        layers: list[Any] = [modules.get(name) for name in names]
        if not _can_fuse(x, layers):
            if not _can_train_fused(x, layers):
                return super().forward(*arguments)
            check_tensor("x", x, WIDE_DTYPES)
            check_depths(x, layers[0].weight)
            projections = [(layer.weight, layer.bias) for layer in layers]
            return like(x, trainable_mlp(as_rows(x), projections, layers[0]._recipe, activation))
        gate, down = _tensors(layers[0]), _tensors(layers[-1])
        up = _tensors(layers[1]) if len(layers) == 3 else (None, None, None, None)
        tensors = GATED_MLP.Inputs(
            x=x,
            gate_up=unpacked(gate[0]),
            gate_up_scale=gate[1],
            gate_up_bias=gate[2],
            gate_up_global_scale=gate[3],
            up=None if up[0] is None else unpacked(up[0]),
            up_scale=up[1],
            up_bias=up[2],
            up_global_scale=up[3],
            down=unpacked(down[0]),
            down_scale=down[1],
            down_bias=down[2],
            down_global_scale=down[3],
        )
        _, cap, rounding, fast = layers[0].fused_form
        options = GATED_MLP.Options(
            activation=activation, use_fast_accum=fast, amax_cap=cap, scale_rounding=rounding
        )
        return GATED_MLP(tensors, options)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self._finding.facts.hold_for(self):  # Compiled code could not look again.
            self._recognise()
        return self

    def prepare(self) -> None:
        if "_finding" not in vars(self) or not self._finding.facts.hold_for(self):
            self._recognise()
        super().prepare()

    def _recognise(self) -> None:
        self._finding = _gated_mlp_in(self, self.combined_class().__bases__[1])
        self.together = self._finding.layers[:-1]


class SharedProjections(Fused):
    together = _QKV

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        layers: list[Any] = [self._modules.get(name) for name in _QKV]
        x = autocast(hidden_states)
        if not (torch.is_grad_enabled() and x.requires_grad) and _can_fuse(x, layers):
            q, k, v = map(_tensors, layers)
            tensors = QKV_LINEAR.Inputs(
                x=x,
                q=unpacked(q[0]),
                q_scale=q[1],
                q_bias=q[2],
                q_global_scale=q[3],
                k=unpacked(k[0]),
                k_scale=k[1],
                k_bias=k[2],
                k_global_scale=k[3],
                v=unpacked(v[0]),
                v_scale=v[1],
                v_bias=v[2],
                v_global_scale=v[3],
            )
            _, cap, rounding, fast = layers[0].fused_form
            options = QKV_LINEAR.Options(use_fast_accum=fast, amax_cap=cap, scale_rounding=rounding)
            results = QKV_LINEAR(tensors, options).split(
                [layer.out_features for layer in layers], dim=-1
            )
            # The results travel on an alias that lives for this call, so nothing can go stale.
            hidden_states = hidden_states.view(hidden_states.shape)
            hidden_states._fp8gemm_results = dict(zip(layers, results, strict=True))  # type: ignore[attr-defined]
        return super().forward(hidden_states, *arguments, **keywords)


def fuse(model: torch.nn.Module) -> None:
    """Also takes apart the blocks that have no quantised layers any more."""
    for block in model.modules():
        count = sum(isinstance(child, Linear) for child in block.children())
        if isinstance(block, Fused) and count < 2 and type(block) in _classes.values():
            accelerate.set_class(block, block.combined_class().__bases__[1])
            for name in ("_finding", "together"):
                vars(block).pop(name, None)
        elif not isinstance(block, Fused) and count >= 2 and (kind := _fusion_for(block)):
            accelerate.set_class(block, _combined(kind, type(block)))
        if isinstance(block, Fused):
            vars(block).pop("_finding", None)
            block.prepare()


def _fusion_for(block: torch.nn.Module) -> type[Fused] | None:
    kind = type(block)
    if _ATTENTION.fullmatch(f"{kind.__module__}.{kind.__name__}"):
        is_as_written = getattr(kind.forward, "__module__", None) == kind.__module__
        return SharedProjections if is_as_written else None
    return GatedMlp if _gated_mlp_in(block, kind, training=False).activation else None


def _gated_mlp_in(block: torch.nn.Module, kind: type, training: bool | None = None) -> Finding:
    from .._fusion.gates import gated_mlp_in  # It needs sympy, which is slow to import.

    finding = gated_mlp_in(block, kind, lambda module: isinstance(module, Linear), training)
    *first, down = [getattr(block, name) for name in finding.layers] or [None]
    # Otherwise the gate would broadcast.
    fits = all(layer.out_features * len(first) == 2 * down.in_features for layer in first)
    return finding if fits else Finding(finding.facts)


def _can_fuse(x: Any, layers: list[Any]) -> bool:
    first = layers[0]
    for layer in layers:
        if type(layer) is not Linear or not runs_only_its_forward(layer):
            return False
        parameters = layer._parameters
        weight = parameters.get("weight")
        if (
            not isinstance(weight, FrozenWeight)
            or weight.requires_grad
            or "bias" not in parameters
            or layer._buffers["input_scale"] is not None
            or layer.fused_form is None
            or layer.fused_form != first.fused_form
        ):
            return False
    return isinstance(x, Tensor) and (not first._needs_bf16 or x.dtype == torch.bfloat16)


def _can_train_fused(x: Any, layers: list[Any]) -> bool:
    """The weights may not be split over GPUs, and neither may the tokens."""
    return (
        isinstance(x, Tensor)
        and x.numel() != 0
        and all(
            type(layer) is Linear
            and runs_only_its_forward(layer)
            and layer.is_trainable
            and layer.fused_form == layers[0].fused_form
            and not hasattr(layer.weight, "placements")
            for layer in layers
        )
        and not hasattr(x, "placements")
        and layers[-1].in_features % BLOCK == 0
    )


def _tensors(layer: Any) -> tuple[Any, ...]:
    """Its codes, scale, bias and global scale."""
    parameters = layer._parameters
    weight = parameters["weight"]
    return weight.codes, weight.scale, parameters.get("bias"), weight.global_scale


def _combined(fusion: type[Fused], own: type[torch.nn.Module]) -> type[Fused]:
    """It keeps the block's name, by which transformers finds blocks."""
    if (bases := (fusion, own)) not in _classes:
        _classes[bases] = type(own.__name__, bases, {"__module__": own.__module__})
    return _classes[bases]


def _blank(fusion: type[Fused], own: type[torch.nn.Module]) -> Fused:
    """Pickles name this function and the two fusions."""
    return object.__new__(_combined(fusion, own))


def _may_follow(first: Tensor, second: Tensor) -> bool:
    aligned = first.itemsize > 1 or first.nbytes % ALIGNMENT == 0
    return aligned and (first.device, first.dtype) == (second.device, second.dtype)


def _lay_side_by_side(tensors: Sequence[Any]) -> None:
    """Each keeps a storage of its own, so nothing that saves or copies tensors takes them to be
    shared."""
    plain = (Tensor, torch.nn.Parameter)
    if not all(type(t) in plain and (t.is_meta or gpu.device_of(t) is not None) for t in tensors):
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
            own = (
                (part if part.is_meta else with_own_storage(part))
                .view(tensor.dtype)
                .view(tensor.shape)
            )
            tensor.data = own.copy_(tensor)
