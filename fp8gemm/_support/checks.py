"""The checks that all kinds of call share."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from .layout import Array


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype] | None = None,
    beside: tuple[str, Tensor] | None = None,
) -> None:
    """`beside` is another argument, whose device it has to share."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    # Dynamo takes only dense tensors, and forbids asking for the layout in a backward pass.
    if not torch.compiler.is_dynamo_compiling():
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; it must be a dense tensor")
        if tensor.is_nested:
            raise TypeError(f"{name} is nested; it must be a dense tensor")
    if dtypes is not None and tensor.dtype not in dtypes:
        check_elements(name, tensor, dtypes)
    if beside is not None and tensor.device != beside[1].device:
        raise ValueError(f"{name} is on {tensor.device}, but {beside[0]} is on {beside[1].device}")


def check_elements(name: str, array: Array, dtypes: Collection[torch.dtype]) -> None:
    if array.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {array.dtype}; use {' or '.join(map(str, dtypes))}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} is {dtype!r}; use {' or '.join(map(str, dtypes))}")


def check_rank(name: str, array: Array, ranks: tuple[int, ...], form: str) -> None:
    if len(array.shape) not in ranks:
        raise ValueError(f"{name} has shape {tuple(array.shape)}; it must be {form}")


def check_single(name: str, array: Array | None) -> None:
    if array is not None and array.numel() != 1:
        raise ValueError(f"{name} has {array.numel()} elements; it takes one")
