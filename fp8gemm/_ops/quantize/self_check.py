"""Checks the quantisers on a GPU."""

from __future__ import annotations

import itertools

from ..._core.runtime import first_use
from ..._formats.elements import DTYPES, WIDE_DTYPES
from ..._formats.granularities import BY_NAME, nvfp4_global_scale
from .calls import QUANTIZE


def check_quantizers(_: first_use.Subject, device: int) -> first_use.Counts:
    """Every kernel has to give exactly the reference's bits."""
    values = first_use.normal(200, 328)
    for (name, declared), dtype in itertools.product(BY_NAME.items(), WIDE_DTYPES):
        factor = nvfp4_global_scale(values) if "global_scale" in declared.keywords else None
        for element, x in itertools.product(declared.elements, (values, values.t())):
            tensors = QUANTIZE.Inputs(x=x.to(dtype), global_scale=factor)
            options = QUANTIZE.Options(dtype=DTYPES[element], granularity=name)
            yield from map(
                first_use.count_unequal, *first_use.both_results(QUANTIZE, tensors, options, device)
            )
