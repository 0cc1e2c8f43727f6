"""Lets Inductor fuse a frozen layer's quantiser of gradients with the code that finds them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._support.torch_internals import add_inductor_rewrite
from ..quantize.inductor import inductor_wins, quantized_by_inductor
from .check import SEGMENTS
from .quantizers import WEIGHED


def _applies(match: Any) -> bool:
    x, _, *owners = match.nodes[0].args
    return not any(owners) and inductor_wins(x, SEGMENTS.granularity)


def _weighed(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return quantized_by_inductor(SEGMENTS, x * weights[0])


add_inductor_rewrite(
    WEIGHED.operator,
    lambda match: match.replace_by_example(_weighed, match.nodes[0].args[:2]),
    turn=1,
    applies=_applies,
)
