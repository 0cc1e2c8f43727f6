"""Times whole expert layers in every way that they could run, for `fit_tables.py`.

The sizes are random, and none is a benchmark's. Run it again to add to the file.
"""

import functools
import json
import math
import random
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any
from unittest import mock

import sweeping
import torch
from expert_case import Sizes, route
from torch import Tensor

from fp8gemm._core.build.prebuild import build_all
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch.tile_order import with_tile_order
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import Target, current_target
from fp8gemm._core.problem import Problem, Variant
from fp8gemm._core.runtime.plan import layouts_of, make_plan
from fp8gemm._core.runtime.templates import Templates
from fp8gemm._formats.swizzle import swizzled_size
from fp8gemm._ops.experts import choice, lowering
from fp8gemm._ops.experts.calls import MOE
from fp8gemm._tools.bench.timing import Call, Timer

RECIPES = ("rowwise", "blockwise") * 3 + ("mxfp4", "nvfp4", "mxfp4-fp8", "mxfp4-fp8")
POOL_BYTES = 3 << 30
# Widths, by family, schedule, transposition, height and depth.
TILES = {
    ("persistent", "cooperative", True, 64, 128): (8, 16),
    ("persistent", "cooperative", True, 128, 128): (16, 32, 48, 80),
    ("persistent", "cooperative", True, 256, 128): (16, 32),
    ("persistent", "pingpong", False, 64, 128): (128,),
    ("persistent", "pingpong", False, 128, 128): (128,),
    ("persistent", "cooperative", False, 128, 128): (128, 192),
    ("persistent", "cooperative", False, 192, 128): (128,),
    ("persistent", "cooperative", False, 256, 128): (128,),
    ("dequantizing", "cooperative", True, 64, 256): (8,),
    ("dequantizing", "cooperative", True, 128, 256): (8, 16, 24),
    ("dequantizing", "cooperative", True, 128, 128): (32, 48, 64, 96, 128, 160, 176),
    ("requantizing", "cooperative", True, 128, 256): (8, 16, 24, 32, 48, 64),
    ("requantizing", "cooperative", True, 128, 128): (96, 128, 160, 192, 224),
}
Way = tuple[choice.Product, choice.Product] | None  # None is the direct kernels.


@functools.cache
def tiles_for(variant: Variant, target: Target) -> list[Config]:
    tiles = (
        Config((rows, columns, depth), family, schedule=schedule, transposed=transposed)
        for (family, schedule, transposed, rows, depth), widths in TILES.items()
        for columns in widths
        if not (variant.rounds_tokens and family == "dequantizing" and columns > 16)
    )
    return [tile for tile in tiles if not target.arch.why_illegal(tile, variant)]


def likely_products(problem: Problem | None, target: Target) -> Iterator[choice.Product]:
    """Leaves out what is far too narrow or too wide for the groups."""
    for tile in tiles_for(problem.variant, target) if problem else ():
        assert problem is not None
        channels, tokens = tile.tile[:2] if tile.transposed else tile.tile[1::-1]
        is_cheap = not tile.transposed and tokens == 64  # Its rows are stored faster.
        if (
            not min(problem.m / 1.5, 96 - 32 * is_cheap)
            <= tokens
            <= max(16, problem.m * (4 + 12 * is_cheap))
        ):
            continue
        changes: list[dict[str, Any]] = [{}]
        changes += [{"share_sm": True}] * (problem.variant.microscaled and tokens <= 32)
        changes += [{"cluster": (1, 2)}] * (problem.m >= 48 and not tile.transposed)
        is_short = problem.groups * problem.weight_rows / channels < 3 * target.sm_count
        changes += [{"split_k": 2}] * (is_short and problem.m <= tokens and problem.k > 1024)
        for config in (replace(tile, **change) for change in changes):
            if not target.arch.why_illegal(config, problem.variant):
                yield choice.Product(problem, config)


