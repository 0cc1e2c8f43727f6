"""The norm on its own."""

import random

import pytest
import torch
from cases import relative_error
from dense_cases import norm_is_right, normalised

import fp8gemm


def test_random_norms(anywhere):
    assert [seed for seed in range(60) if not norm_is_right(random.Random(seed), anywhere)] == []


@pytest.mark.parametrize("width", [16384, 16400])
def test_the_longest_rows_and_a_mean_far_from_zero(anywhere, width):
    x, norm = torch.randn(3, width, device=anywhere) + 1000, fp8gemm.Norm(kind="layer")
    assert relative_error(fp8gemm.normalize(x, norm)[0], normalised(x.double(), norm)) < 1e-3


@pytest.mark.parametrize("width", [8, 40, 64, 128, 136, 256, 600])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_heads_are_read_where_a_joined_product_left_them(anywhere, width, kind):
    joined = torch.randn(3, 37, 7, width, device=anywhere).bfloat16()
    norm = fp8gemm.Norm(torch.randn(width, device=anywhere), kind=kind)
    for x in (joined[:, :, 2:], joined[:, 1:, 2:], joined[..., 1:4, :].transpose(1, 2)):
        assert relative_error(fp8gemm.normalize(x, norm)[0], normalised(x.double(), norm)) < 3e-3


def test_gradients_and_compiling(device):
    torch._dynamo.reset()
    x, residual, weight = inputs = [
        torch.randn(s, device=device) for s in ((2, 5, 48),) * 2 + (48,)
    ]
    norm = fp8gemm.Norm(weight, weight_offset=1.0)
    compiled = torch.compile(fp8gemm.normalize, fullgraph=True, backend="aot_eager")
    expected = normalised(x.double() + residual, norm)
    assert relative_error(compiled(x, norm, residual=residual)[0], expected) < 1e-6
    for tensor in inputs:
        tensor.requires_grad_()
    results = compiled(x, norm, residual=residual)[0], normalised(x.double() + residual, norm)
    found, wanted = (torch.autograd.grad(y.sin().sum(), inputs) for y in results)
    assert max(relative_error(a, b.double()) for a, b in zip(found, wanted, strict=True)) < 1e-5


@pytest.mark.parametrize(
    ("norm", "options", "message"),
    [
        (fp8gemm.Norm(kind="batch"), {}, "norm_kind is 'batch'"),
        (fp8gemm.Norm(bias=torch.ones(1, 8)), {}, r"norm_bias has shape \(1, 8\)"),
        (fp8gemm.Norm(scale=torch.ones(3, 8)), {}, r"norm_scale has shape \(3, 8\); use a row"),
        (fp8gemm.Norm(weight_offset=1.0), {}, "only with a weight"),
        (fp8gemm.Norm(), {"granularity": "128x128"}, "granularity is '128x128'"),
        (fp8gemm.Norm(), {"residual": torch.ones(8)}, r"residual has shape \(8,\)"),
    ],
)
def test_bad_arguments_are_named(norm, options, message):
    with pytest.raises(ValueError, match=message):
        fp8gemm.normalize(torch.ones(2, 3, 8), norm, **options)
