"""Finds the tensors that make up each quantised weight, by the names that the formats give them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import DTYPE_NAMES, FP4, FP8_DTYPES, WIDE_DTYPES, depth
from .._formats.granularities import BLOCK, BLOCKS, Format
from .._formats.inference import scale_blocks
from .._formats.quantized import Quantized
from .._support.layout import ceil_div
from .entry import Spelling, key_of
from .files import Files, Unserved
from .formats import FORMATS

Read = Callable[[str], Tensor]  # Gives the tensor for a key, on the device where it belongs.

_E8M0, _E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
_SQUARE = 32
_BYTES = (torch.uint8, torch.int8)
# Those of all formats, since files borrow each other's.
_SUFFIXES = {
    role: tuple(dict.fromkeys(suffix for each in FORMATS for suffix in each.suffixes.get(role, ())))
    for role in dict.fromkeys(role for each in FORMATS for role in each.suffixes)
}


class Stored(NamedTuple):
    """One matrix, or all experts' in one tensor."""

    files: Files
    name: str  # That which it would have if it were wide.
    keys: dict[str, str]  # By their role.
    has_blocks: bool  # As the settings say. A matrix of one block would not show it.
    parts: tuple[int, ...] = ()  # If layers were joined into it, their shares of its rows.

    def error(self, role: str, problem: str, kind: type[ValueError] = ValueError) -> ValueError:
        return self.files.error(self.keys.get(role) or min(self.keys.values()), problem, kind)

    def matrices(self, read: Read, rank: int, transposed: bool = False) -> list[Quantized]:
        """`transposed` says that they are stored as (K, N)."""
        data = self.data(read, rank)
        if "scale" not in self.keys:
            raise self.error("data", "has no scale")
        for role in ("zero_point", "input_zero_point"):
            if role in self.keys and read(self.keys[role]).float().any():
                raise self.error(
                    role, "is not zero; only symmetric quantisation is supported", Unserved
                )
        scale, factor = read(self.keys["scale"]), self._global_scale(read)
        if data.dtype in _BYTES:
            data = data.view(FP4)
        scale = self._by_row(scale, data, transposed)
        factor = None if factor is None else self._by_row(factor, data, transposed=False)
        if (micro := _as_microscales(data, scale)) is not None and not transposed:
            scale, form = micro, Format(DTYPE_NAMES[data.dtype], 1, BLOCKS[micro.dtype])
        elif data.dtype == FP4:
            raise self.error(
                "data", "holds bytes, and its scale is not that of MXFP4 or NVFP4", Unserved
            )
        else:
            data, scale, form = self._with_float_scales(data, scale, transposed)
        if not scale.float().isfinite().all():
            raise self.error("scale", "is not finite")
        counts = 1, len(data), data.shape[:-1].numel()
        if factor is not None and (scale.dtype != _E4M3 or factor.numel() not in counts):
            raise self.error("data", "has a global scale that does not fit its format")
        if rank == 2:
            factor = None if factor is None else factor.reshape(-1, 1)
            return [Quantized.from_plain(data, scale, form, factor)]
        factors: Any = [None] * len(data)
        if factor is not None:
            factors = factor.reshape(min(len(data), factor.numel()), -1, 1).expand(len(data), -1, 1)
        return [Quantized.from_plain(data[e], scale[e], form, factors[e]) for e in range(len(data))]

    def spelling(self, form: Format, transposed: bool = False) -> Spelling:
        tensors, name, layer = self.files.tensors, self.name, self.name.rpartition(".")[0]
        suffixes = {
            role: key.removeprefix(name) if key.startswith(name) else key.removeprefix(layer)
            for role, key in self.keys.items()
        }
        examples = {
            role: tensors[key].to("meta" if role in ("data", "scale") else "cpu", copy=True)
            for role, key in self.keys.items()
        }
        rows = examples["data"].shape[-3 if self.keys["data"].endswith("_blocks") else -2]
        if form.is_microscaled and examples["scale"].shape[-2] != rows:
            form = form._replace(block_rows=_SQUARE)
        return Spelling(suffixes, examples, form, transposed)

    def check_shape(self, given: tuple[int, ...], own: tuple[int, ...]) -> None:
        if tuple(given) != tuple(own):
            shapes = f"{tuple(given)} in the checkpoint, and {tuple(own)} in the model"
            raise self.error("data", f"has shape {shapes}")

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
        if scale.numel() not in (1, len(self.parts)):
            raise self.error("input_scale", f"has {scale.numel()} elements; it takes one")
        return scale.amax().reshape(1, 1)

    def token_global_scale(self, read: Read) -> Tensor | None:
        """For tokens in NVFP4. compressed-tensors stores its inverse."""
        if "input_global_scale" not in self.keys:
            return self.input_scale(read)
        return self._positive(read, "input_global_scale").amin().reciprocal().reshape(1, 1)

    def _by_row(self, scale: Tensor, data: Tensor, transposed: bool) -> Tensor:
        """If it has one value for each part."""
        rows, whole = data.shape[-1 if transposed else -2], sum(self.parts)
        if scale.shape != (*data.shape[:-2], len(self.parts)) or not whole or rows % whole:
            return scale
        counts = torch.tensor(self.parts, device=scale.device) * (rows // whole)
        return scale.repeat_interleave(counts, -1).unsqueeze(-2 if transposed else -1)

    def _with_float_scales(
        self, data: Tensor, scale: Tensor, transposed: bool
    ) -> tuple[Tensor, Tensor, Format]:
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
            values, height = scale_blocks("", scale, rows, k, batch[0] if batch else None)
        except ValueError as error:
            raise self.error("scale", str(error).strip()) from None
        in_blocks = (
            values.shape[2] > 1 or height == BLOCK or (self.has_blocks and max(rows, k) <= BLOCK)
        )
        form = Format(
            DTYPE_NAMES[data.dtype], *((height or BLOCK, BLOCK) if in_blocks else (height, 0))
        )
        if form.block_rows == BLOCK:
            values = values.expand(-1, ceil_div(rows, BLOCK), -1)
        return data, values.expand(*batch, -1, -1) if batch else values[0], form

    def _global_scale(self, read: Read) -> Tensor | None:
        if "global_divisor" in self.keys:
            return self._positive(read, "global_divisor").reciprocal()
        return self._positive(read, "global_scale") if "global_scale" in self.keys else None

    def _positive(self, read: Read, role: str) -> Tensor:
        values = read(self.keys[role]).float()
        if not (values.isfinite() & (values > 0)).all():
            raise self.error(role, "must be finite and above zero")
        return values


def find_stored(files: Files, has_blocks: bool = False) -> dict[str, Stored]:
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
        for suffix in _SUFFIXES["scale"]
        if not suffix.startswith(".")
        if key.endswith((f".weight{suffix}", f"_proj{suffix}"))
    }
    names |= {
        name
        for key in files.tensors
        if key.endswith(".scale")
        and (name := f"{key.removesuffix('.scale')}.weight") in files.tensors
        and files.tensors[name].itemsize == 1
    }
    found = {name: Stored(files, name, _keys_of(name, files), has_blocks) for name in sorted(names)}
    companions = {
        key for each in found.values() for role, key in each.keys.items() if role != "data"
    }
    return {name: each for name, each in found.items() if name not in companions}


