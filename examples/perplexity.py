"""Compares a pretrained model's perplexity in bf16 and in FP8, on Python's language reference.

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


@torch.no_grad()
def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return float(torch.stack([model(w, labels=w).loss for w in windows]).mean().exp())


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(topics.values())).input_ids
    windows = torch.tensor(tokens[: WINDOWS * LENGTH], device=DEVICE).view(WINDOWS, 1, LENGTH)
    wide = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    baseline = perplexity(wide, windows)
    print(f"{'bf16':10}{baseline:.3f}")
    for recipe in ("rowwise", "blockwise"):
        found = perplexity(fp8gemm.nn.convert(copy.deepcopy(wide), recipe), windows)
        print(f"{recipe:10}{found:.3f} ({found / baseline - 1:+.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
