"""How a model's own class lays out a stack of experts, where kernels want another order."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Arrangement(NamedTuple):
    transposed: bool = False  # As (experts, K, N).
    interleaved: bool = False  # The gate's rows and the up projection's take turns.

    def to_kernels(self, tensor: Tensor) -> Tensor:
        """For the weights, or their bias."""
        tensor = tensor.mT if self.transposed and tensor.dim() == 3 else tensor
        return _swapped(tensor.unflatten(1, (-1, 2))) if self.interleaved else tensor

    def to_model(self, tensor: Tensor) -> Tensor:
        tensor = _swapped(tensor.unflatten(1, (2, -1))) if self.interleaved else tensor
        return tensor.mT if self.transposed and tensor.dim() == 3 else tensor


def _swapped(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(1, 2)
