"""Times `linear` on FP4 weights beside Humming and `triton_kernels`, and prints CSV."""

import argparse
import csv
import functools
import itertools
import sys
from collections.abc import Callable

import peers
import torch
from expert_case import Weights, activations_of
from racing import in_graphs
from torch import Tensor

import fp8gemm
from fp8gemm._tools.bench.timing import Timer

SHAPES = ((6144, 4096), (4096, 14336), (28672, 4096))
ROTATED_VALUES, TOLERANCE = 400 << 20, 0.05


def ours(x: Tensor, weights: Weights, recipe: str) -> Callable[[], Tensor]:
    """With its own copy of the weights."""
    own = (t[0].view(torch.uint8).clone().view(t.dtype) for t in (weights.data, weights.our_scale))
    return functools.partial(fp8gemm.linear, x, *own, activations=activations_of(recipe))


def race(timer: Timer, x: Tensor, weights: Weights, recipe: str) -> dict[str, float]:
    values = weights.values(0)
    expected, count = x.float() @ values.T, -(-ROTATED_VALUES // values.numel())
    builders = {"fp8gemm": functools.partial(ours, recipe=recipe), **peers.LINEAR[recipe]}
    calls = {name: [build(x, weights) for _ in range(count)] for name, build in builders.items()}
    return in_graphs(timer, calls, [expected] * count, TOLERANCE)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=peers.LINEAR, default=list(peers.LINEAR))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 512])
    options, timer = parser.parse_args(), Timer()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["gpu", "recipe", "weights", "tokens", "contender", "us"])
    for recipe, (n, k) in itertools.product(options.recipes, SHAPES):
        torch.manual_seed(0)
        weights = Weights.random(1, n, k, recipe)
        for count in options.tokens:
            times = race(timer, torch.randn(count, k, device="cuda").bfloat16(), weights, recipe)
            label = (torch.cuda.get_device_name(), recipe, f"{n}x{k}", count)
            writer.writerows((*label, name, f"{us:.2f}") for name, us in times.items())


if __name__ == "__main__":
    main()
