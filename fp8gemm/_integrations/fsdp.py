"""Has FSDP2 gather trained weights in FP8, where that changes no result.

FSDP2 asks a parameter's shard for two methods. They are set on the plain tensor, so that optimisers
and checkpoints see nothing unusual.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .._formats.gathered import Gathered
from .._formats.granularities import Format
from .._formats.quantized import Quantized
from .._ops.quantize.calls import quantize
from .._support.torch_internals import fsdp_parameters

_FORMAT = "_fp8gemm_format"  # On FSDP2's record of a parameter, once that has been gathered.
# Whether FSDP2 found the two methods when it sharded each of a layer's parameters.
_was_offered: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, bool]] = (
    weakref.WeakKeyDictionary()
)


class GathersInFp8(torch.nn.Module):
    """A layer that has to be one before `fully_shard`."""

    def gathered_format(self, name: str) -> Format | None:
        """That to which its products would quantise the parameter, if they may get it so."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if hasattr(value, "placements"):
            _offer(self, name, is_being_sharded=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name in self._parameters:
            _offer(self, name, is_being_sharded=False)
        return self


def _offer(layer: GathersInFp8, name: str, is_being_sharded: bool) -> None:
    """All ranks have to come to the same answer."""
    parameter: Any = layer._parameters.get(name)
    shard: Any = getattr(parameter, "_local_tensor", None)
    if type(shard) is not Tensor or "_fp8gemm_seen" in (own := vars(shard)):
        return
    mesh, record = parameter.device_mesh, _record_of(layer, name)
    is_offloaded = shard.device.type not in (mesh.device_type, "meta")
    is_open = not is_offloaded and len(parameter) % _row_shards(parameter) == 0
    offered = _was_offered.setdefault(layer, {})
    if record is not None:  # It has made its buffers for one way or the other.
        own["_fp8gemm_seen"] = True
        is_open = is_open and offered.get(name, False) and bool(getattr(record, _FORMAT, True))
    else:
        is_open = is_open and is_being_sharded and layer.gathered_format(name) is not None
        offered[name] = is_open
    if is_open:
        gathering = _Gathering(shard, name)
        own.update(fsdp_pre_all_gather=gathering.before, fsdp_post_all_gather=gathering.after)


def _row_shards(parameter: Any) -> int:
    pairs = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in pairs if getattr(placement, "dim", None) == 0)


def _record_of(layer: torch.nn.Module, name: str) -> Any:
    for record in fsdp_parameters():
        info = record._module_info
        others = zip(info.shared_modules, info.shared_param_names, strict=True)
        if (layer, name) in ((info.module, info.param_name), *others):
            return record
    return None


class _Gathering:
    def __init__(self, shard: Tensor, name: str) -> None:
        self._shard: Any = weakref.ref(shard)
        self._name, self._record = name, None

    def before(
        self, mesh: Any, size: Any, _: Any, layer: Any, policy: Any
    ) -> tuple[tuple[Tensor, ...], Any]:
        shard = self._shard()
        record = self._record = self._record or _record_of(layer, self._name)
        if record is not None and not hasattr(record, _FORMAT):
            setattr(record, _FORMAT, _format_for(record, layer, self._name, shard))
        wide = shard.detach().to(policy.param_dtype or shard.dtype)
        if (form := getattr(record, _FORMAT, None)) is None:
            del shard.fsdp_pre_all_gather, shard.fsdp_post_all_gather
            return (wide,), None
        codes, scale = quantize(wide.flatten(0, -2), form.granularity)
        return (codes.view(torch.uint8).contiguous(), scale.contiguous()), (form, size, mesh)

    def after(
        self, outputs: tuple[Tensor, ...], notes: Any, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Gathered, tuple[Tensor, ...]] | None:
        if out is not None:  # It lies in the outputs already.
            return None
        (codes, scale), (form, size, mesh) = outputs, notes
        record: Any = self._record

        def fetch() -> Tensor:
            shard = record.sharded_param._local_tensor.detach().to(dtype)
            parts = [torch.empty_like(shard) for _ in range(mesh.size())]
            torch.distributed.all_gather(parts, shard, mesh.get_group())
            return torch.cat(parts)

        weights = Quantized(codes.view(torch.float8_e4m3fn), scale, form)
        return Gathered.of(weights, size, dtype, fetch), ()


def _format_for(record: Any, layer: Any, name: str, shard: Tensor) -> Format | None:
    """A scale must not depend on another rank's rows."""
    is_alone = record.mesh_info.shard_mesh_size == 1
    if is_alone or record._module_info.shared_modules or not isinstance(layer, GathersInFp8):
        return None
    form, is_by_rows = layer.gathered_format(name), record.fsdp_placement.dim == 0
    # FSDP2 cannot split anything but a wide weight again over fewer ranks.
    is_split_again = record.post_forward_mesh_info not in (None, record.mesh_info)
    if form is None or not form.block_rows or not is_by_rows or is_split_again:
        return None
    return form if math.prod(shard.shape[:-1]) % form.block_rows == 0 else None
