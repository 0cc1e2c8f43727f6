"""A trained weight as FSDP2 has gathered it in FP8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._support.layout import contiguous_strides
from .frozen import Decoded
from .granularities import Format
from .quantized import Quantized

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten.as_strided.default)
_BLANKS = (_aten.empty_like.default, _aten.zeros_like.default)


class Gathered(Decoded):
    """To torch and autograd it is the wide weight. Its layer reads its codes, which are one matrix
    whatever its shape. Any other reader gets the wide values from `fetch`."""

    codes: Tensor
    scale: Tensor
    format: Format
    fetch: Callable[[], Tensor] | None

    @classmethod
    def of(
        cls, weights: Quantized, shape: Any, dtype: torch.dtype, fetch: Callable[[], Tensor] | None
    ) -> Gathered:
        layout, (codes, scale, form, _) = (shape, contiguous_strides(shape), 0), weights
        members = {"codes": codes, "scale": scale, "format": form, "fetch": fetch}
        return cls._shaped(layout, dtype, codes.device, **members)

    @property
    def quantized(self) -> Quantized:
        return Quantized(self.codes, self.scale, self.format)

    def dequantize(self) -> Tensor:
        """A compiled graph has only the codes."""
        values = self.quantized.values() if self.fetch is None else self.fetch()
        return values.to(self.dtype).view(self.shape)

    def _serve(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if operator in _RESHAPES:
            like = operator(torch.empty(self.shape, device="meta"), *args, **kwargs)
            has_its_rows = like.numel() == self.numel() and like.shape[-1:] == self.shape[-1:]
            if has_its_rows and like.is_contiguous() and like.storage_offset() == 0:
                return self.of(self.quantized, like.shape, self.dtype, self.fetch)
        if operator in (_aten.detach.default, _aten.alias.default):
            return self.of(self.quantized, self.shape, self.dtype, self.fetch)
        if operator in _BLANKS:
            return operator(self.scale.new_empty(self.shape, dtype=self.dtype), **kwargs)
        return NotImplemented

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale"], (tuple(self.format), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], form: Any, shape: Any, _: Any) -> Gathered:
        weights = Quantized(parts["codes"], parts["scale"], Format(*form[0]))
        return Gathered.of(weights, shape, form[1], None)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Gathered({self.format.granularity}, shape={tuple(self.shape)}, dtype={self.dtype})"
