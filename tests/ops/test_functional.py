"""fp8gemm.functional follows torch.nn.functional."""

import inspect

import pytest
import torch
from cases import exact_case
from ops.test_grouped import Experts

from fp8gemm import functional
from fp8gemm._core.problem import Variant
from fp8gemm.functional import ScalingType, SwizzleType

VARIANTS = {
    "tensorwise": Variant.of(recipe="tensorwise"),
    "rowwise": Variant.of(),
    **{
        b: Variant.of(recipe="blockwise", blocks=b)
        for b in ("1x128-128x128", "1x128-1x128", "128x128-1x128")
    },
}


def torch_layout(variant, scale, block_rows):
    """Takes (row blocks, K blocks). The padding holds infinities, which must never be used."""
    if block_rows == 1:
        return scale.t().contiguous().t(), ScalingType.BlockWise1x128
    if block_rows == 128:
        padded = torch.nn.functional.pad(scale, (0, -scale.shape[1] % 4), value=torch.inf)
        return padded.t(), ScalingType.BlockWise128x128
    return scale, ScalingType.RowWise if variant.recipe == "rowwise" else ScalingType.TensorWise


def arguments(variant, device):
    case = exact_case(256, 384, 384, variant, device, bias=None)  # As many K blocks as N blocks.
    a = torch_layout(variant, case.scale_a, variant.block_rows[0])
    b = torch_layout(variant, case.scale_b.t(), variant.block_rows[1])
    return case, (case.a, case.b, *a, b[0] if variant.block_scaled else b[0].t(), b[1])


@pytest.mark.parametrize("name", ["scaled_mm", "scaled_grouped_mm"])
def test_the_signature_is_torchs(name):
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    ours, theirs = (described(getattr(m, name)) for m in (functional, torch.nn.functional))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("name", VARIANTS)
def test_every_recipe_eager_and_compiled(device, name):
    torch._dynamo.reset()
    case, given = arguments(VARIANTS[name], device)
    case.assert_gives(functional.scaled_mm(*given, swizzle_a=[SwizzleType.NO_SWIZZLE]))
    case.assert_gives(
        torch.compile(functional.scaled_mm, fullgraph=True, backend="aot_eager")(*given)
    )


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("name", VARIANTS)
def test_torch_reads_the_same_layouts(name):
    _, given = arguments(VARIANTS[name], "cuda")
    assert torch.equal(functional.scaled_mm(*given), torch.nn.functional.scaled_mm(*given))


@pytest.mark.parametrize("name", ["rowwise", "1x128-128x128"])
def test_groups(device, name):
    torch._dynamo.reset()
    experts = Experts([70, 0, 131], VARIANTS[name], device, n=384, k=384)
    case = experts.case
    scales = (case.scale_a[:, 0], ScalingType.RowWise, case.scale_b[:, 0], ScalingType.RowWise)
    if name != "rowwise":
        padded = torch.nn.functional.pad(case.scale_b, (0, 0, 0, 1), value=torch.inf)
        scales = (case.scale_a, ScalingType.BlockWise1x128, padded, ScalingType.BlockWise128x128)
    eager = functional.scaled_grouped_mm
    for multiply in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager")):
        experts.assert_gives(multiply(case.a, case.b, *scales, bias=case.bias, offs=experts.offs))


def test_a_layout_is_never_guessed():
    _, (a, b, scale_a, recipe_a, scale_b, recipe_b) = arguments(VARIANTS["rowwise"], "cpu")
    with pytest.raises(ValueError, match=r"scale_a has shape \(256, 1\).*takes \(256, 3\)"):
        functional.scaled_mm(a, b, scale_a, ScalingType.BlockWise1x128, scale_b, recipe_b)
    with pytest.raises(ValueError, match="swizzle_b"):
        functional.scaled_mm(
            a, b, scale_a, recipe_a, scale_b, recipe_b, None, SwizzleType.SWIZZLE_32_4_4
        )
    with pytest.raises(TypeError, match=r"scale_a has dtype torch\.float32"):
        functional.scaled_mm(a, b, scale_a, ScalingType.BlockWise1x32, scale_b, recipe_b)
