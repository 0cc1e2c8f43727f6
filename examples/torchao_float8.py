"""Runs torchao's float8 training and inference with and without fp8gemm.install().

It needs a GPU and torchao. The block has the linear layers of Llama 3 8B.
"""

import contextlib
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
from torchao.quantization.quantize_.common import KernelPreference

import fp8gemm

WIDTH, INNER, HEAD, KEY_VALUE_WIDTH = 4096, 14336, 128, 1024
TOKENS = (4, 2048)

Step = Callable[[], list[Tensor]]


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = (
            (WIDTH, WIDTH + 2 * KEY_VALUE_WIDTH),
            (WIDTH, WIDTH),
            (WIDTH, 2 * INNER),
            (INNER, WIDTH),
        )
        self.qkv, self.out, self.up, self.down = (
            torch.nn.Linear(*size, bias=False, device="cuda", dtype=torch.bfloat16)
            for size in sizes
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(F.rms_norm(x, [WIDTH])).split([WIDTH, *[KEY_VALUE_WIDTH] * 2], dim=-1)
        heads = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(F.rms_norm(x, [WIDTH])).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def training(recipe: str, compiled: bool) -> Step:
    block = convert_to_float8_training(Block(), config=Float8LinearConfig.from_recipe_name(recipe))
    forward = torch.compile(block) if compiled else block
    x, upstream = (torch.randn(*TOKENS, WIDTH, device="cuda").bfloat16() for _ in range(2))
    inputs = [x.requires_grad_(), *block.parameters()]
    return lambda: [*torch.autograd.grad(forward(x), inputs, upstream)]


def inference(compiled: bool) -> Step:
    block = Block()
    # With MSLK installed, torchao would otherwise go round PyTorch's operator.
    options = {"granularity": PerRow(), "kernel_preference": KernelPreference.TORCH}
    # Its Inductor settings are global, and would have the training steps tuned for minutes.
    config = Float8DynamicActivationFloat8WeightConfig(**options, set_inductor_config=False)
    quantize_(block, config)
    forward = torch.compile(block) if compiled else block
    x = torch.randn(*TOKENS, WIDTH, device="cuda").bfloat16()
    return torch.no_grad()(lambda: [forward(x) - x])


def compare(label: str, step: Step) -> None:
    expected, before = step(), fp8gemm.stats().served
    with fp8gemm.installed():
        pairs = zip(step(), expected, strict=True)
    difference = max((a - b).float().norm() / b.float().norm() for a, b in pairs)
    served, handed_back = fp8gemm.stats()
    print(f"{label}: {served - before} served, {handed_back} handed back, {difference:.2%} apart")


def time_both(label: str, step: Step) -> None:
    spans = {contextlib.nullcontext: [], fp8gemm.installed: []}
    for _ in range(7):
        for context, marks in spans.items():
            with context():
                step()  # Makes the plans, and keeps the queue full for the next one.
                marks.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
                marks[-1][0].record()
                step()
                marks[-1][1].record()
    torch.cuda.synchronize()
    stock, ours = (statistics.median(a.elapsed_time(b) for a, b in m) for m in spans.values())
    print(f"{label}: {stock:.2f} ms on PyTorch's kernels, {ours:.2f} ms on fp8gemm's")


def main() -> None:
    for compiled in (False, True):
        mode = "compiled" if compiled else "eager"
        compare(f"{mode} inference", inference(compiled))
        for recipe in ("tensorwise", "rowwise"):
            label, step = f"{mode} {recipe} training", training(recipe, compiled)
            compare(label, step)
            if compiled:
                time_both(label, step)


if __name__ == "__main__":
    main()
