"""What the FP8 layers have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .._formats.elements import FP4
from .._integrations import accelerate
from .._integrations import patches as companions

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ROUNDS_UP = "scales_round_up"


def packed(weight: Tensor) -> Tensor:
    """Layers hold FP4 as bytes, since torch can do little with its own type for it."""
    return weight.view(torch.uint8) if weight.dtype == FP4 else weight


def unpacked(weight: Tensor) -> Tensor:
    return weight.view(FP4) if weight.dtype == torch.uint8 else weight


class Layer(torch.nn.Module):
    """Its quantised weights are parameters without a gradient, and their scales are
    buffers. `model.to(dtype)` converts neither."""

    weight_names: ClassVar[tuple[str, ...]]
    # How activations are quantised. Kernels take these by value, so they are no buffers.
    amax_cap: float | None = None
    scale_rounding: str | None = None
    # What the layer was before, if it was not made as one of ours.
    _wide_class: type[torch.nn.Module] | None = None
    _wide_dtype = torch.bfloat16

    @property
    def is_frozen(self) -> bool:
        return self._buffers.get(f"{self.weight_names[0]}_scale") is not None

    def hold(self, tensors: dict[str, Tensor | None]) -> None:
        """Where it can, it copies into what it has, since a captured graph may point there."""
        for name, tensor in tensors.items():
            old, tensor = getattr(self, name, None), tensor if tensor is None else packed(tensor)
            if isinstance(old, Tensor) and tensor is not None and _can_receive(old, tensor):
                with torch.inference_mode(old.is_inference()), torch.no_grad():
                    old.copy_(tensor)
            elif tensor is not None and (name in self.weight_names or name in self._parameters):
                learns = name not in self.weight_names and getattr(old, "requires_grad", False)
                self._buffers.pop(name, None)
                self._parameters[name] = torch.nn.Parameter(tensor.detach(), learns)
            else:
                self.register_buffer(name, None if tensor is None else tensor.detach())
        companions.meet()

    def widen(self) -> None:
        """Becomes an ordinary layer again."""
        raise NotImplementedError

    def _become_wide(self, kind: type[torch.nn.Module], parameters: dict[str, Tensor]) -> None:
        for name in [*self._buffers]:
            if name.endswith("_scale") or name in parameters:
                del self._buffers[name]
        for name in ("amax_cap", "scale_rounding", "recipe", "_wide_class", "_wide_dtype"):
            vars(self).pop(name, None)
        for name, tensor in parameters.items():
            self._parameters[name] = torch.nn.Parameter(tensor.contiguous())
        self._had_fp8gemm = True  # The model's config may still say that it is quantised.
        accelerate.set_class(self, kind)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        companions.meet()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weights = (getattr(self, name) for name in self.weight_names if self.is_frozen)
        kept = {id(tensor) for tensor in (*weights, *self.buffers(recurse=False))}

        def keeping_type(tensor: Tensor) -> Tensor:
            if id(tensor) not in kept:
                return fn(tensor)
            bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
            moved = fn(bits)
            if moved.dtype != bits.dtype:  # `type` converts integers too.
                moved = bits.to(moved.device)
            return tensor if moved is bits else moved.view(tensor.dtype)

        self._wide_dtype = fn(torch.empty(0, dtype=self._wide_dtype, device="cpu")).dtype
        super()._apply(keeping_type, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.amax_cap is not None:
            destination[f"{prefix}amax_cap"] = torch.tensor(
                [self.amax_cap], dtype=torch.float32, device="cpu"
            )
        if self.scale_rounding is not None:
            destination[prefix + _ROUNDS_UP] = torch.ones(1, dtype=torch.bool, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """torch would round a wide weight to FP8 without scaling it."""
        errors: list[str] = rest[-1]
        wrong = [
            f"{prefix}{name} has dtype {given.dtype}, and the layer holds {own.dtype}; "
            "convert the model in the same way as the one that was saved"
            for name, own in (*self._buffers.items(), *self._parameters.items())
            if own is not None
            and isinstance(given := state.get(prefix + name), Tensor)
            and given.dtype != own.dtype
            and 1 in (given.itemsize, own.itemsize)
        ]
        has_scales = any(f"{prefix}{name}_scale" in state for name in self.weight_names)
        if wrong and not has_scales and self._wide_class not in (None, torch.nn.Linear):
            self.widen()  # The first release converted only torch's linear layers.
            self._load_from_state_dict(state, prefix, *rest)
            return
        errors += wrong
        if wrong:
            return
        if has_scales:
            cap = state.pop(f"{prefix}amax_cap", None)
            self.amax_cap = None if cap is None else float(cap)
            self.scale_rounding = "rceil" if state.pop(prefix + _ROUNDS_UP, False) else None
        super()._load_from_state_dict(state, prefix, *rest)


def _can_receive(old: Tensor, new: Tensor) -> bool:
    alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return alike and not old.is_meta
