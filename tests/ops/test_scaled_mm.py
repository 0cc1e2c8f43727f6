"""What a call means. Every test runs on the CPU path and, where there is one, on the GPU."""

import itertools
from dataclasses import replace

import pytest
import torch
from cases import (
    ACCURATE,
    BLOCKWISE,
    FAST,
    LAYOUTS,
    MAIN_VARIANTS,
    RARE_TYPES,
    bits,
    exact_case,
    name_of,
    quarters,
    random_case,
    relative_error,
)

import fp8gemm
from fp8gemm._core.problem import BLOCK_ROWS, Variant

each_recipe = pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)


@each_recipe
@pytest.mark.parametrize(
    "shape",
    [
        *((1, 1, 1), (1, 576, 256), (2, 2112, 384), (3, 2, 100), (5, 576, 128), (33, 2112, 640)),
        *((130, 257, 129), (256, 256, 640), (4097, 576, 272), (64, 64, 4096), (1000, 1500, 1040)),
    ],
    ids=name_of,
)
def test_any_shape(device, variant, shape):
    case = exact_case(*shape, variant, device)
    case.check()
    case.check_in_guarded_window(alpha=0.5)
    case.check_in_guarded_window(beta=-0.25, offset=3)


@pytest.mark.parametrize("blocks", BLOCK_ROWS)
@pytest.mark.parametrize("shape", [(7, 300, 400), (300, 520, 400), (1, 130, 128)], ids=name_of)
def test_every_block_recipe(device, blocks, shape):
    exact_case(*shape, Variant.of(recipe="blockwise", blocks=blocks), device).check()


@pytest.mark.parametrize(
    "types",
    RARE_TYPES,
    ids=lambda types: "_".join(f"{name}={word}" for name, word in types.items()),
)
@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE], ids=name_of)
@pytest.mark.parametrize("m", [9, 1100])
def test_types(device, variant, types, m):
    case = exact_case(m, 1296, 272, replace(variant, **types), device)
    case.check()
    case.check_in_guarded_window(alpha=2, beta=1, offset=1)


