"""Times whole mixture-of-experts layers beside the serving engines' kernels, and prints CSV."""

import argparse
import csv
import itertools
import sys
from collections.abc import Iterator, Sequence

import peers
import torch
from expert_case import Case, Layer, Sizes, Weights, activations_of, route

import fp8gemm

MODELS = {
    "qwen3-30b": Sizes(128, 8, 2048, 768),
    "deepseek-tp8": Sizes(256, 8, 7168, 256),
    "mixtral": Sizes(8, 2, 4096, 14336),
    "glm-air": Sizes(128, 8, 4096, 1408),
    "qwen3-235b-tp4": Sizes(128, 8, 4096, 384),
    "olmoe": Sizes(64, 8, 2048, 1024),
    "qwen3-next": Sizes(512, 10, 2048, 512),
    "gpt-oss-20b": Sizes(32, 4, 2880, 2880),
}
TOLERANCE = 0.1  # Of the relative error against FP32.


def ours(case: Case) -> Layer:
    operands = [t for own in (case.gate_up, case.down) for t in (own.data, own.our_scale)]
    options = {"activation": case.activation, "activations": activations_of(case.recipe)}
    return lambda ids: fp8gemm.moe(case.x, *operands, ids, case.shares, **options)


def cases(sizes: Sizes, recipe: str, tokens: Sequence[int]) -> Iterator[tuple[str, Case]]:
    gate_up = Weights.random(sizes.experts, 2 * sizes.width, sizes.hidden, recipe)
    down = Weights.random(sizes.experts, sizes.hidden, sizes.width, recipe)
    for count, routing in itertools.product(tokens, ("even", "skewed")):
        if count > 1 or routing == "even":
            x = torch.randn(count, sizes.hidden, device="cuda").bfloat16()
            ids, shares = route(count, sizes, routing == "skewed")
            yield routing, Case(sizes, recipe, gate_up, down, x, ids, shares)


def contenders(case: Case) -> dict[str, Layer]:
    """Those that run and give the right result. A peer that does not is reported."""
    some = slice(None, None, max(1, len(case.x) // 8))
    expected = case.reference(some)

    def checked(layer: Layer) -> Layer:
        error = (layer(case.routings[0])[some] - expected).norm() / expected.norm()
        if not error < TOLERANCE:
            raise ValueError(f"relative error of {error:.3g}")
        return layer

    layers = {"fp8gemm": checked(ours(case))}
    for name, build in peers.EXPERTS[case.recipe].items():
        try:
            layers[name] = checked(build(case))
        except Exception as error:
            print(f"{name} is left out: {error!r:.300}", file=sys.stderr)
    return layers


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--recipes", nargs="+", choices=peers.EXPERTS, default=list(peers.EXPERTS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 4096])
    options = parser.parse_args()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["gpu", "model", "recipe", "routing", "tokens", "contender", "us"])
    for model, recipe in itertools.product(options.models, options.recipes):
        if ("fp4" in recipe) != (model == "gpt-oss-20b"):
            continue
        torch.manual_seed(0)
        for routing, case in cases(MODELS[model], recipe, options.tokens):
            layers = contenders(case)
            label = (torch.cuda.get_device_name(), model, recipe, routing, len(case.x))
            times = case.race(list(layers.values()))
            writer.writerows(
                (*label, name, f"{us:.2f}") for name, us in zip(layers, times, strict=True)
            )
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
