"""Times dense layers from bf16 tokens to bf16 tokens beside what a user would run instead, and
prints CSV. Inference runs in a CUDA graph, through weights that rotate so that they come from
device memory."""

import argparse
import copy
import csv
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from models import with_torchao
from racing import Calls, by_the_clock, in_graphs
from torch import Tensor
from torch.nn import functional

import fp8gemm
from fp8gemm._tools.bench.timing import Timer

BF16 = torch.bfloat16
ROTATED_BYTES, TOLERANCE = 200 << 20, 0.1
GRANULARITIES = {"rowwise": "rowwise", "blockwise": "128x128"}

Rows = Iterator[tuple[str, int, dict[str, float]]]  # A label, the tokens, and figures by contender.


class Sizes(NamedTuple):
    hidden: int
    width: int
    heads: int
    kv_heads: int

    def config(self, layers: int) -> transformers.LlamaConfig:
        return transformers.LlamaConfig(
            hidden_size=self.hidden,
            intermediate_size=self.width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=128,
            num_hidden_layers=layers,
        )


MODELS = {
    "llama-8b": Sizes(4096, 14336, 32, 8),
    "qwen3-4b": Sizes(2560, 9728, 32, 8),
    "qwen2.5-7b": Sizes(3584, 18944, 28, 4),
    "mistral-24b": Sizes(5120, 32768, 32, 8),
}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=BF16)


def compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=False)


def race(timer: Timer, contenders: dict[str, Calls]) -> dict[str, float]:
    return in_graphs(timer, contenders, [contenders["bf16"][0]().float()], TOLERANCE)


def torch_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    own = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    data = (x / own).clamp(-448, 448).to(weight.dtype)
    return torch._scaled_mm(data, weight.t(), own, scale.t(), out_dtype=BF16, use_fast_accum=True)