def _keys_of(name: str, files: Files) -> dict[str, str]:
    last = name.rpartition(".")[2]
    keys: dict[str, str] = {}
    for role, suffixes in _SUFFIXES.items():
        own = (s for s in suffixes if last == "weight" or not s.startswith("."))
        candidates = (key_of(name, suffix) for suffix in own)
        if present := [key for key in candidates if key in files.tensors]:
            if len(present) > 1:
                raise files.error(present[1], f"contradicts {present[0]}")
            keys[role] = present[0]
    return keys


def _as_microscales(data: Tensor, scale: Tensor) -> Tensor | None:
    """Squares of 32 with powers of two become MXFP8, with each scale repeated over its rows."""
    *stack, rows, k = data.shape
    if scale.shape == (*stack, ceil_div(rows, _SQUARE), ceil_div(k, _SQUARE)) and k > _SQUARE:
        powers = scale if scale.itemsize == 1 else scale.to(_E8M0)
        if data.dtype != FP4 and (powers is scale or torch.equal(powers.float(), scale.float())):
            scale = powers.view(torch.uint8).repeat_interleave(_SQUARE, -2)[..., :rows, :]
    is_nvfp4 = scale.dtype == _E4M3 and data.dtype == FP4
    if not is_nvfp4 and scale.dtype not in (torch.uint8, _E8M0):
        return None
    if scale.shape != (*data.shape[:-1], ceil_div(depth(data), 16 if is_nvfp4 else 32)):
        return None
    return scale if is_nvfp4 else scale.view(_E8M0)
