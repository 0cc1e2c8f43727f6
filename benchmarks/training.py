"""Times the forward and backward pass of an MLP and of a layer of experts, all compiled, and prints
CSV with the peak of their temporary memory."""

import argparse
import copy
import csv
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from expert_case import Sizes
from layers import GRANULARITIES, MODELS, compiled, llama, normal
from racing import by_the_clock
from torch import Tensor
from torch.nn import functional

import fp8gemm

EXPERTS = {"qwen3-30b": Sizes(128, 8, 2048, 768), "mixtral": Sizes(8, 2, 4096, 14336)}
STEPS, TOLERANCE = 4, 0.1

Step = Callable[[], tuple[Tensor, ...]]  # It returns all gradients.


class Inputs(NamedTuple):
    x: Tensor
    upstream: Tensor

    @classmethod
    def random(cls, tokens: int, hidden: int) -> "Inputs":
        return cls(normal(tokens, hidden).requires_grad_(), normal(tokens, hidden))

    def step(self, forward: Callable[[], Tensor], *parameters: Tensor) -> Step:
        return lambda: torch.autograd.grad(forward(), [self.x, *parameters], self.upstream)


def mlp_steps(name: str, tokens: int) -> dict[str, Step]:
    from torchao import float8

    layer = llama(MODELS[name], 1).model.layers[0]
    wide = torch.nn.Sequential(layer.post_attention_layernorm, layer.mlp)
    models = {"bf16": wide}
    for recipe in ("tensorwise", "rowwise"):
        config = float8.Float8LinearConfig.from_recipe_name(recipe)
        models[f"torchao {recipe}"] = float8.convert_to_float8_training(
            copy.deepcopy(wide), config=config
        )
    for recipe in GRANULARITIES:
        models[f"fp8gemm {recipe}"] = fp8gemm.nn.convert(copy.deepcopy(wide), recipe, training=True)
    inputs = Inputs.random(tokens, MODELS[name].hidden)
    forward = compiled(lambda model, x: x + model(x))
    return {
        name: inputs.step(functools.partial(forward, model, inputs.x), *model.parameters())
        for name, model in models.items()
    }


def wide_experts(gate_up: Tensor, down: Tensor, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    numbers = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True).int()
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, 1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    return (rows[order.argsort()].unflatten(0, ids.shape) * shares[..., None]).sum(1).to(x.dtype)


def expert_steps(name: str, tokens: int) -> dict[str, Step]:
    count, top_k, hidden, width = dataclasses.astuple(EXPERTS[name])
    weights = (
        normal(count, 2 * width, hidden) / hidden**0.5,
        normal(count, hidden, width) / width**0.5,
    )
    ours = fp8gemm.nn.Experts.quantized(*weights, "blockwise", training=True)
    layers = {
        "bf16": functools.partial(compiled(wide_experts), *ours.parameters()),
        "fp8gemm blockwise": compiled(ours),
    }
    inputs, (shares, ids) = Inputs.random(tokens, hidden), normal(tokens, count).float().topk(top_k)
    shares = shares.softmax(1).requires_grad_()
    return {
        name: inputs.step(
            functools.partial(layer, inputs.x, ids, shares), shares, *ours.parameters()
        )
        for name, layer in layers.items()
    }


def check(steps: dict[str, Step]) -> None:
    expected = steps["bf16"]()
    for name, step in steps.items():
        for found, wide in zip(step(), expected, strict=True):
            if not (error := (found - wide).norm() / wide.norm()) < TOLERANCE:
                raise ValueError(f"a gradient of {name} has a relative error of {error:.3g}")


def repeat(step: Step) -> None:
    for _ in range(STEPS):
        step()


def peak_mib(step: Step) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*MODELS, *EXPERTS]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--tokens", type=int, default=8192)
    options, writer = parser.parse_args(), csv.writer(sys.stdout, lineterminator="\n")
    torch._dynamo.config.recompile_limit = 256
    writer.writerow(["gpu", "model", "tokens", "contender", "us", "peak_mib"])
    for model in options.models:
        torch.manual_seed(0)
        check(steps := (mlp_steps if model in MODELS else expert_steps)(model, options.tokens))
        times = by_the_clock(
            {name: functools.partial(repeat, step) for name, step in steps.items()}
        )
        for name, step in steps.items():
            figures = f"{times[name] / STEPS:.0f}", f"{peak_mib(step):.0f}"
            writer.writerow((torch.cuda.get_device_name(), model, options.tokens, name, *figures))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
