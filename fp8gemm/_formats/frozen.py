"""The parameter that holds a layer's quantised weights.

To torch it is the wide tensor that it stands for, in type, shape and values, so no library can take
its codes for values. Reading it decodes it, and a write that would be lost raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .._support.layout import ceil_div, contiguous_strides
from .._support.torch_internals import (
    arguments_written_by,
    disabled_torch_function,
    swap_contents,
    tree_map_only,
)
from .arrangement import Arrangement
from .elements import FP4, OPERAND_BITS, WIDE_DTYPES, as_bytes
from .granularities import BY_NAME, Format, nvfp4_global_scale
from .quantized import Quantized, with_batch
from .request import Request

_aten = torch.ops.aten
_NO_ADDRESS = 1 << 62
_WRITE = (
    "{} would change quantised weights in place. Assign to their .data, or call "
    "fp8gemm.nn.restore(layer) first; either leaves the layer wide"
)


class Decoded(Tensor):
    """A tensor with no memory of its own, whose `dequantize` gives its values. Views index
    their storage, so they have to lie in it just as the tensor's strides and offset say."""

    __torch_function__ = disabled_torch_function

    @classmethod
    def _shaped(
        cls, layout: tuple[Any, Any, Any], dtype: torch.dtype, device: torch.device, **members: Any
    ) -> Self:
        """`layout` is its shape, strides and offset."""
        self: Self = cls._make_wrapper_subclass(cls, *layout, dtype=dtype, device=device)
        vars(self).update(members)
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def data_ptr(self) -> int:
        """Libraries tell tensors apart by it. A kernel that reads there faults."""
        return _NO_ADDRESS + id(self)

    def _serve(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an operator that needs no values, or else NotImplemented."""
        return NotImplemented

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(first := args[0], Decoded):
            with torch.inference_mode(first.is_inference()):
                if (result := first._serve(operator, *args[1:], **kwargs)) is not NotImplemented:
                    return result
                if operator.is_view:
                    return _view(first, operator, args[1:], kwargs)
        written = [
            t for t in arguments_written_by(operator, args, kwargs) if isinstance(t, Decoded)
        ]
        if written and operator.__name__ != "broadcast_.default":
            raise RuntimeError(_WRITE.format(operator))
        plain, kwargs = tree_map_only(Decoded, lambda t: t.dequantize(), (args, kwargs))
        result = operator(*plain, **kwargs)
        if written:  # DistributedDataParallel gives every rank the first one's weights.
            torch.distributed.Work.unbox(result[1]).wait()
            for target, values in zip(args[0], plain[0], strict=True):
                target.copy_(values)
        return result


class FrozenWeight(Decoded):
    """Its `codes`, `scale` and `global_scale` are as kernels read them and state dicts hold them.
    FP4 codes are bytes, since torch can do little with its own type for them."""

    codes: Tensor
    scale: Tensor
    global_scale: Tensor | None
    format: Format
    arrangement: Arrangement
    _owner: FrozenWeight | None = None  # For what `.data` returns.

    def __new__(cls, weight: FrozenWeight, requires_grad: bool = False) -> FrozenWeight:
        """As `torch.nn.Parameter` is called by libraries that move parameters."""
        if not isinstance(weight, FrozenWeight):
            raise TypeError("quantised weights cannot be replaced by a tensor without their scales")
        return weight.map(lambda part: part).requires_grad_(requires_grad)  # type: ignore[return-value]

    @classmethod
    def of(cls, weights: Quantized, dtype: torch.dtype, arrangement: Arrangement) -> Self:
        data, scale, form, factor = weights
        codes = data.view(torch.uint8) if data.dtype == FP4 else data
        (*stack, rows), k = codes.shape[:-1], codes.shape[-1] * 8 // OPERAND_BITS[form.element]
        shape = (*stack, k, rows) if arrangement.transposed else (*stack, rows, k)
        members = {"codes": codes, "scale": scale, "global_scale": factor, "_is_param": True}
        layout = shape, contiguous_strides(shape), 0
        return cls._shaped(
            layout, dtype, codes.device, format=form, arrangement=arrangement, **members
        )

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.codes, self.scale, self.global_scale

    @property
    def quantized(self) -> Quantized:
        return Quantized(unpacked(self.codes), self.scale, self.format, self.global_scale)

    def map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        """With the function applied to each of its parts. `dtype` is the one that it then shows."""
        parts = self.quantized._replace(data=self.codes).map(function)
        return self.of(parts, dtype or self.dtype, self.arrangement)

    def dequantize(self) -> Tensor:
        return self.arrangement.to_model(self.quantized.values_as(self.dtype)).contiguous()

    def receive(self, weights: Quantized) -> bool:
        """Copies them into its own memory if they have its form, since a graph may point there."""
        own = self.quantized
        pairs: list[Any] = [(own[i], weights[i]) for i in (0, 1, 3)]
        forms = [[t if t is None else (t.shape, t.dtype) for t in pair] for pair in pairs]
        if self.is_meta or own.format != weights.format or any(a != b for a, b in forms):
            return False
        for old, given in pairs[: 2 + (own.global_scale is not None)]:
            with torch.inference_mode(old.is_inference()), torch.no_grad():
                as_bytes(Tensor.copy_, old, given)
        return True

    def _serve(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        # FSDP2 lays out what it has gathered so.
        is_same = operator is _aten.as_strided.default and args == (
            [*self.shape],
            [*self.stride()],
            0,
        )
        if is_same or operator in (_aten.detach.default, _aten.alias.default):
            return self.map(lambda part: part)
        if operator is _aten._to_copy.default and kwargs.get("dtype") in (None, self.dtype):
            return self.map(lambda part: operator(part, **kwargs | {"dtype": part.dtype}))
        if operator is _aten._pin_memory.default:
            return self.map(operator)
        if operator is _aten.is_pinned.default:
            return self.codes.is_pinned()
        if operator is _aten.copy_.default:
            self._assign(args[0])
            return self
        if operator.overloadpacket in (_aten.mul_, _aten.div_) and len(args) == 1 and not kwargs:
            return self._rescaled(operator, args[0])
        # FSDP2 starts a shard so.
        if operator is _aten.new_zeros.default and kwargs.get("dtype") in (None, self.dtype):
            is_rows = len(args[0]) == self.dim() and tuple(args[0][1:]) == self.shape[1:]
            return Shard.blank(self, args[0][0]) if is_rows else NotImplemented
        return NotImplemented

    def _rescaled(self, operator: Any, number: Any) -> Any:
        """RWKV divides its weights in place. An FP32 scale can take that with no loss."""
        scale = self.global_scale if self.format.is_microscaled else self.scale
        if scale is None or type(number) not in (int, float) or not 0 < number < math.inf:
            return NotImplemented
        with torch.inference_mode(scale.is_inference()):
            operator(scale, number)
        return self

    def _assign(self, source: Tensor) -> None:
        """Wide values are rounded to its format, as a copy into any narrower type would do."""
        is_alike = isinstance(source, FrozenWeight) and source.arrangement == self.arrangement
        if source is self or (is_alike and self.receive(source.quantized)):  # type: ignore[attr-defined]
            return
        if source.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"quantised weights cannot take {source.dtype} codes without their scales"
            )
        values = values_in(source).to(self.device, self.dtype).expand(self.shape)
        if self.is_meta or torch.equal(values, self.dequantize()):
            return
        name, own = self.format.granularity, self.quantized.batched()
        request = Request(name, own.data.dtype, rounding=BY_NAME[name].weight_rounding or "floor")
        matrices = with_batch(self.arrangement.to_kernels(values))
        factors = [nvfp4_global_scale(m) if name == "nvfp4" else None for m in matrices]
        for index, (matrix, factor) in enumerate(zip(matrices, factors, strict=True)):
            target, (data, scale) = own.matrix(index), request.evaluate(matrix, factor)
            as_bytes(Tensor.copy_, target.data, data)
            as_bytes(Tensor.copy_, target.scale, scale)
            if factor is not None:
                target.global_scale.copy_(factor)

    @property
    def data(self) -> Tensor:
        alias: Any = self.detach()
        alias._owner = self
        return alias  # type: ignore[no-any-return]

    @data.setter
    def data(self, tensor: Tensor) -> None:
        """Adapters merge this way. Rounding again would lose most of a small update, so wide values
        make it an ordinary parameter."""
        if isinstance(tensor, FrozenWeight):
            swap_contents(self, FrozenWeight(tensor, self.requires_grad))
        elif tensor.dtype in WIDE_DTYPES:
            swap_contents(self, torch.nn.Parameter(values_in(tensor).detach(), self.requires_grad))
        else:
            raise TypeError(
                f"quantised weights cannot take {tensor.dtype} codes without their scales"
            )

    def _widened(self) -> Tensor:
        """For `weight.data += update` and the like."""
        owner = self if self._owner is None else self._owner
        owner.data = owner.dequantize() if isinstance(owner, FrozenWeight) else owner.data
        if owner is not self:
            swap_contents(self, owner.data)
        return self

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self._widened().add_(other)

    def __isub__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self._widened().sub_(other)

    def __imul__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self._widened().mul_(other)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["codes", "scale", "global_scale"][: 2 + (self.global_scale is not None)]
        return names, (tuple(self.format), tuple(self.arrangement), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], form: Any, *_: Any) -> FrozenWeight:
        weights = Quantized(
            parts["codes"], parts["scale"], Format(*form[0]), parts.get("global_scale")
        )
        return FrozenWeight.of(weights, form[2], Arrangement(*form[1]))

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """Pickles name this class and that method."""
        names, form = self.__tensor_flatten__()
        return FrozenWeight.__tensor_unflatten__, ({n: getattr(self, n) for n in names}, form)

    def __deepcopy__(self, memo: dict[int, Any]) -> FrozenWeight:
        return self.map(lambda part: as_bytes(Tensor.clone, part))

    def __repr__(self) -> str:  # type: ignore[override]
        where = f"shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"{type(self).__name__}({self.format.granularity}, {where})"


class Shard(FrozenWeight):
    """A rank's codes under FSDP2, from row `start` on, with the scales of all `rows`."""

    start = rows = 0
    _whole: Shard | None = None  # If it is a slice of one.

    @staticmethod
    def blank(weight: FrozenWeight, rows: int) -> Shard:
        if hasattr(weight.codes, "placements"):
            raise ValueError("FSDP2 cannot shard quantised weights that are tensor-parallel")
        codes = as_bytes(lambda bits: bits.new_zeros(rows, *bits.shape[1:]), weight.codes)
        self = Shard.of(weight.quantized._replace(data=codes), weight.dtype, weight.arrangement)
        self.rows = getattr(weight, "rows", len(weight))
        return self

    def map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        other = super().map(function, dtype)
        other.start, other.rows = self.start, self.rows
        return other

    def dequantize(self) -> Tensor:
        whole = Shard.blank(self, max(self.rows, self.start + len(self)))
        whole.codes[self.start :][: len(self)] = self.codes
        values = self._gathered(whole.codes, self.dtype).dequantize()
        own = values[self.start :][: len(self)]
        return torch.cat([own, own.new_zeros(len(self) - len(own), *own.shape[1:])])

    def _gathered(self, codes: Tensor, dtype: torch.dtype) -> FrozenWeight:
        weights = self.quantized._replace(data=codes[: self.rows].view(self.codes.dtype))
        return FrozenWeight.of(weights.map(lambda t: t.to(codes.device)), dtype, self.arrangement)

    def _serve(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if operator is _aten.slice.Tensor and args[:2] == (0, 0) and len(args) == 3:
            part = self.map(lambda each: each[: args[2]] if each is self.codes else each)
            part._whole = self
            return part
        if operator is _aten.copy_.default:
            self._take_rows(args[0])
            return self
        if operator in (_aten._to_copy.default, _aten.empty_like.default):
            dtype = kwargs.pop("dtype", None)
            return self.map(lambda part: operator(part, **kwargs), dtype)
        return super()._serve(operator, *args, **kwargs)

    def _take_rows(self, source: Tensor) -> None:
        weight: Any = source.whole if isinstance(source, _View) else source
        if not isinstance(weight, FrozenWeight) or source.stride() != self.stride():
            raise RuntimeError(_WRITE.format("copy_"))
        first = int(source.storage_offset()) // self.stride(0)
        self.receive(weight.quantized._replace(data=unpacked(weight.codes[first:][: len(self)])))
        self.start = getattr(weight, "start", 0) + first
        if self._whole is not None:
            self._whole.start = self.start

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        missing = ceil_div(self.rows, mesh.size()) - len(self)
        bits = self.codes.view(torch.uint8)
        return (
            torch.cat([bits, bits.new_zeros(missing, *bits.shape[1:])]) if missing else bits,
        ), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], _: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[FrozenWeight, tuple[Tensor, ...]]:
        gathered = self._gathered(outputs[0], dtype)
        if out is not None:  # Its codes lie in the outputs already.
            out.scale, out.global_scale = gathered.scale, gathered.global_scale
        return gathered, ()


class _View(Decoded):
    """Some of a frozen weight's values, which follow it and cannot be written."""

    whole: Tensor

    def dequantize(self) -> Tensor:
        return values_in(self.whole).as_strided(self.shape, self.stride(), self.storage_offset())

    def _serve(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            operator is _aten.copy_.default
            and self.is_contiguous()
            and self.numel() == self.whole.numel()
        ):
            self.whole.detach().copy_(
                values_in(args[0]).expand(self.shape).reshape(self.whole.shape)
            )
            return self
        return NotImplemented

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["whole"], self.storage_offset()

    @staticmethod
    def __tensor_unflatten__(parts: Any, offset: int, shape: Any, strides: Any) -> _View:
        whole = parts["whole"]
        return _View._shaped((shape, strides, offset), whole.dtype, whole.device, whole=whole)


def _view(tensor: Decoded, operator: Any, args: Any, kwargs: Any) -> Any:
    whole = tensor.whole if isinstance(tensor, _View) else tensor
    outline = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    outline = outline.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def wrapped(like: Tensor) -> _View:
        if like.dtype != whole.dtype:
            raise TypeError("quantised weights have no bits of their own to view; use their .codes")
        return _View.__tensor_unflatten__(
            {"whole": whole}, int(like.storage_offset()), like.shape, like.stride()
        )

    return tree_map_only(Tensor, wrapped, operator(outline, *args, **kwargs))


def values_in(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, Decoded) else tensor


def unpacked(codes: Tensor) -> Tensor:
    return codes.view(FP4) if codes.dtype == torch.uint8 else codes


def part_names(name: str) -> tuple[str, str, str]:
    """What a state dict calls a weight's codes, its scale and its global scale."""
    return name, f"{name}_scale", "global_scale" if name == "weight" else f"{name}_global_scale"


def frozen_in(parameter: Any) -> FrozenWeight | None:
    """The frozen weight that a parameter is, or under FSDP2 holds a shard of."""
    local = getattr(parameter, "_local_tensor", parameter)
    return local if isinstance(local, FrozenWeight) else None
