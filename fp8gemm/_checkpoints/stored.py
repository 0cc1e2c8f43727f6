"""Finds the tensors that make up each quantised weight, by the names that the formats give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.problem import ceil_div
from .._formats.elements import FP4, FP8_DTYPES, WIDE_DTYPES, depth
from .._formats.joining import Matrix
from .._formats.quantized import scale_blocks
from .files import Files

Read = Callable[[str], Tensor]  # Gives the tensor for a key, on the device where it belongs.

_E8M0, _E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
_BYTES = (torch.uint8, torch.int8)
# What follows a weight's name; or with a dot, its layer's.
_SUFFIXES = {
    "data": ("", "_packed", "_blocks"),
    "scale": ("_scale_inv", "_scale", "_scales", ".scale", ".qscale_weight"),
    "global_scale": ("_scale_2",),
    "global_divisor": ("_global_scale",),
    "input_scale": (".input_scale", ".activation_scale", "_activation_scale", "_input_scale"),
    "zero_point": ("_zero_point",),
    "input_zero_point": (".input_zero_point",),
    # Activations beside microscaled weights stay wide, and a shape shows in the data.
    "unused": (".input_global_scale",),
    "shape": ("_shape",),
}


class Stored(NamedTuple):
    """One matrix, or all experts' in one tensor."""

    files: Files
    keys: dict[str, str]  # By their role.

    def error(self, role: str, problem: str) -> ValueError:
        return self.files.error(self.keys.get(role) or min(self.keys.values()), problem)

    def matrices(self, read: Read, rank: int, transposed: bool = False) -> list[Matrix]:
        """`transposed` says that they are stored as (K, N)."""
        data = self.data(read, rank)
        if "scale" not in self.keys:
            raise self.error("data", "has no scale")
        for role in ("zero_point", "input_zero_point"):
            if role in self.keys and read(self.keys[role]).float().any():
                raise self.error(role, "is not zero; only symmetric quantisation is supported")
        scale, factor = read(self.keys["scale"]), self._global_scale(read)
        if data.dtype in _BYTES:
            data = data.view(FP4)
        if (micro := _as_microscales(data, scale)) is not None and not transposed:
            scale = micro
        elif data.dtype == FP4:
            raise self.error("data", "holds bytes, and its scale is not that of MXFP4 or NVFP4")
        else:
            data, scale = self._with_float_scales(data, scale, transposed)
        if not scale.float().isfinite().all():
            raise self.error("scale", "is not finite")
        if factor is not None and (scale.dtype != _E4M3 or factor.numel() not in (1, len(data))):
            raise self.error("data", "has a global scale that does not fit its format")
        if rank == 2:
            return [Matrix(data, scale, None if factor is None else factor.reshape(-1, 1))]
        factors = None if factor is None else factor.reshape(-1, 1, 1).expand(len(data), 1, 1)
        return [
            Matrix(data[e], scale[e], None if factors is None else factors[e])
            for e in range(len(data))
        ]

    def data(self, read: Read, rank: int) -> Tensor:
        data = read(key := self.keys["data"])
        data = data.flatten(-2) if key.endswith("_blocks") and data.dim() > 2 else data
        if data.dtype not in (*FP8_DTYPES, FP4, *_BYTES):
            raise self.error("data", f"has a scale, but dtype {data.dtype}; it must be FP8 or FP4")
        if data.dim() != rank or 0 in data.shape:
            raise self.error("data", f"has shape {tuple(data.shape)}; it must have {rank} axes")
        return data

    def input_scale(self, read: Read) -> Tensor | None:
        if "input_scale" not in self.keys:
            return None
        scale = self._positive(read, "input_scale")
        if scale.numel() != 1:
            raise self.error("input_scale", f"has {scale.numel()} elements; it takes one")
        return scale.reshape(1, 1)

    def _with_float_scales(
        self, data: Tensor, scale: Tensor, transposed: bool
    ) -> tuple[Tensor, Tensor]:
        if scale.dtype not in (*WIDE_DTYPES, torch.float64, torch.uint8, _E8M0):
            raise self.error("scale", f"has dtype {scale.dtype}")
        scale = (scale.view(_E8M0) if scale.dtype == torch.uint8 else scale).float()
        if data.dim() == 2 and scale.dim() == 4:  # ModelOpt keeps an axis for a block's inside.
            scale = scale.squeeze((1, 3))
        if data.dim() == 3 and scale.shape == data.shape[:1]:
            scale = scale[:, None, None]
        if transposed:
            data, scale = data.mT, scale.mT if scale.dim() > 1 else scale
        *batch, rows, k = data.shape
        try:
            values = scale_blocks("", scale, rows, k, batch[0] if batch else None)[0]
        except ValueError as error:
            raise self.error("scale", str(error).strip()) from None
        return data, values.expand(*batch, -1, -1) if batch else values[0]

    def _global_scale(self, read: Read) -> Tensor | None:
        if "global_divisor" in self.keys:
            return self._positive(read, "global_divisor").reciprocal()
        return self._positive(read, "global_scale") if "global_scale" in self.keys else None

    def _positive(self, read: Read, role: str) -> Tensor:
        values = read(self.keys[role]).float()
        if not (values.isfinite() & (values > 0)).all():
            raise self.error(role, "must be finite and above zero")
        return values


def find_stored(files: Files) -> dict[str, Stored]:
    """By the name that each weight would have if it were wide. Some have a scale alone."""
    names = {
        key.removesuffix(suffix)
        for key, tensor in files.tensors.items()
        for suffix in _SUFFIXES["data"]
        if key.endswith(suffix)
        and (suffix or (tensor.itemsize == 1 and tensor.is_floating_point()))
    }
    names |= {
        key.removesuffix(suffix)
        for key in files.tensors
        for suffix in _SUFFIXES["scale"][:3]
        if key.endswith((f".weight{suffix}", f"_proj{suffix}"))
    }
    names |= {
        name
        for key in files.tensors
        if key.endswith(".scale")
        and (name := f"{key.removesuffix('.scale')}.weight") in files.tensors
        and files.tensors[name].itemsize == 1
    }
    found = {name: Stored(files, _keys_of(name, files)) for name in sorted(names)}
    companions = {
        key for each in found.values() for role, key in each.keys.items() if role != "data"
    }
    return {name: each for name, each in found.items() if name not in companions}


def _keys_of(name: str, files: Files) -> dict[str, str]:
    layer, _, last = name.rpartition(".")
    keys: dict[str, str] = {}
    for role, suffixes in _SUFFIXES.items():
        own = (s for s in suffixes if last == "weight" or not s.startswith("."))
        candidates = ((layer if suffix.startswith(".") else name) + suffix for suffix in own)
        if present := [key for key in candidates if key in files.tensors]:
            if len(present) > 1:
                raise files.error(present[1], f"contradicts {present[0]}")
            keys[role] = present[0]
    return keys


def _as_microscales(data: Tensor, scale: Tensor) -> Tensor | None:
    is_nvfp4 = scale.dtype == _E4M3 and data.dtype == FP4
    if not is_nvfp4 and scale.dtype not in (torch.uint8, _E8M0):
        return None
    if scale.shape != (*data.shape[:-1], ceil_div(depth(data), 16 if is_nvfp4 else 32)):
        return None
    return scale if is_nvfp4 else scale.view(_E8M0)
