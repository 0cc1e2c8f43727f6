"""Checks the norm's kernels on a GPU."""

from __future__ import annotations

import itertools

import torch

from ..._core.runtime import first_use
from ..._formats.elements import WIDE_DTYPES
from ..quantize.calls import dequantize
from .calls import NORMALIZE

_SHAPE = (2, 3, 1303)


def check_norm_kernels(_: first_use.Subject, device: int) -> first_use.Counts:
    x, addend, others = first_use.normal(3, *_SHAPE)
    ways = itertools.product(WIDE_DTYPES, (False, True), (False, True), ("rowwise", "1x128", None))
    for dtype, wide_weight, is_full, granularity in ways:
        weight = others[0, 0].to(torch.float32 if wide_weight else dtype)
        tensors = NORMALIZE.Inputs(x=x.to(dtype), norm_weight=weight)
        if is_full:
            rows = {"norm_bias": others[0, 1], "norm_scale": others[:, 2:], "norm_shift": addend}
            tensors = tensors._replace(addend=addend.to(dtype), **rows)
        kind = "layer" if is_full else "rms"
        options = NORMALIZE.Options(norm_eps=0.25, norm_kind=kind, granularity=granularity)
        found, expected = first_use.both_results(NORMALIZE, tensors, options, device)
        values = (
            dequantize(*each[:2]) if granularity else each[0].flatten(0, 1).float()
            for each in (found, expected)
        )
        yield first_use.count_far(next(values), next(values), roundings=2)
        yield first_use.count_unequal(found[2], expected[2])
    heads = NORMALIZE.Inputs(x=x[..., :600].reshape(-1, 120).bfloat16())
    options = NORMALIZE.Options(norm_eps=0.25)
    found, expected = first_use.both_results(NORMALIZE, heads, options, device)
    yield first_use.count_far(found[0].float(), expected[0].float(), roundings=2)