class Pool:
    """Random weights, from which every layer takes its own."""

    def __init__(self) -> None:
        piece = torch.randn(POOL_BYTES // 16, device="cuda").to(torch.float8_e4m3fn)
        self._codes = piece.view(torch.uint8).repeat(16)
        self._used = 0

    def stack(self, experts: int, n: int, k: int, recipe: str) -> tuple[Tensor, Tensor]:
        size = experts * n * k // (2 if "fp4" in recipe else 1)
        first = self._used if self._used + size <= POOL_BYTES else 0
        codes, self._used = self._codes[first : first + size].view(experts, n, -1), first + size
        if "fp4" not in recipe:
            shape = (n, 1) if recipe == "rowwise" else (-(-n // 128), -(-k // 128))
            scale = (torch.rand(experts, *shape, device="cuda") + 0.5) / k**0.5
            return codes.view(torch.float8_e4m3fn), scale
        block, low, kind = (
            (16, 8, torch.float8_e4m3fn) if recipe == "nvfp4" else (32, 119, torch.float8_e8m0fnu)
        )
        shape = experts, swizzled_size(n, k // block)
        scale = torch.randint(low, low + 3, shape, dtype=torch.uint8, device="cuda")
        return codes.view(torch.float4_e2m1fn_x2), scale.view(kind)


class Layer:
    """Half of its routings are even, and half skewed."""

    def __init__(self, pool: Pool, sizes: Sizes, recipe: str, tokens: int) -> None:
        self.sizes, self.recipe, self.tokens = sizes, recipe, tokens
        gate_up = pool.stack(sizes.experts, 2 * sizes.width, sizes.hidden, recipe)
        down = pool.stack(sizes.experts, sizes.hidden, sizes.width, recipe)
        x = torch.randn(tokens, sizes.hidden, device="cuda", dtype=torch.bfloat16)
        read = (gate_up[0].nbytes + down[0].nbytes) * min(tokens * sizes.top_k / sizes.experts, 1)
        count = 2 * min(math.ceil(250e6 / read), 4)  # So that none finds its weights in L2.
        self.inputs = [
            MOE.Inputs(x, *gate_up, *down, *route(tokens, sizes, skewed=turn % 2 == 1))
            for turn in range(count)
        ]
        self.options = MOE.Options(activations="fp8" if recipe.endswith("-fp8") else None)
        self.checked = MOE.check(MOE.arguments(layouts_of(self.inputs[0]), self.options))

    def call(self, way: Way, target: Target) -> Call:
        ordered = way and tuple(
            choice.Product(problem, with_tile_order(config, problem, target.sm_count))
            for problem, config in way
        )
        with (
            mock.patch.object(lowering, "is_direct", lambda *_: way is None),
            mock.patch.object(lowering, "choose_products", lambda *_: ordered),
            mock.patch.object(MOE, "templates", Templates(MOE.inputs)),
        ):
            plan = make_plan(MOE, self.inputs[0], self.options)
        calls = [(own, [0 if t is None else t.data_ptr() for t in own], ()) for own in self.inputs]
        return lambda i: plan(*calls[i % len(calls)])

    def times(self, ways: list[Way], target: Target, timer: Timer) -> list[float]:
        calls = [self.call(way, target) for way in ways]
        expected = calls[0](1).float()  # type: ignore[attr-defined]
        errors = torch.stack([(call(1) - expected).norm(dim=1).max() for call in calls])
        for way, error in zip(ways, (errors / expected.norm(dim=1).mean()).tolist(), strict=True):
            if not error < 0.25:
                raise ValueError(f"{way} is off by {error:.3g} on {self.sizes}, {self.recipe}")
        return [round(us, 2) for us in timer.microseconds(calls, len(self.inputs), 3)]

    def sweep(self, target: Target, timer: Timer) -> dict[str, Any]:
        """The first product is varied, and then the second beside the best first."""
        pairs = self.tokens * self.sizes.top_k
        problems = choice.problems_of(self.checked, pairs)
        usual = choice.choose_products(self.checked, pairs, target)[1]
        firsts = [p for problem in problems[:2] for p in likely_products(problem, target)]
        first_times = self.times([(first, usual) for first in firsts], target, timer)
        best = firsts[first_times.index(min(first_times))]
        seconds = list(likely_products(problems.second, target))
        may_be_direct = pairs <= 2 * self.sizes.experts and choice.can_be_direct(
            self.checked, target
        )
        ways: list[Way] = [(best, second) for second in seconds]
        times = self.times(ways + [None] * may_be_direct, target, timer)
        return {
            **{"gpu": target.card, **asdict(self.sizes), "recipe": self.recipe},
            "tokens": self.tokens,
            "direct": times.pop() if may_be_direct else None,
            "first": [
                (p.problem.variant.epilogue, p.config.changed_fields(), us)
                for p, us in zip(firsts, first_times, strict=True)
            ],
            "second": [
                (p.config.changed_fields(), us) for p, us in zip(seconds, times, strict=True)
            ],
        }


def layer_for(seed: int) -> tuple[Sizes, str, int]:
    draw = random.Random(seed)
    while True:
        experts = draw.choice((8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512))
        top_k = draw.choice([k for k in (1, 2, 4, 6, 8, 10) if experts / 64 <= k <= experts / 4])
        hidden, width = 256 * draw.randint(4, 32), 128 * int(2 ** draw.uniform(0.5, 7))
        tokens = int(2 ** draw.uniform(*draw.choice(((0, 3), (0, 13), (8, 13), (9, 13)))))
        flops = 6 * tokens * top_k * hidden * width
        if 2e8 < 3 * experts * hidden * width < POOL_BYTES * 0.75 and flops < 2.5e12:
            return Sizes(experts, top_k, hidden, width), RECIPES[seed % len(RECIPES)], tokens


def all_kernels(target: Target) -> set[Kernel]:
    kinds = [
        {"recipe": "blockwise"},
        {"recipe": "mxfp4", "a_dtype": "bf16", "accumulation": "fast"},
    ]
    kinds += [{"recipe": recipe, "a_dtype": "bf16"} for recipe in ("mxfp4", "nvfp4")]
    variants = (
        Variant.of(**k, grouping="m", epilogue=e) for k in kinds for e in ("plain", "gated")
    )
    return {Kernel.serving(target.arch, v, c) for v in variants for c in tiles_for(v, target)}


@torch.no_grad()
def main() -> None:
    options, target = sweeping.options_of(__doc__), current_target("this benchmark")
    build_all(all_kernels(target))
    pool, timer = Pool(), Timer()
    with options.output.open("a+", encoding="utf-8") as file:
        file.seek(0)
        for seed in sweeping.seeds(options.seed + len(file.readlines()), options.seconds):
            print(
                json.dumps(Layer(pool, *layer_for(seed)).sweep(target, timer)),
                file=file,
                flush=True,
            )


if __name__ == "__main__":
    main()
