"""Has a model's own modules run on the fused kernels. Each gets a class in front of its own, and
keeps its layers and its state. Whatever has to see a layer being called, such as a hook, does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _migrations
from .._formats.elements import WIDE_DTYPES
from .._formats.granularities import BLOCK
from .._fusion import deferring, scopes
from .._fusion.calls import as_mlp
from .._fusion.experts import is_llama_4s
from .._fusion.facts import Finding
from .._fusion.modules import mlp_in, norm_in, norm_with_gradients
from .._fusion.roles import blocks_of, calls_foreign_code, joined_groups, place_among_joined
from .._integrations import accelerate
from .._ops.dense.check import check_depths
from .._ops.sharing import is_sharing, sharing_tokens
from .._ops.tokens import as_rows, autocast, like
from .._ops.training.mlp import trainable_mlp
from .._support import torch_internals as internals
from .._support.checks import check_tensor
from ._adapters import lora_class, with_lora
from ._experts import Experts
from ._joined_projections import freeze_joined
from ._linear import Linear
from ._side_by_side import lay_side_by_side

_classes: dict[tuple[type, type], type[Fused]] = {}  # By their bases.
_DERIVED = ("_finding", "_findings", "_token_widths", "_layer_groups", "_guesses", "_mean_weights")


class Fused(torch.nn.Module):
    """It goes in front of a module's own class."""

    def prepare(self) -> None:
        """Works out again all that it has derived from the module."""

    def _fused_forward(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """`forward`, given the module's own."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.prepare()
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        state = {name: value for name, value in state.items() if name not in _DERIVED}
        return _blank, self.combined_class().__bases__, state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.pickled_block(state))  # type: ignore[no-untyped-call]
        self.prepare()

    @classmethod
    def combined_class(cls) -> Any:
        """That of a fusion and the module's own. Other libraries may have put more in front."""
        return next(kind for kind in cls.__mro__ if kind in _classes.values())


class Block(Fused):
    """Without gradients, its operations are put off and fused: see _fusion/deferring.py. With them,
    its layers share their tokens."""

    _was_hurried = False
    _calls_compiled: list[bool]  # A model's blocks share it, so only one has to find that out.

    def prepare(self) -> None:
        named = {name: m for name, m in self.named_modules() if isinstance(m, Linear)}
        layers, likely = named.values(), (tuple(map(named.get, g)) for g in joined_groups(named))
        self._guesses = {layer: group for group in likely if group[1:] for layer in group}
        self._token_widths = {(layer.in_features,) for layer in layers}
        vars(self).setdefault("_calls_compiled", [False])
        self._mean_weights = sum(x.in_features * x.out_features for x in layers) / max(
            len(layers), 1
        )
        # The layers that have run together, by whether the block was hurried then.
        self._layer_groups: dict[bool, scopes.Groups] = {}
        for module in self.modules():
            if module is self or not isinstance(module, Fused):
                lay_side_by_side(
                    [module._modules[n] for n in sorted(module._modules, key=place_among_joined)]
                )

    def _fused_forward(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if is_compiling() or scopes.current() is not None:
            return own(*arguments, **keywords)
        if torch.is_grad_enabled():
            return self._with_gradients(own, arguments, keywords)
        if (
            self._calls_compiled[0]
            or internals.is_any_autocast_enabled()
            or internals.is_intercepted()
            or not internals.inner_modules_run_only_their_forward(self)
        ):
            return own(*arguments, **keywords)
        first = next((t for t in (*arguments, *keywords.values()) if isinstance(t, Tensor)), None)
        if type(first) is not Tensor:
            return own(*arguments, **keywords)
        is_hurried = vars(self)["_was_hurried"] = scopes.is_bound_by_the_host(
            first, self._mean_weights
        )
        groups = self._layer_groups.get(is_hurried)
        scope: scopes.Scope
        if is_hurried and groups is not None:
            scope = scopes.Hurried(groups)
        else:
            scope = deferring.Deferring(
                first, groups or {}, self._guesses, self._token_widths, is_hurried
            )
        result = scope.call(own, arguments, keywords)
        if scope.ready:  # Layers that it ran together no longer share their tokens.
            self._layer_groups.pop(is_hurried, None)
        else:
            self._layer_groups[is_hurried] = scope.groups
        self._calls_compiled[0] |= scope.has_met_compiler
        return result

    def _with_gradients(self, own: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if is_sharing():
            return own(*arguments, **keywords)
        if (kind := lora_class()) is not None:  # Adapters are mostly added after `convert`.
            for module in self.modules():
                if type(module) is kind:
                    accelerate.set_class(module, _combined(Lora, kind))
        if not internals.inner_modules_run_only_their_forward(self):
            return own(*arguments, **keywords)
        with sharing_tokens():
            return own(*arguments, **keywords)


class Lora(Fused):
    """Compiled, the adapter's sum is Inductor's to fuse."""

    def _fused_forward(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        is_usual = not is_compiling() and torch.is_grad_enabled() and len(arguments) == 1
        result = with_lora(self, *arguments) if is_usual and not keywords else None
        return own(*arguments, **keywords) if result is None else result


class FusedNorm(Fused):
    """Inside a block it is one node, in place of one for each of its operations. With gradients it
    is one of torch's fused norms."""

    def prepare(self) -> None:
        self._findings: dict[tuple[torch.dtype, int], Finding] = {}  # By type and width.

    def _fused_forward(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return own(*arguments, **keywords)
        scope, has_gradients = scopes.current(), torch.is_grad_enabled()
        if (
            (scope is None and not has_gradients)
            or keywords
            or len(arguments) != 1
            or not isinstance(x := arguments[0], Tensor)
        ):
            return own(*arguments, **keywords)
        outline = x if type(x) is Tensor else getattr(x, "node", x)
        form = outline.dtype, outline.shape[-1] if outline.shape else 0
        if (finding := self._findings.get(form)) is None or not finding.facts.hold_for(self):
            finding = self._findings[form] = norm_in(
                self, self.combined_class().__bases__[1], *form
            )
        if scope is None:
            result = norm_with_gradients(x, finding, self._parameters)
        else:
            result = finding.norm and scope.norm(x, finding.norm, self._parameters, finding.dtype)
        return own(x) if result is None else result


class Mlp(Fused):
    """It is one call also with gradients, under autocast, and in an exported graph."""

    _finding: Finding

    @property
    def layer_names(self) -> tuple[str, ...]:
        """All but the last read its input. There are none if it has become something else."""
        return self._finding.layers

    def prepare(self) -> None:
        self._recognise()
        lay_side_by_side([self._modules.get(name) for name in self.layer_names[:-1]])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not self._finding.facts.hold_for(self):  # Compiled code could not look again.
            self._recognise()
        return self

    def _recognise(self) -> None:
        self._finding = _mlp_in(self, self.combined_class().__bases__[1])

    def _fused_forward(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._finding.facts.hold_for(self):
            if is_compiling():
                return own(*arguments, **keywords)
            self._recognise()
        activation, is_gated, modules = (
            self._finding.activation,
            self._finding.is_gated,
            self._modules,
        )
        layers: list[Any] = [modules.get(name) for name in self._finding.layers]
        if (
            activation is None
            or keywords
            or len(arguments) != 1
            or not isinstance(x := arguments[0], Tensor)
            or not all(
                type(each) is Linear and internals.runs_only_its_forward(each) for each in layers
            )
        ):
            return own(*arguments, **keywords)
        calls = [layer.as_call() for layer in layers]
        if (
            any(each is None for each in calls)
            or (call := as_mlp(calls, activation, is_gated)) is None
        ):
            return _train(layers, x, activation, is_gated) if _can_train(layers, x) else own(x)
        scope = None if is_compiling() else scopes.current()
        if scope is not None and (result := scope.product(call, x)) is not None:
            return result
        x = autocast(x)
        if layers[0].needs_bf16 and x.dtype != torch.bfloat16:
            return own(arguments[0])
        return call.op.by_name(call.arguments | {"x": x})


class Llama4Moe(Fused):
    """Its own code gives every expert every token, most of them times zero."""

    experts: Any
    router: Any
    shared_expert: Any

    def _fused_forward(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        experts = self.experts
        is_plain = type(experts) is Experts and internals.runs_only_its_forward(experts)
        if keywords or len(arguments) != 1 or not is_plain:
            return own(*arguments, **keywords)
        x = as_rows(arguments[0])
        scores, logits = self.router(x)
        shares, ids = scores.topk(self.router.top_k)
        return self.shared_expert(x) + experts(x, ids, shares), logits


GatedMlp, SharedProjections = Mlp, Block  # As earlier pickles name them.


def fuse(model: torch.nn.Module) -> None:
    """Also takes apart what has no quantised layers any more."""
    blocks = blocks_of(model, lambda module: isinstance(module, Linear))
    blocks = {block for block in blocks if not calls_foreign_code(block)}
    inside = {module for block in blocks for module in block.modules()}
    calls_compiled = [False]
    for module in reversed([*model.modules()]):
        if isinstance(module, Fused) and type(module) in _classes.values():
            accelerate.set_class(module, type(module).__bases__[1])
            for name in (*_DERIVED, "_calls_compiled", "_was_hurried"):
                vars(module).pop(name, None)
        if not isinstance(module, Fused) and (kind := _fusion_for(module, blocks, inside)):
            accelerate.set_class(module, _combined(kind, type(module)))
        if isinstance(module, Block):
            module._calls_compiled = calls_compiled
        if isinstance(module, Fused):
            module.prepare()


def _fusion_for(module: Any, blocks: set[Any], inside: set[Any]) -> type[Fused] | None:
    kind, layers = type(module), sum(isinstance(child, Linear) for child in module.children())
    if is_llama_4s(kind, "Llama4TextMoe") and isinstance(module.experts, Experts):
        return Llama4Moe
    if layers >= 2 and _mlp_in(module, kind, training=False).activation:
        return Mlp
    if module in blocks:
        return Block
    # torch's RMSNorm is slow on attention's heads.
    is_foreign = kind is torch.nn.RMSNorm or not kind.__module__.startswith(("torch.", "fp8gemm."))
    if module in inside and not module._modules and is_foreign:
        first = next(module.parameters(), torch.empty(2, dtype=torch.float32))
        return (
            FusedNorm
            if first.dim() == 1 and norm_in(module, kind, first.dtype, len(first)).norm
            else None
        )
    return None


def _mlp_in(block: torch.nn.Module, kind: type, training: bool | None = None) -> Finding:
    finding = mlp_in(block, kind, lambda module: isinstance(module, Linear), training)
    *first, down = [getattr(block, name) for name in finding.layers] or [None]
    # Otherwise the gate would broadcast.
    fits = all(
        layer.out_features * len(first) == (1 + finding.is_gated) * down.in_features
        for layer in first
    )
    return finding if fits else Finding(finding.facts)


def _can_train(layers: list[Any], x: Tensor) -> bool:
    """The weights may not be split over GPUs, and neither may the tokens."""
    return (
        all(layer.is_trainable and layer.fused_form == layers[0].fused_form for layer in layers)
        and not any(hasattr(t, "placements") for t in (x, *(layer.weight for layer in layers)))
        and x.numel() != 0
        and layers[-1].in_features % BLOCK == 0
    )


def _train(layers: list[Any], x: Tensor, activation: str, is_gated: bool) -> Tensor:
    check_tensor("x", x := autocast(x), WIDE_DTYPES)
    check_depths(x, layers[0].weight)
    projections = [(layer.weight, layer.bias) for layer in layers]
    return like(x, trainable_mlp(as_rows(x), projections, layers[0]._recipe, activation, is_gated))


def _combined(fusion: type[Fused], own: type[torch.nn.Module]) -> type[Fused]:
    """It keeps the module's name and its signature, by which other libraries know it."""
    if (bases := (fusion, own)) not in _classes:

        def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
            return self._fused_forward(super(fusion, self).forward, *arguments, **keywords)

        # torch.compile counts compilations for each code object, so classes do not share one.
        copy = FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
        kind: Any = type(own.__name__, bases, {"__module__": own.__module__})
        # Only now, since transformers wraps a new subclass's `forward` in checkpointing again.
        kind.forward = functools.update_wrapper(copy, own.forward, updated=())
        if hasattr(own, "fuse_projections"):
            kind.fuse_projections = _fuse_projections
        _classes[bases] = kind
    return _classes[bases]


def _fuse_projections(self: Any, *arguments: Any, **keywords: Any) -> None:
    super(self.combined_class(), self).fuse_projections(*arguments, **keywords)
    freeze_joined(self)


def _blank(fusion: type[Fused], own: type[torch.nn.Module]) -> Fused:
    """Pickles name this function and the fusions."""
    return object.__new__(_combined(fusion, own))
