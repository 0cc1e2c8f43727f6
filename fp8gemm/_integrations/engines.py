"""What the plugins of serving engines share: deciding, as a model loads, what fp8gemm serves."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import dispatch
from .._core.kernels.target import current_target
from .._core.runtime import first_use
from .._core.runtime.rehearsal import TOKEN_COUNTS, Rehearsal
from .._formats.elements import DTYPES, FP4
from .._formats.granularities import BLOCK, Format
from .._formats.request import Request
from .._ops.experts.calls import moe
from .._ops.experts.check import MAX_EXPERTS

run_experts = functools.partial(moe, use_fast_accum=True)  # As in the engines' own kernels.


class Admission:
    """Logs one line for each kind of layer and outcome."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._log = logging.getLogger(f"{engine.lower()}.fp8gemm")
        self._reported: set[tuple[str, str | None]] = set()
        self._admitted: set[str] = set()

    def admit(
        self, kind: str, rehearse: Callable[[], None], settings: str = ""
    ) -> tuple[bool, str | None]:
        """Builds and checks the kernels for every batch size. `rehearse` makes the layer's calls on
        meta tensors, or raises to decline. Layers with the same `settings` get the same answer."""
        if settings in self._admitted:
            return True, None
        try:
            _prepare(rehearse)
            reason = None
        except Exception as error:
            reason = str(error).partition("\n")[0] or repr(error)
        self.report(kind, reason)
        if settings and reason is None:
            self._admitted.add(settings)
        return reason is None, reason

    def report(self, kind: str, reason: str | None) -> None:
        if (kind, reason) not in self._reported:
            self._reported.add((kind, reason))
            if reason is None:
                self._log.info("fp8gemm serves %s", kind)
            else:
                self._log.warning("fp8gemm leaves %s to %s: %s", kind, self._engine, reason)

    def fingerprint(self) -> str:
        return repr(sorted(kind for kind, reason in self._reported if reason is None))


def decline_if(*cases: tuple[object, str]) -> None:
    for is_so, reason in cases:
        if is_so:
            raise ValueError(reason)


def decline_other_blocks(blocks: Sequence[int] | None) -> None:
    """None stands for scales by row, or one for all."""
    decline_if((blocks and tuple(blocks) != (BLOCK, BLOCK), f"their blocks are {blocks}"))


def decline_where_microscales_are_native() -> None:
    """Our microscaled layers take wide tokens there too, and so would be the slower ones."""
    arch = current_target("fp8gemm").arch
    decline_if((arch.has_microscaled_mma, "this GPU's tensor cores take microscales"))


def codes_of(weight: Tensor) -> Tensor:
    """Engines keep FP4 as bytes."""
    return weight.view(FP4) if weight.dtype == torch.uint8 else weight


def outline(granularity: str, *shape: int) -> tuple[Tensor, Tensor]:
    """A quantised matrix or stack on the meta device."""
    meta, stack = torch.empty(0, device="meta"), shape[:-2]
    request = Request(granularity, DTYPES[Format.named(granularity).element])
    data, scale = (result.like(meta) for result in request.results(*shape[-2:]))
    return data.expand(*stack, *data.shape), scale.expand(*stack, *scale.shape).contiguous()


def on_meta(arguments: dict[str, Any]) -> dict[str, Any]:
    return {k: v.to("meta") if isinstance(v, Tensor) else v for k, v in arguments.items()}


def batches(width: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Tokens on the meta device, in enough sizes to meet every kernel."""
    return (torch.empty(count, width, dtype=dtype, device="meta") for count in TOKEN_COUNTS)


def rehearse_experts(
    weights: tuple[Tensor, ...], has_blocks: bool, top_k: int, dtype: torch.dtype, **options: Any
) -> None:
    """`weights` are the four that `moe` takes."""
    count, hidden, width = weights[2].shape
    decline_if(
        (count > MAX_EXPERTS, f"there are more than {MAX_EXPERTS}"),
        (has_blocks and width % BLOCK, "their width ends inside a block"),
    )
    gate_up, gate_up_scale, down, down_scale = (each.to("meta") for each in weights)
    for x, shares in zip(batches(hidden, dtype), batches(top_k, torch.float32), strict=True):
        run_experts(x, gate_up, gate_up_scale, down, down_scale, shares.int(), shares, **options)


def _prepare(rehearse: Callable[[], None]) -> None:
    target = current_target("fp8gemm")
    with Rehearsal(target) as needs:
        rehearse()
    if dispatch.choose(next(iter(needs.problems)), target).measured_on is None:
        raise RuntimeError(f"the table for {target} is only a prior; see `fp8gemm tune`")
    _make_ready(target, tuple(needs.variants), tuple(needs.units), torch.cuda.current_device())


_make_ready = functools.cache(first_use.make_ready)