@pytest.mark.parametrize("bias", [None, torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_bias_of_any_type_and_stride(device, bias):
    case = exact_case(20, 136, 256, device=device, bias=bias)
    case.check()
    if bias is not None:
        case.but(bias=case.bias.repeat_interleave(3)[::3]).check()
        case.assert_gives(case.but(bias=case.bias[None]).run())


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_scales(device, variant, dtype):
    case = exact_case(20, 264, 256, variant, device)
    case.but(scale_a=case.scale_a.to(dtype), scale_b=case.scale_b.to(dtype)).check()


def test_forms_of_a_scalar_scale_mean_the_same(device):
    case = exact_case(17, 48, 256, device=device)
    value = torch.tensor(0.75, device=device)
    scalars = [value, value.view(1), value.view(1, 1)]
    for scale_a, scale_b in itertools.product([*scalars, case.scale_a], [*scalars, case.scale_b]):
        case.but(scale_a=scale_a, scale_b=scale_b).check()
    case.assert_gives(case.but(scale_a=case.scale_a[:, 0], scale_b=case.scale_b[0]).run())


def test_block_scales_pair_with_coarser_ones(device):
    case = exact_case(140, 264, 384, BLOCKWISE, device)
    for shape in ((), (140, 1), (1, 3)):
        case.but(scale_a=quarters(*shape or (1,), device=device)).check()
    for shape in ((1, 1), (1, 264), (3, 1)):
        case.but(scale_b=quarters(*shape, device=device)).check()


@each_recipe
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_never_change_the_bits(device, variant, layout):
    case = exact_case(256, 256, 640, variant, device)
    for name in ("a", "b", "scale_a", "scale_b"):
        case.assert_gives(case.but(**{name: LAYOUTS[layout](getattr(case, name))}).run())
    old = quarters(256, 256, device=device).bfloat16()
    out = LAYOUTS[layout](old.clone())
    case.assert_gives(case.run(out=out, beta=2), case.exact() + 2 * old.double())


@pytest.mark.parametrize("pitch", [5, 8])
def test_block_scales_in_any_pitch_are_used_exactly(device, pitch):
    case = exact_case(256, 256, 640, replace(BLOCKWISE, out_dtype="fp32"), device, bias=None)
    padded = torch.full((2, pitch), torch.nan, device=device)
    case = case.but(scale_b=padded[:, :5].copy_(0.0137 * case.scale_b.t()).t())
    assert relative_error(case.run(), case.exact(), dim=1) < 1e-6


def test_expanded_operands_and_scales(device):
    case = exact_case(40, 72, 256, device=device)
    case.but(a=case.a[:1].expand(40, 256), scale_b=case.scale_b[:, :1].expand(1, 72)).check()


@each_recipe
@pytest.mark.parametrize("shape", [(0, 32, 64), (8, 0, 64), (8, 32, 0)], ids=name_of)
def test_empty_products(device, variant, shape):
    case = exact_case(*shape, variant, device)
    case = case.but(scale_a=case.scale_a * torch.inf)
    expected = case.bias.double().expand(shape[:2])
    case.assert_gives(case.run(), expected)
    out = torch.full(shape[:2], torch.nan, dtype=torch.bfloat16, device=device)
    case.assert_gives(case.run(out=out), expected)


def test_fp8_output_is_the_default_and_is_scaled_before_it_saturates(device):
    case = exact_case(24, 144, 512, replace(ACCURATE, out_dtype="e4m3"), device)
    case = case.but(scale_a=case.scale_a * 16)
    assert case.exact().abs().max() > 4 * 448
    case.assert_gives(fp8gemm.scaled_mm(*case.arguments))
    for factor in (1.0, 0.25):
        case.assert_gives(case.run(torch.tensor(factor, device=device)), case.exact() * factor)


def test_scale_result_leaves_wide_outputs_alone(device):
    case = exact_case(24, 144, 128, device=device)
    case.assert_gives(case.run(torch.tensor([0.25], device=device)))


def test_an_empty_out_is_resized_and_sets_the_type(device):
    case = exact_case(24, 144, 128, device=device)
    for _ in range(2):
        out = torch.empty(0, dtype=torch.bfloat16, device=device)
        assert fp8gemm.scaled_mm(*case.arguments, out=out) is out
        case.assert_gives(out)


def test_writing_to_out_invalidates_saved_tensors(device):
    out = torch.zeros(8, 16, dtype=torch.bfloat16, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    exact_case(8, 16, 32, device=device).run(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_recipe
def test_nan_stays_in_its_row(device, variant):
    case = exact_case(12, 136, 256, variant, device)
    case.a.view(torch.uint8)[5, 200] = 0x7F
    assert case.run().isnan().all(dim=1).tolist() == [row == 5 for row in range(12)]
    assert case.run().isnan().sum() == 136


@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE], ids=name_of)
@pytest.mark.parametrize("k", [512, 4096, 32768])
def test_accurate_error_on_normal_data(device, variant, k):
    case = random_case(48, 2048, k, variant, device)
    assert relative_error(case.run(), case.exact(), dim=1) < 2e-3


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize(("k", "bound"), [(4096, 2.25e-3), (32768, 5.05e-3)])
def test_fast_error_on_normal_data(k, bound):
    """Only tensor cores have such sums, so the CPU path has nothing to show here."""
    case = random_case(512, 512, k, FAST, "cuda")
    errors = [relative_error(c.run(), case.exact()) for c in (case.but(fast=False), case)]
    assert errors[0] < errors[1] < bound


@pytest.mark.parametrize("k", [512, 8192, 65536])
def test_accurate_error_on_positive_data_does_not_grow(device, k):
    case = random_case(32, 256, k, replace(ACCURATE, out_dtype="fp32"), device)
    case = case.but(
        a=case.a.float().abs().to(case.a.dtype), b=case.b.float().abs().to(case.b.dtype)
    )
    assert relative_error(case.run(), case.exact()) < 1.5e-3


@each_recipe
@pytest.mark.parametrize("shape", [(5, 200, 272), (300, 520, 400), (130, 33, 100)], ids=name_of)
def test_batches(device, variant, shape):
    case = exact_case(*shape, variant, device, batch=(3,))
    case.check()
    case.check_in_guarded_window(beta=0.5)
    case.but(a=case.a[0], scale_a=case.scale_a[0]).check()
    case.but(b=case.b[:1], scale_b=case.scale_b[:1], bias=case.bias[0]).check()
    case.but(b=case.b[:1].expand(3, -1, -1)).check()


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
def test_agrees_with_torch(fast):
    case = exact_case(64, 256, 512, device="cuda").but(fast=fast)
    theirs = torch._scaled_mm(*case.arguments, None, torch.bfloat16, fast)
    assert torch.equal(bits(case.run()), bits(theirs))
