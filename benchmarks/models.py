"""Times a few blocks of whole models, as their own libraries write them, beside bf16 and torchao.

fp8gemm has default settings. Contenders take turns, with no graph, and the median round counts.
It prints CSV.
"""

import argparse
import copy
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fp8gemm

BF16, ROUNDS, TOLERANCE = torch.bfloat16, 9, 0.4


class Case(NamedTuple):
    model: Any
    run: Callable[[Any], Tensor]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=BF16)


def decoder(kind: str, **sizes: int) -> Case:
    """Six layers, without the head, on four sequences of 2048 tokens."""
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=6, **sizes)
    ids = torch.randint(config.vocab_size, (4, 2048))
    return Case(transformers.AutoModel.from_config(config), lambda m: m(ids, use_cache=False)[0])


def encoder(kind: str, **options: Any) -> Case:
    """Six layers of ViT-H's size, on 64 images."""
    sizes = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=6, patch_size=14, **sizes)
    images = normal(64, 3, 224, 224)
    return Case(transformers.AutoModel.from_config(config, **options), lambda m: m(images)[0])


def flux() -> Case:
    """FLUX.1 at 1024x1024: two double and four single blocks of its 19 and 38."""
    import diffusers

    inputs = normal(1, 4096, 64), normal(1, 512, 4096), normal(1, 768), normal(1).abs()
    places = normal(4096, 3), normal(512, 3)
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4)
    return Case(model, lambda m: m(*inputs, *places, return_dict=False)[0])


def qwen_image() -> Case:
    """Qwen-Image at 1024x1024: four of its 60 blocks."""
    import diffusers

    inputs = {"hidden_states": normal(1, 4096, 64), "encoder_hidden_states": normal(1, 512, 3584)}
    inputs |= {"timestep": normal(1).abs(), "img_shapes": [[(1, 64, 64)]]}
    model = diffusers.QwenImageTransformer2DModel(num_layers=4)
    return Case(model, lambda m: m(**inputs, return_dict=False)[0])


def wan() -> Case:
    """Two blocks of Wan 14B, on 17 frames of 480p."""
    import diffusers

    inputs = normal(1, 16, 5, 60, 104), torch.full((1,), 500), normal(1, 512, 4096)
    model = diffusers.WanTransformer3DModel(num_layers=2)
    return Case(model, lambda m: m(*inputs, return_dict=False)[0])


CASES: dict[str, Callable[[], Case]] = {
    "llama-8b": lambda: decoder(
        "llama", hidden_size=4096, intermediate_size=14336, num_key_value_heads=8
    ),
    "qwen3-8b": lambda: decoder(
        "qwen3", hidden_size=4096, intermediate_size=12288, num_key_value_heads=8
    ),
    "vit-h": lambda: encoder("vit", add_pooling_layer=False),
    "clip-h": lambda: encoder("clip_vision_model"),
    "flux": flux,
    "qwen-image": qwen_image,
    "wan": wan,
}


def built(name: str) -> Case:
    torch.manual_seed(0)
    torch.set_default_dtype(BF16)
    with torch.device("cuda"):
        model, run = CASES[name]()
    torch.set_default_dtype(torch.float32)
    return Case(model.to(BF16).eval(), run)


def blocks_of(model: Any) -> Sequence[Any]:
    stacks = (
        stack
        for name, stack in model.named_modules()
        if isinstance(stack, torch.nn.ModuleList) and name.endswith(("blocks", "layers", "layer"))
    )
    return [block for stack in stacks for block in stack]


def compiled(model: Any) -> Any:
    for block in blocks_of(model):
        block.compile(dynamic=False)
    return model


def with_torchao(model: Any) -> Any:
    from torchao import quantization

    recipe = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(), set_inductor_config=False
    )
    for block in blocks_of(model):
        quantization.quantize_(block, recipe)
    return model


def converted(model: Any, recipe: str) -> Any:
    """The same layers as torchao takes."""
    for block in blocks_of(model):
        fp8gemm.nn.convert(block, recipe)
    return model


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "bf16 eager": lambda model: model,
    "bf16 compiled": compiled,
    "torchao compiled": lambda model: compiled(with_torchao(model)),
    "fp8gemm rowwise eager": lambda model: converted(model, "rowwise"),
    "fp8gemm rowwise compiled": lambda model: compiled(converted(model, "rowwise")),
    "fp8gemm blockwise eager": lambda model: converted(model, "blockwise"),
    "fp8gemm blockwise compiled": lambda model: compiled(converted(model, "blockwise")),
}


def milliseconds(models: dict[str, Any], run: Callable[[Any], Tensor]) -> dict[str, float]:
    marks: dict[str, list[Any]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            run(model)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(), run(model), end.record()
            marks[name].append((start, end))
    torch.cuda.synchronize()
    return {n: statistics.median(a.elapsed_time(b) for a, b in own) for n, own in marks.items()}


def show_kernels(label: str, call: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = (e for e in profile.events() if e.device_type.name == "CUDA")
    times, last = Counter[str](), 0
    for end, start, name in sorted((e.time_range.end, e.time_range.start, e.name) for e in events):
        times[name[:150]] += end - max(start, last)  # Launches overlap.
        last = end
    lines = (f"{us:9.0f} {name}" for name, us in times.most_common(14))
    print(label, *lines, sep="\n", file=sys.stderr)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--kernels", action="store_true", help="list fp8gemm's kernels' times")
    options = parser.parse_args()
    torch._dynamo.config.recompile_limit = 256
    print("gpu,model,contender,ms,error")
    for name in options.models:
        wide, run = built(name)
        expected = run(wide).float()
        models = {each: CONTENDERS[each](copy.deepcopy(wide)) for each in options.contenders}
        errors = {n: float((run(m) - expected).norm() / expected.norm()) for n, m in models.items()}
        assert max(errors.values()) < TOLERANCE, errors
        for each, time in milliseconds(models, run).items():
            row = torch.cuda.get_device_name(), name, each, f"{time:.2f}", f"{errors[each]:.3f}"
            print(*row, sep=",", flush=True)
            if options.kernels and each.startswith("fp8gemm"):
                show_kernels(f"{name}, {each}", lambda: run(models[each]))  # noqa: B023


if __name__ == "__main__":
    main()
