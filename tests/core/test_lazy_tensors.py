"""Tensors whose memory is not their value give their logical result, on every path."""

import pytest
import torch
from cases import ACCURATE, BLOCKWISE, exact_case, name_of

import fp8gemm


def negated(tensor):
    """The same values, with the opposite ones in memory."""
    return (-tensor)._neg_view()


class Tagged(torch.Tensor):
    pass


def through_the_operator(case, **options):
    return torch.ops.fp8gemm.scaled_mm(*case.arguments, None, case.out_dtype, **options)


@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE], ids=name_of)
@pytest.mark.parametrize("name", ["scale_a", "scale_b", "bias"])
@pytest.mark.parametrize("kind", [negated, lambda t: t.as_subclass(Tagged), torch.nn.Parameter])
def test_scales_and_bias(device, variant, name, kind):
    case = exact_case(20, 264, 272, variant, device)
    case.check()  # Its plan must not serve the other.
    lazy = case.but(**{name: kind(getattr(case, name))})
    with torch.no_grad():
        for result in (lazy.run(), through_the_operator(lazy)):
            case.assert_gives(result.as_subclass(torch.Tensor))


def test_a_lazy_zero(device):
    case = exact_case(20, 264, 272, device=device)
    case.check()
    zeros = torch._efficientzerotensor(264, dtype=case.bias.dtype, device=device)
    case.but(bias=None).assert_gives(case.but(bias=zeros).run())


def test_a_negated_out(device):
    case = exact_case(20, 264, 272, device=device)
    for write in (
        lambda out: case.run(out=out, beta=2),
        lambda out: torch.ops.fp8gemm.scaled_mm_into(out, *case.arguments, beta=2),
    ):
        write(torch.ones(20, 264, dtype=case.out_dtype, device=device))
        write(out := negated(torch.ones(20, 264, dtype=case.out_dtype, device=device)))
        case.assert_gives(out.resolve_neg(), case.exact() + 2)


def test_quantisers_and_layers(device):
    x = torch.complex(*torch.randn(2, 9, 256, device=device)).conj().imag
    weights, scale = fp8gemm.quantize(x, "rowwise"), torch.full((1,), 0.01, device=device)
    assert x.is_neg()
    for call in (
        lambda x, _: fp8gemm.dequantize(*fp8gemm.quantize(x, "1x128")),
        lambda x, scale: fp8gemm.quantize(x, "tensorwise", scale=scale)[0].float(),
        lambda x, scale: fp8gemm.linear(x, *weights, input_scale=scale),
    ):
        assert torch.equal(call(x, negated(scale)), call(x.resolve_neg(), scale))


def test_a_nested_tensor_is_refused(device):
    with pytest.warns(UserWarning):
        nested = torch.nested.nested_tensor([torch.ones(16), torch.ones(32)], device=device)
    with pytest.raises(TypeError, match="x is nested"):
        fp8gemm.quantize(nested, "rowwise")
