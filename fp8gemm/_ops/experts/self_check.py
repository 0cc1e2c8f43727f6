"""Checks the kernels around an expert layer's products, by running two small layers."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.runtime import first_use
from .calls import MOE
from .sorting import SORT

_EXPERTS, _HIDDEN, _WIDTH, _TOP_K = 5, 272, 144, 2
_TOKENS = (1, 70)  # For the direct kernels, and for the others.
_TOLERANCE = 0.1  # Of a row. It is above FP8's noise, and far below a wrong or missing expert.


def check_expert_kernels(_: first_use.Subject, device: int) -> first_use.Counts:
    def weights(n: int, k: int) -> tuple[Tensor, Tensor]:
        scale = (1 + first_use.normal(_EXPERTS, n, 1).abs()) / k**0.5
        return first_use.normal(_EXPERTS, n, k, seed=1).to(torch.float8_e4m3fn), scale

    for tokens in _TOKENS:
        shares, ids = first_use.normal(tokens, _EXPERTS).softmax(1).topk(_TOP_K)
        x = first_use.normal(tokens, _HIDDEN).bfloat16()
        tensors = MOE.Inputs(
            x, *weights(2 * _WIDTH, _HIDDEN), *weights(_HIDDEN, _WIDTH), ids, shares
        )
        found, expected = first_use.both_results(MOE, tensors, MOE.Options(), device)
        errors = (found.cpu().float() - expected).norm(dim=1)
        yield int((~(errors < _TOLERANCE * expected.float().norm(dim=1))).sum()), tokens
        sorts = first_use.both_results(SORT, SORT.Inputs(ids), (_EXPERTS - 1, 8), device)
        yield from map(first_use.count_unequal, *sorts)
