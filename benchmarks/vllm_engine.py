"""Times vLLM's engine with and without the plugin, on dummy weights, and prints CSV.

Both engines stay on the GPU together and take turns. With --check it prints instead how far each
engine's log-probabilities are from those of a tiny checkpoint's weights in FP32.
"""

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
from typing import Any

ROUNDS = 9
# Requests, and the tokens that each reads and writes.
CASES = {
    "batch 1": (1, 32, 96),
    "batch 32": (32, 16, 96),
    "batch 256": (256, 8, 64),
    "prefill": (8, 2048, 1),
}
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
    "mlp_only_layers": [0],
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 1024,
    "initializer_range": 0.05,  # Enough for the layers to outweigh the embeddings.
}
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

engine: Any  # Each worker process has one.


def load(folder: str, with_plugin: bool, options: dict[str, Any]) -> None:
    global engine
    os.environ["FP8GEMM_VLLM"] = str(int(with_plugin))
    # Every round then has the same batches, so that only the first makes DeepGEMM compile.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    import vllm

    engine = vllm.LLM(
        folder,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.05,  # Only checked, since the cache has a size.
        max_num_seqs=256,
        compilation_config={"cudagraph_capture_sizes": [1, 32, 256]},
        **options,
    )


def tokens_per_second(requests: int, read: int, written: int) -> float:
    import vllm

    prompts = [{"prompt_token_ids": list(range(i, i + read))} for i in range(requests)]
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=written, ignore_eos=True, detokenize=False
    )
    start = time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False)
    return requests * (read if written == 1 else written) / (time.perf_counter() - start)


def log_probabilities(prompts: list[list[int]]) -> list[float]:
    """Of each token but a prompt's first."""
    import vllm

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    return [
        choices[token].logprob
        for output in engine.generate(requests, sampling, use_tqdm=False)
        for token, choices in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if choices is not None
    ]


def write_tiny(folder: Path, recipe: str, prompts: list[list[int]]) -> list[float]:
    """Saves a dense layer and one of experts, and returns what log_probabilities would in FP32."""
    import torch
    import transformers

    import fp8gemm

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**TINY)
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fp8gemm.nn.convert(model, recipe, filter=lambda _, name: name != "lm_head")
    model.save_pretrained(folder)
    tokens = torch.tensor(prompts)
    with torch.no_grad():
        found = fp8gemm.nn.restore(model).float()(tokens).logits[:, :-1].log_softmax(2)
    return list(found.gather(2, tokens[:, 1:, None]).flatten().tolist())


@contextlib.contextmanager
def engines(folder: Path, **options: Any) -> Iterator[list[Executor]]:
    """Stock vLLM, and then the one with the plugin."""
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context, load, (str(folder), False, options)) as stock,
        ProcessPoolExecutor(1, context, load, (str(folder), True, options)) as ours,
    ):
        wait([stock.submit(bool), ours.submit(bool)])  # The first task starts the process.
        yield [stock, ours]


def ask(workers: list[Executor], task: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [worker.submit(task, *arguments).result() for worker in workers]


def check(recipe: str, folder: Path) -> Rows:
    draw = random.Random(0)
    prompts = [draw.choices(range(TINY["vocab_size"]), k=32) for _ in range(64)]
    exact = write_tiny(folder, recipe, prompts)
    print(f"{recipe}: the exact values spread by {statistics.stdev(exact):.4f}", file=sys.stderr)
    with engines(folder, max_model_len=64, kv_cache_memory_bytes=1 << 26) as workers:
        for size in (1, len(prompts)):
            starts = range(0, len(prompts), size)
            parts = [ask(workers, log_probabilities, prompts[i : i + size]) for i in starts]
            errors = [
                statistics.mean(map(abs, map(operator.sub, itertools.chain(*own), exact)))
                for own in zip(*parts, strict=True)
            ]
            yield f"{size} at once", errors


def race(model: str, recipe: str, folder: Path) -> Rows:
    config = COMMON | MODELS[model] | {"quantization_config": RECIPES[recipe]}
    (folder / "config.json").write_text(json.dumps(config))
    options = {"load_format": "dummy", "kv_cache_memory_bytes": 5 << 29, "max_model_len": 4096}
    with engines(folder, **options) as workers:
        for case, sizes in CASES.items():
            rounds = [ask(workers, tokens_per_second, *sizes) for _ in range(1 + ROUNDS)]
            yield case, [statistics.median(own) for own in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["rowwise", "blockwise"])
    parser.add_argument("--check", action="store_true")
    options, writer = parser.parse_args(), csv.writer(sys.stdout, lineterminator="\n")
    measure = check if options.check else functools.partial(race, options.model)
    writer.writerow(["recipe", "case", "vllm", "fp8gemm", "ratio"])
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as folder:
            for case, (theirs, ours) in measure(recipe, Path(folder)):
                writer.writerow(
                    [recipe, case, *(f"{x:.6g}" for x in (theirs, ours, ours / theirs))]
                )
                sys.stdout.flush()


if __name__ == "__main__":
    main()
