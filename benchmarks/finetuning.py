"""Times the forward and backward pass of six Llama 3 8B layers on 8192 tokens beside bf16: with all
weights trained, and with LoRA of rank 16 on every frozen linear layer. It prints CSV."""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import models
import torch
from torch import Tensor

import fp8gemm

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
TOLERANCE = 0.5  # Random layers magnify rounding.


def prepared(wide: Any, way: str, contender: str) -> Any:
    model = copy.deepcopy(wide)
    if contender.startswith("fp8gemm"):
        fp8gemm.nn.convert(model.layers, "rowwise", training=way == "full")
    if way == "lora":
        import peft

        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=PROJECTIONS), model)
    return models.compiled(model) if contender.endswith("compiled") else model


def contenders(way: str) -> tuple[dict[str, Any], Callable[[Any], Tensor]]:
    """And their step, which returns one of the first layer's gradients."""
    wide, forward = models.built("llama-8b")
    upstream = models.normal(4, 2048, 4096)

    def step(model: Any) -> Tensor:
        forward(model).backward(upstream)
        learners = [p for p in model.layers[0].mlp.down_proj.parameters() if p.requires_grad]
        gradient = learners[-1].grad
        model.zero_grad()
        return gradient

    names = [f"{who} {how}" for who in ("bf16", "fp8gemm") for how in ("eager", "compiled")]
    return {name: prepared(wide.train(), way, name) for name in names}, step


def peak_mib(model: Any, call: Callable[[], object]) -> float:
    """Of the model and one step."""
    torch.cuda.reset_peak_memory_stats()
    call()
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    return (held + torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20


def measure(way: str, all_models: dict[str, Any], step: Any, show_kernels: bool) -> None:
    expected = step(all_models["bf16 eager"]).float()
    errors = {
        n: float((step(m) - expected).norm() / expected.norm()) for n, m in all_models.items()
    }
    assert max(errors.values()) < TOLERANCE, errors
    for name, time in models.milliseconds(all_models, step).items():
        call = functools.partial(step, all_models[name])
        figures = f"{time:.2f}", f"{peak_mib(all_models[name], call):.0f}", f"{errors[name]:.3f}"
        print(torch.cuda.get_device_name(), way, name, *figures, sep=",", flush=True)
        if show_kernels and name.startswith("fp8gemm"):
            models.show_kernels(f"{way}, {name}", call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=("full", "lora"), default=["full", "lora"])
    parser.add_argument("--kernels", action="store_true", help="list fp8gemm's kernels' times")
    options = parser.parse_args()
    torch._dynamo.config.recompile_limit = 256
    print("gpu,way,contender,ms,peak_mib,error")
    for way in options.ways:
        measure(way, *contenders(way), options.kernels)


if __name__ == "__main__":
    main()
