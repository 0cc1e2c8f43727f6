"""What became of each of a model's layers, and what that costs in accuracy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import spacing_of
from .._formats.frozen import FrozenWeight
from .._formats.quantized import Quantized
from .._formats.recipe import Recipe
from .._support.torch_internals import inner_modules_run_only_their_forward, tree_leaves
from .._support.words import printable
from ._convert import sizes_of
from ._experts import Experts
from ._fusion import Block, Mlp
from ._layer import Layer

_CALLS = {"qkv_linear": "joined", "mlp": "mlp", "gated_mlp": "gated mlp"}


class Row(NamedTuple):
    """`error` is relative to the layer's own output, and `effect` to the model's."""

    name: str
    recipe: Recipe | None  # None if it is wide.
    fused: tuple[str, ...]  # "joined", "mlp", "gated mlp", "experts", "norm", "residual", "gate".
    left: str | None  # Why it is wide, or else why nothing is fused.
    error: float | None = None
    effect: float | None = None


class Report(dict[str, Row]):
    """Rows by their layers' names. It prints as a table."""

    def __str__(self) -> str:
        from rich.console import Console  # It is slow to import.
        from rich.table import Table
        from rich.text import Text

        has_errors = any(row.error is not None for row in self.values())
        table = Table(
            "layer", "recipe", "fused", *["error", "effect"] * has_errors, "left", box=None
        )
        for name, recipe, fused, left, *errors in self.values():
            numbers = ["" if each is None else f"{each:.2%}" for each in errors] * has_errors
            cells = (name, recipe or "wide", ", ".join(fused), *numbers, left or "")
            table.add_row(*(Text(printable(cell)) for cell in cells))
        console = Console(width=400, color_system=None)
        with console.capture() as capture:
            console.print(table)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    __repr__ = __str__


def report(model: torch.nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """For each linear layer and layer of experts: its recipe, what is fused, and what was left.

    Fusion in eager mode follows what a block does, so this says what happened in the last call
    without gradients. Given the model's inputs it makes that call, and one more for each frozen
    layer to find the error that it causes. Frozen weights no longer have their wide values, so
    noise of the size of their rounding stands in for that.
    """
    layers = {name: module for name, module in model.named_modules() if _is_listed(module)}
    errors: dict[Any, tuple[float, float]] = {}
    if inputs or keywords:
        with torch.no_grad():
            errors = _errors(
                [m for m in layers.values() if isinstance(m, Layer) and m.is_frozen],
                lambda: model(*inputs, **keywords),
            )
            model(*inputs, **keywords)
    owners = {
        layer: block
        for block in reversed([*model.modules()])
        if isinstance(block, Block)
        for layer in block.modules()
    }
    in_mlps = {
        mlp._modules[name]: "gated mlp" if mlp._finding.is_gated else "mlp"
        for mlp in model.modules()
        if isinstance(mlp, Mlp) and inner_modules_run_only_their_forward(mlp)
        for name in mlp.layer_names
    }
    found = Report()
    for name, layer in layers.items():
        if not isinstance(layer, Layer) or not (layer.is_frozen or layer.is_trainable):
            why = getattr(
                layer, "_fp8gemm_left", "it has not been converted, or has become wide again"
            )
            found[name] = Row(name, None, (), why)
            continue
        fused = _fused(layer) or ((in_mlps[layer],) if layer in in_mlps else ())
        why = None if fused else _why_apart(layer, owners.get(layer))
        found[name] = Row(name, layer.recipe, fused, why, *errors.get(layer, ()))
    return found


def _is_listed(module: Any) -> bool:
    return bool(sizes_of(module)) or hasattr(module, "_had_fp8gemm")


def _fused(layer: Any) -> tuple[str, ...]:
    if isinstance(layer, Experts):
        return ("experts",) * (layer.activation is not None)
    op, last, around = layer.last_call or ("", 0, ())
    has_norm, has_residual, has_gate = around or (False, False, False)
    is_mlp, is_last = op.endswith("mlp"), last == id(layer)
    words = {
        _CALLS.get(op, ""): op in _CALLS,
        "norm": has_norm and not (is_mlp and is_last),
        "residual": has_residual and is_last,
        "gate": has_gate and is_last,
    }
    return tuple(word for word, holds in words.items() if holds)


def _why_apart(layer: Any, block: Block | None) -> str:
    if isinstance(layer, Experts):
        return "no kernel has its gate"
    if layer.is_trainable:
        return "it is being trained"
    if block is None:
        return "it lies in no block, or in one that calls a compiled extension"
    if not inner_modules_run_only_their_forward(block):
        return "a module in its block has a hook, or is compiled"
    if block._calls_compiled[0]:
        return "its block calls a compiled function"
    if block._was_hurried:
        return "its block had too few tokens for the GPU to set the pace"
    if not any(getattr(module, "last_call", None) for module in block.modules()):
        return "its block has not run in eager mode, without gradients or autocast"
    return "no kernel has what lies before or after it"


def _errors(layers: list[Any], run: Any) -> dict[Any, tuple[float, float]]:
    """One layer at a time is quantised. The others multiply wide tokens by wide values."""
    chosen: Any = None
    own: list[float] = []

    def replace(layer: Any, arguments: Any, keywords: Any, result: Any) -> Any:
        with _wide(layer, is_noisy=False):
            exact: Tensor = layer.forward(*arguments, **keywords)
        if layer is not chosen:
            return exact
        with _wide(layer, is_noisy=True):
            result = result + (layer.forward(*arguments, **keywords) - exact)
        own.append(_relative_error(result, exact))
        return result

    def output() -> Tensor:
        leaves = [t for t in tree_leaves(run()) if isinstance(t, Tensor) and t.is_floating_point()]
        if not leaves:
            raise ValueError("the model returns no floating-point tensor in which to find an error")
        return leaves[0]

    found = {}
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(replace, with_kwargs=True, prepend=True)
            )
        expected = output()
        for chosen in layers:
            own.clear()
            effect = _relative_error(output(), expected)
            if own:
                found[chosen] = max(own), effect
    return found


@contextlib.contextmanager
def _wide(layer: Any, is_noisy: bool) -> Iterator[None]:
    frozen: dict[str, FrozenWeight] = layer.frozen_weights()
    held = dict(layer._parameters)
    try:
        for name, weight in frozen.items():
            layer._parameters[name] = weight.dequantize() + (_noise(weight) if is_noisy else 0)
        yield
    finally:
        layer._parameters.update(held)


def _noise(weight: FrozenWeight) -> Tensor:
    """Even over the values that round to each code."""
    stack, generator = weight.quantized.batched(), torch.Generator(weight.device).manual_seed(0)
    matrices = []
    for index in range(len(stack.data)):
        matrix: Quantized = stack.matrix(index)
        widths = matrix.scaled(spacing_of(matrix.data, matrix.format.element))
        shares = torch.rand(widths.shape, generator=generator, device=widths.device) - 0.5
        matrices.append((widths * shares).to(weight.dtype))
    return matrices[0] if weight.dim() == 2 else weight.arrangement.to_model(torch.stack(matrices))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
