"""Checks the kernels that unpack weights on a GPU. Their bits have to be the reference's."""

from __future__ import annotations

import torch

from ..._core.runtime import first_use
from ..._formats.elements import DTYPES
from ..._formats.granularities import BY_NAME
from ..._formats.request import Request
from .calls import DECODE, TRANSPOSE


def check_unpackers(_: first_use.Subject, device: int) -> first_use.Counts:
    values = first_use.normal(200, 288)
    tensors = TRANSPOSE.Inputs(torch.stack([values, -values]).to(torch.float8_e4m3fn))
    yield first_use.count_unequal(*first_use.both_results(TRANSPOSE, tensors, (), device))
    for name, granularity in BY_NAME.items():
        for element in granularity.elements:
            factor = values.new_full((1, 1, 1), 2.0**-8) if name == "nvfp4" else None
            data, scale = Request(name, DTYPES[element]).evaluate(values, factor)
            tensors = DECODE.Inputs(data[None], scale[None], factor)
            results = first_use.both_results(DECODE, tensors, (name, element), device)
            yield first_use.count_unequal(*results)