def copies(*shapes: tuple[int, int]) -> dict[str, list[list[Tensor]]]:
    """By recipe, each copy's weights, followed by their scales where they have any."""
    wide = [normal(n, k) / k**0.5 for n, k in shapes]
    first = {"bf16": wide}
    for recipe, granularity in GRANULARITIES.items():
        first[recipe] = [part for w in wide for part in fp8gemm.quantize(w, granularity)]
    count = max(-(-ROTATED_BYTES // sum(n * k for n, k in shapes)), 2)
    return {r: [[t.clone() for t in own] for _ in range(count)] for r, own in first.items()}


def bound(function: Any, weights: list[list[Tensor]], *leading: Tensor) -> Calls:
    return [functools.partial(function, *leading, *own) for own in weights]


def linear_rows(timer: Timer, sizes: Sizes, tokens: Sequence[int]) -> Rows:
    hidden, theirs = sizes.hidden, compiled(torch_linear)
    ours = functools.partial(fp8gemm.linear, use_fast_accum=True)
    projected = 128 * (sizes.heads + 2 * sizes.kv_heads)
    for n, k in ((projected, hidden), (hidden, 128 * sizes.heads), (hidden, sizes.width)):
        weights = copies((n, k))
        for count in tokens:
            x = normal(count, k)
            contenders = {f"fp8gemm {r}": bound(ours, weights[r], x) for r in GRANULARITIES}
            contenders["torch"] = bound(theirs, weights["rowwise"], x)
            contenders["bf16"] = bound(functional.linear, weights["bf16"], x)
            yield f"{n}x{k}", count, race(timer, contenders)


def wide_token_rows(timer: Timer, sizes: Sizes, tokens: Sequence[int]) -> Rows:
    wide = functools.partial(fp8gemm.linear, activations="wide")
    hidden, projected = sizes.hidden, 128 * (sizes.heads + 2 * sizes.kv_heads)
    for n, k in ((projected, hidden), (2 * sizes.width, hidden), (hidden, sizes.width)):
        weights = copies((n, k))
        for count in tokens:
            x = normal(count, k)
            contenders = {
                "fp8gemm wide": bound(wide, weights["rowwise"], x),
                "fp8gemm rowwise": bound(fp8gemm.linear, weights["rowwise"], x),
                "bf16": bound(functional.linear, weights["bf16"], x),
            }
            yield f"{n}x{k}", count, race(timer, contenders)


def mlp_rows(timer: Timer, sizes: Sizes, tokens: Sequence[int]) -> Rows:
    def apart(linear: Any, x: Tensor, norm: Tensor, *weights: Tensor) -> Tensor:
        half = len(weights) // 2
        gate, up = linear(functional.rms_norm(x, norm.shape, norm), *weights[:half]).chunk(2, 1)
        return x + linear(functional.silu(gate) * up, *weights[half:])

    def ours(x: Tensor, norm: Tensor, *weights: Tensor) -> Tensor:
        return fp8gemm.gated_mlp(x, *weights, norm_weight=norm, residual=x, use_fast_accum=True)

    weights = copies((2 * sizes.width, sizes.hidden), (sizes.hidden, sizes.width))
    theirs, plain = (
        functools.partial(compiled(apart), f) for f in (torch_linear, functional.linear)
    )
    for count in tokens:
        # A small residual leaves the layer's own error in sight.
        inputs = normal(count, sizes.hidden) / 16, 1 + normal(sizes.hidden) / 8
        contenders = {f"fp8gemm {r}": bound(ours, weights[r], *inputs) for r in GRANULARITIES}
        contenders["torch"] = bound(theirs, weights["rowwise"], *inputs)
        contenders["bf16"] = bound(plain, weights["bf16"], *inputs)
        yield "norm, mlp, residual", count, race(timer, contenders)


class Cache:
    """256 tokens of one layer's keys and values, with the new token always last."""

    def __init__(self, batch: int, sizes: Sizes) -> None:
        self.keys, self.values = (normal(batch, sizes.kv_heads, 256, 128) for _ in range(2))

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def llama(sizes: Sizes, layers: int) -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            sizes.config(layers), dtype=BF16
        ).eval()


def decoder_rows(timer: Timer, sizes: Sizes, _: Sequence[int]) -> Rows:
    wide = llama(sizes, 4).model
    for layer in wide.layers:
        layer.self_attn.layer_idx = 0  # So that all compile alike.
    models = {"bf16": wide, "torchao": with_torchao(copy.deepcopy(wide))}
    models |= {f"fp8gemm {r}": fp8gemm.nn.convert(copy.deepcopy(wide), r) for r in GRANULARITIES}

    @compiled
    def step(layer: Any, x: Tensor, rotation: Any, cache: Cache) -> Any:
        return layer(x, position_embeddings=rotation, past_key_values=cache)

    for batch in (1, 32):
        x, caches = 4 * normal(batch, 1, sizes.hidden), [Cache(batch, sizes) for _ in wide.layers]
        rotation = wide.rotary_emb(x, torch.full((batch, 1), 255, device="cuda"))
        contenders: dict[str, Calls] = {
            name: [
                functools.partial(step, layer, x, rotation, cache)
                for layer, cache in zip(model.layers, caches, strict=True)
            ]
            for name, model in models.items()
        }
        yield "compiled layer", batch, race(timer, contenders)


def generate_rows(_: Timer, sizes: Sizes, __: Sequence[int]) -> Rows:
    wide, prompt, count = llama(sizes, 8), torch.arange(32, device="cuda")[None], 40
    models = {"bf16": wide, "fp8gemm rowwise": fp8gemm.nn.convert(copy.deepcopy(wide), "rowwise")}
    options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    times = by_the_clock(
        {n: functools.partial(m.generate, prompt, **options) for n, m in models.items()}
    )
    yield "a token of 8 eager layers", 1, {name: span / count for name, span in times.items()}


SUITES = {
    "linear": linear_rows,
    "wide-tokens": wide_token_rows,
    "mlp": mlp_rows,
    "decoder": decoder_rows,
    "generate": generate_rows,
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 64, 256, 1024, 4096])
    options, timer = parser.parse_args(), Timer()
    torch._dynamo.config.recompile_limit = 256
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["gpu", "suite", "model", "case", "tokens", "contender", "us"])
    for suite in options.suites:
        for model in options.models:
            torch.manual_seed(0)
            torch.compiler.reset()
            for case, count, figures in SUITES[suite](timer, MODELS[model], options.tokens):
                label = (torch.cuda.get_device_name(), suite, model, case, count)
                writer.writerows((*label, name, f"{us:.2f}") for name, us in figures.items())
                sys.stdout.flush()


if __name__ == "__main__":
    main()
