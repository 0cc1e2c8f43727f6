"""Gradients that an op cannot give are an error, and never silently absent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def wants_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )


def refuse_second_order(what: str) -> None:
    """For a backward pass that is made of ops without gradients."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{what} has no second-order gradients, which create_graph=True asks for; "
            "leave the layers on that path wide"
        )


def as_constants(x: Tensor, *frozen: Tensor | None) -> Tensor:
    """`x`, with a backward pass that raises if quantised weights or their scales want a part."""
    if not wants_gradient(*frozen):
        return x
    zero: Tensor = WithoutGradient.apply("quantised weights", lambda: x.new_zeros(()), *frozen)
    return x + zero


class WithoutGradient(torch.autograd.Function):
    """Returns `call()`. It raises only once a backward pass really runs, also when compiled."""

    @staticmethod
    def forward(ctx: Any, what: str, call: Callable[[], Any], *inputs: Any) -> Any:
        ctx.what = what
        ctx.forms = [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in inputs]
        ctx.set_materialize_grads(False)
        return call()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = next((grad for grad in grads if grad is not None), None)
        missing = None if given is None else torch.ops.fp8gemm.missing_gradient(given, ctx.what)
        pairs = zip(ctx.forms, ctx.needs_input_grad[2:], strict=True)
        found = (
            missing.to(form[1]).expand(form[0]) if needed and missing is not None else None
            for form, needed in pairs
        )
        return None, None, *found


def _missing_gradient(_: Tensor, what: str) -> Tensor:
    raise RuntimeError(
        f"fp8gemm has no gradient for {what}. Detach those inputs, or use fp8gemm.linear for "
        "the tokens' gradient, or nn.convert(..., training=True) for the weights' too"
    )


# Library.impl costs a third of the host time of torch.library.custom_op.
LIBRARY = torch.library.Library("fp8gemm", "DEF")
LIBRARY.define("missing_gradient(Tensor grad, str what) -> Tensor")
LIBRARY.impl("missing_gradient", _missing_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fp8gemm::missing_gradient",
    lambda grad, _: grad.new_empty((), dtype=torch.float32),
    lib=LIBRARY,
)
