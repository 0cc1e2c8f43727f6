"""The weight shapes of a model of transformers or diffusers, read from its config.json."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._core.kernels.target import Target
from .._core.problem import Variant
from .._core.runtime.rehearsal import Rehearsal
from .._core.shape_list import Shape
from .._formats.elements import DTYPES, WIDE_DTYPES
from .._formats.recipe import PRESETS, Recipe
from .._fusion.calls import as_mlp
from .._ops.dense.op import MLP
from .._support.files import StrPath, read_text
from .._support.words import parse_integer
from ..nn._convert import convert
from ..nn._experts import Experts
from ..nn._warm_up import rehearse
from .model_layers import Weight, build_empty, weights_of

DEFAULT_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# One row for each sample, a prompt, and images and videos of the usual sizes.
DIFFUSION_TOKENS = (1, 2, 512, 1024, 4096, 4608, 16384, 32760)
_DENOISERS = ("transformer", "unet")


def model_shapes(
    path: StrPath,
    tensor_parallel: int,
    tokens: Sequence[int] | None,
    variants: Sequence[Variant],
    target: Target,
) -> list[Shape]:
    """Every layer on one rank, with projections both apart and joined as servers join them. For
    MLPs and experts, they are the products that those would launch."""
    file = _config_file(Path(path))
    text = read_text(file)
    try:
        config = json.loads(text)
        if not isinstance(config, dict) or not isinstance(config.get("text_config", {}), dict):
            raise ValueError("this is not a model's config.json")
        ranks = parse_integer("the tensor-parallel degree", tensor_parallel, 1, 1024)
        weights = dict.fromkeys(weights_of(build_empty(config), ranks))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: {error}") from None
    tokens = tokens or (DIFFUSION_TOKENS if "_class_name" in config else DEFAULT_TOKENS)
    shapes = [Shape(m, w.n, w.k) for w in weights if not w.width for m in tokens]
    for weight, variant in itertools.product((w for w in weights if w.width), variants):
        needs = _rehearsed(weight, variant, target, tokens)
        shapes += (
            Shape(p.m, p.n, p.k, p.groups, tuple(asdict(p.variant).items())) for p in needs.problems
        )
    return list(dict.fromkeys(shapes))


def _config_file(path: Path) -> Path:
    """A pipeline stands for its denoiser."""
    folder = path.parent if path.name == "model_index.json" else path
    if (folder / "model_index.json").exists():
        folder = next((folder / name for name in _DENOISERS if (folder / name).is_dir()), folder)
    return folder / "config.json" if folder.is_dir() else path


def _rehearsed(
    weight: Weight, variant: Variant, target: Target, tokens: Sequence[int]
) -> Rehearsal:
    layer: Any = layer_for(weight, variant)
    dtype = _tokens_dtype(variant)
    if layer is None or not weight.beside:
        return rehearse([] if layer is None else [layer], target, dtype, tokens, weight.top_k)
    call = as_mlp([layer.first.as_call(), layer.down.as_call()], "gelu", is_gated=False)
    with Rehearsal(target) as needs, torch.no_grad():
        for count in tokens if call else ():
            x, beside = (
                torch.empty(count, k, dtype=dtype, device="meta") for k in (weight.k, weight.beside)
            )
            MLP.by_name(call.arguments | {"x": x, "beside": beside})  # type: ignore[union-attr]
    return needs


def usual_variants(recipes: Iterable[str], target: Target) -> list[Variant]:
    """All that converted models run with those recipes, and default settings otherwise."""
    mlp = Weight(4096, 4096, width=4096, top_k=2)
    sizes = mlp, mlp._replace(is_gated=False), mlp._replace(experts=64)
    layers = (layer_for(w, Variant.of(recipe=r)) for w, r in itertools.product(sizes, recipes))
    return rehearse(filter(None, layers), target).variants


class _Mlp(torch.nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self.is_gated, rows = weight.is_gated, (1 + weight.is_gated) * weight.width
        self.first = torch.nn.Linear(weight.k, rows, bias=False, device="meta")
        self.down = torch.nn.Linear(
            weight.beside + weight.width, weight.n, bias=False, device="meta"
        )

    def forward(self, x: Tensor) -> Any:
        if not self.is_gated:
            return self.down(torch.nn.functional.gelu(self.first(x)))
        gate, up = self.first(x).chunk(2, -1)
        return self.down(torch.nn.functional.silu(gate) * up)


def layer_for(weight: Weight, variant: Variant) -> torch.nn.Module | None:
    """An MLP or a layer of experts on the meta device, or None if no layer has that recipe."""
    if variant.recipe not in PRESETS:
        return None
    recipe = Recipe(
        variant.recipe, "fp8" if variant.rounds_tokens else None, accumulation=variant.accumulation
    )
    if not weight.experts:
        return convert(_Mlp(weight), recipe, filter=lambda *_: True)
    sizes = ((1 + weight.is_gated) * weight.width, weight.k), (weight.n, weight.width)
    gate_up, down = (torch.empty(weight.experts, *size, device="meta") for size in sizes)
    return Experts.quantized(gate_up, down, recipe, gated=weight.is_gated)


def _tokens_dtype(variant: Variant) -> torch.dtype:
    dtype = DTYPES[variant.out_dtype]
    return dtype if dtype in WIDE_DTYPES else torch.bfloat16
