"""What the FP8 layers have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Layer(torch.nn.Module):
    """Its buffers are FP8 weights and their scales, which `model.to(dtype)` must not convert."""

    amax_cap: float | None  # For activations. Kernels take it by value, so it is no buffer.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = {id(buffer) for buffer in self.buffers(recurse=False)}

        def keeping_type(tensor: Tensor) -> Tensor:
            if id(tensor) not in buffers:
                return fn(tensor)
            return fn(tensor.view(_INTEGERS[tensor.itemsize])).view(tensor.dtype)

        super()._apply(keeping_type, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.amax_cap is not None:
            destination[f"{prefix}amax_cap"] = torch.tensor(
                [self.amax_cap], dtype=torch.float32, device="cpu"
            )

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
        errors += wrong
        if wrong:
            return
        if any(prefix + name in state for name in self._buffers):
            cap = state.pop(f"{prefix}amax_cap", None)
            self.amax_cap = None if cap is None else float(cap)
        super()._load_from_state_dict(state, prefix, *rest)
