"""Times vLLM's engine with and without the plugin, on dummy weights, and prints CSV.

All engines stay on the GPU together and take turns. With --compare it prints instead how far the
plugin moves a checkpoint's log-probabilities.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

ROUNDS = 5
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
        "num_hidden_layers": 20,  # Of 48, so that four engines fit.
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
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
}

engine: Any  # Each worker process has one.


def load(folder: str, with_plugin: bool, options: dict[str, Any]) -> None:
    global engine
    os.environ["FP8GEMM_VLLM"] = str(int(with_plugin))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    import vllm

    engine = vllm.LLM(
        folder,
        dtype="bfloat16",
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


def log_probabilities() -> list[float]:
    """Of each token of some of Python's language reference."""
    import vllm

    texts = [text[:1000] for text in topics.values()]
    sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
    return [
        choices[token].logprob
        for output in engine.generate(texts, sampling, use_tqdm=False)
        for token, choices in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if choices is not None
    ]


def start(folder: Path, **options: Any) -> dict[str, Executor]:
    context, workers = multiprocessing.get_context("spawn"), {}
    for name in ("vllm", "fp8gemm"):
        workers[name] = ProcessPoolExecutor(
            1, context, load, (str(folder), name != "vllm", options)
        )
        workers[name].submit(bool)  # The first task starts the process.
    return workers


def ask(workers: dict[str, Executor], task: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [worker.submit(task, *arguments).result() for worker in workers.values()]


def compare(folder: Path) -> None:
    workers = start(folder, max_model_len=1024, kv_cache_memory_bytes=1 << 30)
    theirs, ours = ask(workers, log_probabilities)
    apart = statistics.mean(abs(a - b) for a, b in zip(theirs, ours, strict=True))
    means = (f"{statistics.mean(found):.4f}" for found in (theirs, ours))
    print(f"{len(ours)} tokens; means of", " and ".join(means), f"; {apart:.4f} apart on average")


def race(model: str, recipes: list[str], scratch: Path) -> None:
    pairs = {}
    for recipe in recipes:
        (folder := scratch / recipe).mkdir()
        config = COMMON | MODELS[model] | {"quantization_config": RECIPES[recipe]}
        (folder / "config.json").write_text(json.dumps(config))
        pairs[recipe] = start(
            folder, load_format="dummy", skip_tokenizer_init=True, kv_cache_memory_bytes=3 << 30
        )
    for workers in pairs.values():
        ask(workers, bool)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["model", "recipe", "case", "vllm", "fp8gemm", "ratio"])
    for (recipe, workers), (case, sizes) in itertools.product(pairs.items(), CASES.items()):
        rounds = [ask(workers, tokens_per_second, *sizes) for _ in range(1 + ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
        writer.writerow([model, recipe, case, round(theirs), round(ours), f"{ours / theirs:.3f}"])
        sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--compare", type=Path, metavar="CHECKPOINT")
    options = parser.parse_args()
    if options.compare:
        compare(options.compare)
        return
    with tempfile.TemporaryDirectory() as scratch:
        race(options.model, options.recipes, Path(scratch))


if __name__ == "__main__":
    main()
