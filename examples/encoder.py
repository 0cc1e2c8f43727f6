"""Compares a pretrained encoder's outputs in FP8 with those in FP32, on Python's reference.

It needs transformers, and downloads the model that is named on the command line.
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
import transformers
from perplexity import DEVICE, unfuse

import fp8gemm

WINDOWS, LENGTH = 16, 128


@torch.no_grad()
def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    texts = list(topics.values())[:WINDOWS]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, max_length=LENGTH, truncation=True, padding=True, return_tensors="pt")
    wide = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    expected = wide(**inputs.to(DEVICE))[0]

    def error(model: torch.nn.Module) -> str:
        return f"{(model(**inputs)[0] - expected).norm() / expected.norm():.2%}"

    for recipe in ("rowwise", "blockwise"):
        model = fp8gemm.nn.convert(copy.deepcopy(wide).bfloat16(), recipe)
        print(f"{recipe:10}{error(model)}; unfused {error(unfuse(model))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
