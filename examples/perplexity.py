"""Compares a pretrained model's perplexity in bf16 and in each recipe, on Python's reference.

It needs transformers, and downloads the model that is named on the command line.
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
import transformers

import fp8gemm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOWS, LENGTH = 16, 512
FP8 = ("tensorwise", "rowwise", "blockwise", fp8gemm.Recipe("rowwise", "wide"))
RECIPES = (*FP8, "mxfp8", "mxfp4", "nvfp4")


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return float(torch.stack([model(w, labels=w).loss for w in windows]).mean().exp())


def unfuse(model: torch.nn.Module) -> torch.nn.Module:
    """A block whose layers have hooks calls them one by one."""
    for layer in model.modules():
        if isinstance(layer, fp8gemm.nn.Linear):
            layer.register_forward_hook(lambda *_: None)
    return model


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(topics.values())).input_ids
    windows = torch.tensor(tokens[: WINDOWS * LENGTH], device=DEVICE).view(WINDOWS, 1, LENGTH)
    wide = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    baseline = perplexity(wide, windows)
    print(f"{'bf16':34}{baseline:.3f}")
    for recipe in RECIPES:
        model = fp8gemm.nn.convert(copy.deepcopy(wide), recipe)
        fused, unfused = perplexity(model, windows), perplexity(unfuse(model), windows)
        print(f"{recipe!s:34}{fused:.3f} ({fused / baseline - 1:+.1%}); unfused {unfused:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
