"""Times a serving engine with and without the plugin, on dummy weights, and prints CSV.

Both engines stay on the GPU together and take turns. With --check it prints instead how far each
engine's log-probabilities are from those of a tiny checkpoint's weights in FP32.
"""

import abc
import argparse
import contextlib
import csv
import functools
import itertools
import json
import multiprocessing
import operator
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, ClassVar

ROUNDS = 5
# Requests, and the tokens that each reads and writes.
CASES = {
    "batch 1": (1, 32, 64),
    "batch 32": (32, 16, 64),
    "batch 256": (256, 8, 40),
    "prefill": (6, 2048, 1),
}
BATCHES = [1, 32, 256]  # Those of the cases that decode.
MODELS: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "qwen3-30b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_attention_heads": 64,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_hidden_layers": 24,
        "max_position_embeddings": 131072,
    },
}
TINY: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "initializer_range": 0.05,  # Enough for the layers to outweigh the embeddings.
}
TINY_EXPERTS = {"moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 4}
COMMON = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 4096}
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
RECIPES: dict[str, dict[str, Any]] = {
    "rowwise": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {
            "all": {
                "targets": ["Linear"],
                "weights": FP8 | {"strategy": "channel", "dynamic": False},
                "input_activations": FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
    "blockwise": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "mxfp4": {"quant_method": "mxfp4"},  # For gpt-oss.
}

Rows = Iterator[tuple[str, list[float]]]  # A case, and a figure for each engine.

Prompts = list[list[int]]


class Engine(abc.ABC):
    name: ClassVar[str]
    dense_layers: ClassVar[list[int]]  # Of the tiny Qwen3-MoE; its others have experts.

    @abc.abstractmethod
    def __init__(self, folder: str, is_tiny: bool) -> None:
        """Any other folder than the tiny checkpoint's has no weights."""

    @abc.abstractmethod
    def generate(self, prompts: Prompts, written: int) -> None: ...

    @abc.abstractmethod
    def log_probabilities(self, prompts: Prompts) -> list[float]:
        """Of each token but a prompt's first."""


engine: Engine  # Each worker process has one.


def load(kind: type[Engine], folder: Path, is_tiny: bool, with_plugin: bool) -> None:
    global engine
    os.environ[f"FP8GEMM_{kind.name.upper()}"] = str(int(with_plugin))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    engine = kind(str(folder), is_tiny)


def tokens_per_second(requests: int, read: int, written: int) -> float:
    prompts = [list(range(i, i + read)) for i in range(requests)]
    start = time.perf_counter()
    engine.generate(prompts, written)
    return requests * (read if written == 1 else written) / (time.perf_counter() - start)


def log_probabilities(prompts: Prompts) -> list[float]:
    return engine.log_probabilities(prompts)


def write_tiny(
    name: str, kind: type[Engine], recipe: str, folder: Path, prompts: Prompts
) -> list[float]:
    """Saves the checkpoint, and returns what log_probabilities would in FP32."""
    import torch
    import transformers

    import fp8gemm

    torch.manual_seed(0)
    experts = TINY_EXPERTS | {"mlp_only_layers": kind.dense_layers}
    sizes = TINY | experts if "num_experts" in MODELS[name] else TINY
    config = transformers.AutoConfig.for_model(MODELS[name]["model_type"], **sizes)
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for place, weight in model.named_parameters():
        if "norm" in place:  # They start as ones, which would hide a norm that is left out.
            weight.data.uniform_(0.5, 1.5)
    fp8gemm.nn.convert(model, recipe, filter=lambda _, place: place != "lm_head")
    model.save_pretrained(folder)
    tokens = torch.tensor(prompts)
    with torch.no_grad():
        found = fp8gemm.nn.restore(model).float()(tokens).logits[:, :-1].log_softmax(2)
    return list(found.gather(2, tokens[:, 1:, None]).flatten().tolist())


@contextlib.contextmanager
def engines(kind: type[Engine], folder: Path, is_tiny: bool) -> Iterator[list[Executor]]:
    """The stock engine, and then the one with the plugin."""
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context, load, (kind, folder, is_tiny, False)) as stock,
        ProcessPoolExecutor(1, context, load, (kind, folder, is_tiny, True)) as ours,
    ):
        wait([stock.submit(bool), ours.submit(bool)])  # The first task starts the process.
        yield [stock, ours]


def ask(workers: list[Executor], task: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [worker.submit(task, *arguments).result() for worker in workers]


def check(model: str, kind: type[Engine], recipe: str, folder: Path) -> Rows:
    draw = random.Random(0)
    prompts = [draw.choices(range(TINY["vocab_size"]), k=32) for _ in range(64)]
    exact = write_tiny(model, kind, recipe, folder, prompts)
    print(f"{recipe}: the exact values spread by {statistics.stdev(exact):.4f}", file=sys.stderr)
    with engines(kind, folder, is_tiny=True) as workers:
        for size in (1, len(prompts)):
            starts = range(0, len(prompts), size)
            parts = [ask(workers, log_probabilities, prompts[i : i + size]) for i in starts]
            errors = [
                statistics.mean(map(abs, map(operator.sub, itertools.chain(*own), exact)))
                for own in zip(*parts, strict=True)
            ]
            yield f"{size} at once", errors


def race(model: str, kind: type[Engine], recipe: str, folder: Path) -> Rows:
    config = COMMON | MODELS[model] | {"quantization_config": RECIPES[recipe]}
    (folder / "config.json").write_text(json.dumps(config))
    with engines(kind, folder, is_tiny=False) as workers:
        for case, sizes in CASES.items():
            rounds = [ask(workers, tokens_per_second, *sizes) for _ in range(1 + ROUNDS)]
            yield case, [statistics.median(own) for own in zip(*rounds[1:], strict=True)]


def main(kind: type[Engine]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["rowwise", "blockwise"])
    parser.add_argument("--check", action="store_true")
    options, writer = parser.parse_args(), csv.writer(sys.stdout, lineterminator="\n")
    if options.check and options.model == "gpt-oss-20b":
        parser.error("--check has no tiny gpt-oss")
    measure = functools.partial(check if options.check else race, options.model)
    writer.writerow(["recipe", "case", kind.name, "fp8gemm", "ratio"])
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as folder:
            for case, (theirs, ours) in measure(kind, recipe, Path(folder)):
                writer.writerow(
                    [recipe, case, *(f"{x:.6g}" for x in (theirs, ours, ours / theirs))]
                )
                sys.stdout.flush()
