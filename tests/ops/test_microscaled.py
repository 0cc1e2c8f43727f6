"""Products of MX and NVFP4 operands."""

from dataclasses import replace

import pytest
import torch
from cases import ARCH, LAYOUTS, name_of, relative_error, shipped_configs
from dense_cases import dense_layer
from integrations.test_takeover import Counting
from microscaled_cases import (
    E2M1,
    FP4,
    MICRO_VARIANTS,
    MIXED,
    MXFP4,
    MXFP8,
    NVFP4,
    WEIGHT_ONLY,
    micro_case,
    packed,
    swizzled,
)

import fp8gemm
from fp8gemm import functional
from fp8gemm._core.dispatch import choose
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.problem import Problem
from fp8gemm._integrations.pytorch import OVERLOADS, contract
from fp8gemm._ops.matmul.calls import SCALED_MM
from fp8gemm._ops.matmul.check import check_product
from fp8gemm._ops.matmul.copies import for_whole_atoms
from fp8gemm.functional import ScalingType

pytestmark = pytest.mark.microscaled
each_format = pytest.mark.parametrize("variant", [*MICRO_VARIANTS, *MIXED], ids=name_of)


@each_format
def test_ragged_shapes_in_both_layouts(device, variant):
    for shape in ((998, 111, 512), (63, 128, 512), (2, 4, 64), (5, 300, 2), (130, 257, 330)):
        case = micro_case(*shape, variant, device)
        case.check()
        case.assert_gives(functional.scaled_mm(**case.spelt_out()))
        case.check_with_global_scales(swizzle=False)


@pytest.mark.parametrize("out_dtype", ["fp16", "fp32", "e4m3"])
def test_output_types_alpha_and_beta(device, out_dtype):
    case = micro_case(9, 200, 400, replace(MXFP8, out_dtype=out_dtype), device, bias=torch.float32)
    case.check()
    case.check_in_guarded_window(alpha=0.5, beta=0.25, offset=3)


@pytest.mark.parametrize("shape", [(0, 8, 32), (8, 0, 32), (8, 8, 0)])
@pytest.mark.parametrize("variant", [NVFP4, WEIGHT_ONLY[0]], ids=name_of)
def test_empty_sizes(device, variant, shape):
    micro_case(*shape, variant, device).check_with_global_scales()


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_any_strides(device, layout):
    def placed(tensor):
        return LAYOUTS[layout](tensor.view(torch.float8_e5m2)).view(tensor.dtype)

    case = micro_case(20, 140, 288, NVFP4, device)
    shifted = torch.cat([case.scale_b.view(torch.uint8)[:1], case.scale_b.view(torch.uint8)])
    spaced = case.scale_a.view(torch.uint8).repeat_interleave(2).view(case.scale_a.dtype)
    case.check()
    case.but(a=placed(case.a), b=placed(case.b)).check()
    case.but(scale_a=spaced[::2], scale_b=shifted.view(case.scale_b.dtype)[1:]).check()


@pytest.mark.parametrize("variant", [MXFP8, NVFP4], ids=name_of)
@pytest.mark.parametrize("side", "ab")
def test_one_side_with_a_constant_scale_or_none(device, variant, side):
    case = micro_case(33, 72, 160, variant, device)
    given = {**case.spelt_out(), f"swizzle_{side}": None}
    (case.left if side == "a" else case.right).scale = None
    constant = torch.tensor(0.75, device=device, dtype=torch.bfloat16)
    for scale, recipe, factor in ((None, None, 1.0), (constant, ScalingType.TensorWise, 0.75)):
        given |= {f"scale_{side}": scale, f"scale_recipe_{side}": recipe}
        case.assert_gives(functional.scaled_mm(**given), case.exact(factor))


@pytest.mark.parametrize("packing", ["mk", "kn", "mn"])
def test_fp4_packed_along_m_or_n(device, packing):
    def along_rows(own):
        codes = (own.values[..., None] == torch.tensor(E2M1, device=device)).int().argmax(-1)
        return packed(codes.t()).t()

    case = micro_case(64, 32, 64, MXFP4, device)
    given = case.spelt_out()
    if "m" in packing:
        given["mat_a"] = along_rows(case.left)
    if "n" in packing:
        given["mat_b"] = along_rows(case.right).t()
    case.assert_gives(functional.scaled_mm(**given, packed_a=packing[0], packed_b=packing[1]))


@pytest.mark.parametrize(
    "variant", [MXFP8, replace(MXFP8, b_dtype="e5m2"), MXFP4, NVFP4], ids=name_of
)
def test_every_value_with_every_scale(device, variant):
    """Each product is a single weight, so that all of them come out exactly, NaN included."""
    case = micro_case(
        32, 256 * 8, 32, replace(variant, a_dtype="bf16", out_dtype="fp32"), device, None
    )
    every = torch.arange(256, dtype=torch.uint8, device=device)
    own = case.right
    if own.data.dtype == FP4:
        codes = every[:32].repeat(256 * 8, 1) % 16
        own.data, own.values = packed(codes), torch.tensor(E2M1, device=device)[codes.long()]
    else:
        own.data = every.view(8, 32).repeat(256, 1).view(own.data.dtype)
        own.values = own.data.float()
    scales = every.repeat_interleave(8)[:, None].repeat(1, own.scale.shape[1])
    own.scale = scales.view(own.scale.dtype)
    result = case.but(
        a=torch.eye(32, device=device).bfloat16(), b=own.data.t(), scale_b=own.swizzled
    ).run()
    expected = own.exact.float().t()
    usual = expected.isfinite().all(dim=0) & ((expected.abs() >= 2**-126) | (expected == 0))
    assert torch.equal(result[usual], expected[usual])
    assert result[expected.isnan()].isnan().all() and not result[expected.isinf()].isfinite().any()


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4"])
def test_random_data_has_only_the_outputs_rounding(device, recipe):
    one = {"global_scale": torch.ones((), device=device)} if recipe == "nvfp4" else {}
    a, b = (fp8gemm.quantize(torch.randn(n, 4096, device=device), recipe, **one) for n in (70, 300))
    result = fp8gemm.scaled_mm(a[0], b[0].t(), a[1], b[1].t(), out_dtype=torch.bfloat16)
    exact = fp8gemm.dequantize(*a).double() @ fp8gemm.dequantize(*b).double().t()
    assert relative_error(result, exact) < 2e-3


@pytest.mark.parametrize("variant", WEIGHT_ONLY, ids=name_of)
def test_linear_eager_compiled_and_backward(device, variant):
    torch._dynamo.reset()
    case, factor = micro_case(6, 136, 352, variant, device), torch.tensor(1.5, device=device)
    x, weights = case.a.view(2, 3, -1).requires_grad_(), (case.right.data, case.scale_b)
    for linear in (
        fp8gemm.linear,
        torch.compile(fp8gemm.linear, fullgraph=True, backend="aot_eager"),
    ):
        result = linear(x, *weights, case.bias, global_scale=factor)
        case.assert_gives(result, case.exact(1.5).view(2, 3, -1))
        (grad,) = torch.autograd.grad(result.sum(), x)
        assert relative_error(grad[1, 2], 1.5 * case.right.exact.sum(0)) < 4e-3


@pytest.mark.parametrize("swizzle", [True, False])
def test_compiled(device, swizzle):
    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    case = micro_case(40, 136, 96, NVFP4, device)
    compiled = torch.compile(functional.scaled_mm, fullgraph=True, backend=backend)
    case.check_with_global_scales(compiled, swizzle=swizzle)
    inferring = torch.compile(fp8gemm.scaled_mm, fullgraph=True, backend=backend)
    case.assert_gives(inferring(*case.arguments, None, case.out_dtype))


def test_opcheck(device):
    case, factor = micro_case(8, 16, 64, NVFP4, device), torch.ones(1, device=device)
    arguments = (*case.arguments, factor, factor, case.out_dtype)
    checks = ("test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.fp8gemm.microscaled_mm, arguments, test_utils=checks)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda c: {"scale_a": c.left.scale}, ValueError, "scale_a has 160 elements; swizzled"),
        (lambda c: {"scale_b": c.scale_b.view(128, -1).t()}, ValueError, "scale_b is swizzled"),
        (
            lambda c: {"scale_a": c.scale_a.view(torch.float8_e8m0fnu)},
            TypeError,
            "scale_a has dtype",
        ),
        (lambda c: {"scale_b": torch.ones(())}, TypeError, "scale_b has dtype torch.float32"),
        (lambda c: {"a": c.a.view(torch.float8_e4m3fn)}, TypeError, "input has dtype"),
        (lambda c: {"a": c.a[:, :56]}, ValueError, "has K = 112 and mat2"),
        (lambda c: {"out_dtype": None}, ValueError, "out_dtype is needed"),
        (lambda c: {"out_dtype": FP4}, TypeError, "out_dtype is torch.float4"),
    ],
)
def test_bad_arguments_are_named(spoil, error, message):
    case = micro_case(20, 24, 128)
    with pytest.raises(error, match=message):
        case.but(**spoil(case)).run()


def test_a_layout_is_never_guessed():
    case = micro_case(128, 128, 128, WEIGHT_ONLY[0])
    with pytest.raises(ValueError, match=r"scale_b has shape \(512,\).*unless swizzle_b"):
        functional.scaled_mm(**{**case.spelt_out(), "swizzle_b": None})
    with pytest.raises(ValueError, match=r"weight_scale has shape \(128, 4\).*swizzle_scales"):
        fp8gemm.linear(case.a, case.right.data, case.right.scale)
    with pytest.raises(TypeError, match=r"x has dtype torch\.float32"):
        fp8gemm.linear(case.a.float(), case.right.data, case.scale_b)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_every_architecture_takes_fp4_weights_in_a_layer(recipe):
    for tokens in (3, 100):
        dense_layer((tokens,), recipe, "cuda").check()


def test_ada_refuses_quantised_tokens():
    with pytest.raises(RuntimeError, match="sm89 has no nvfp4 kernels"):
        fp8gemm.explain(16, 256, 256, "nvfp4", "sm89")


@each_format
@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_every_other_architecture_has_a_kernel(arch, variant):
    for m in (1, 100, 5000):
        config = choose(
            Problem(m, 4096, 4096, variant), Target(ARCHITECTURES[arch], "", 132)
        ).config
        native = arch != "sm90" and variant.a_dtype != "bf16"
        if (m, config.family) != (1, "gemv"):
            assert config.family == ("collective" if native else "dequantizing")


@pytest.mark.parametrize("variant", [NVFP4, *MIXED], ids=name_of)
def test_blackwell_gets_whole_atoms_without_nan(variant):
    def needed(tensors):
        return for_whole_atoms(check_product(*tensors[:5], out_dtype=torch.bfloat16))

    case = micro_case(128, 256, 160, variant)
    given = SCALED_MM.Inputs(*case.arguments)
    ready = given._replace(**{name: f(getattr(given, name)) for name, f in needed(given).items()})
    assert not needed(ready) and not ready.scale_b.float().isnan().any()
    case.assert_gives(fp8gemm.scaled_mm(*ready[:5], out_dtype=case.out_dtype))


def test_only_torchs_forms_are_taken_over():
    def accepted(case, **options):
        given = case.spelt_out(**options)
        sides = [
            given[f"{name}_{side}"]
            if name == "scale"
            else [int(e.value) for e in given[f"{name}_{side}"]]
            for side in "ab"
            for name in ("scale", "scale_recipe", "swizzle")
        ]
        call = OVERLOADS["_scaled_mm_v2"](case.a, case.b, *sides, case.bias, case.out_dtype)
        return call is not None and contract.accepts_microscaled(call[0], *call[1][1:])

    ones = (torch.ones(1),) * 2
    assert all(accepted(micro_case(8, 32, 64, variant)) for variant in (MXFP8, MXFP4, NVFP4))
    assert accepted(micro_case(8, 32, 64), global_scales=ones)
    assert not accepted(micro_case(8, 32, 64, MXFP4), global_scales=ones)
    assert not accepted(micro_case(8, 32, 64), swizzle=False)
    assert not accepted(micro_case(8, 32, 64, MIXED[0])) and not accepted(micro_case(8, 24, 64))


@pytest.mark.gpu
@pytest.mark.sm90
def test_install_serves_what_torch_refuses_on_hopper():
    cases = [micro_case(40, 144, 256, variant, "cuda") for variant in (MXFP8, NVFP4, MXFP4)]
    with Counting() as calls:
        for case in cases:
            case.assert_gives(torch.nn.functional.scaled_mm(**case.spelt_out()))
        for case in cases[:2]:
            case.assert_gives(torch._scaled_mm(*case.arguments, None, case.out_dtype))
        cases[1].check_with_global_scales(torch.nn.functional.scaled_mm)
    assert (calls.served, calls.handed_back) == (6, {})


def configs_by_kernel():
    kernels = {}
    for variant in MICRO_VARIANTS:
        for config in shipped_configs(variant):
            kernels.setdefault(Kernel.serving(ARCH, variant, config), []).append(config)
    return kernels


KERNELS = configs_by_kernel()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_every_configuration(kernel, usable_sms):
    few_rows, odd_tiles = (
        micro_case(*shape, kernel.variant, "cuda") for shape in ((3, 328, 400), (301, 1096, 1170))
    )
    for config in KERNELS[kernel]:
        few_rows.check(config=config)
        odd_tiles.check_in_guarded_window(alpha=0.5, beta=0.25, config=config)
    usable_sms(8)
    for config in KERNELS[kernel]:
        odd_tiles.check(config=config)
    for cluster in ((2, 1), (1, 2), (2, 2)):
        if not ARCH.why_illegal(config := replace(kernel.config, cluster=cluster), kernel.variant):
            odd_tiles.check(config=config)


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("variant", WEIGHT_ONLY, ids=name_of)
@pytest.mark.parametrize("shape", [(1, 1, 2), (7, 4500, 128), (16, 131, 5410), (19, 9000, 1154)])
def test_every_streaming_tile(variant, shape):
    case = micro_case(*shape, variant, "cuda")
    configs = [config for config in ARCH.search_space(variant) if config.family == "gemv"]
    assert configs
    for config in configs:
        case.check_in_guarded_window(alpha=0.5, beta=0.25, offset=3, config=config)


@pytest.mark.gpu
@pytest.mark.sm90
@pytest.mark.parametrize("out_dtype", ["bf16", "fp32", "e4m3"])
def test_streaming_takes_other_outputs_and_global_scales(table_file, out_dtype):
    rule = '[[rule]]\nconfig = { tile = [32, 8], family = "gemv", transposed = true }'
    fp8gemm.load_table(table_file(rule))
    case = micro_case(3, 300, 640, replace(WEIGHT_ONLY[1], out_dtype=out_dtype), "cuda", torch.half)
    case.check_with_global_scales()
    if out_dtype == "e4m3":
        case.assert_gives(case.run(torch.tensor(0.25, device="cuda")), case.exact() / 4)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", WEIGHT_ONLY, ids=name_of)
def test_a_few_tokens_take_one_launch_and_no_workspace(variant):
    for m in (1, 16, 32):
        case = micro_case(m, 2112, 1024, variant, "cuda")
        fp8gemm.linear(case.a, case.right.data, case.scale_b)
        torch.cuda.reset_peak_memory_stats()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            result = fp8gemm.linear(case.a, case.right.data, case.scale_b)
            torch.cuda.synchronize()
        assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 1
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        del result


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [NVFP4, WEIGHT_ONLY[0]], ids=name_of)
def test_a_row_does_not_depend_on_its_batch(variant):
    x, w = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (300, 512))
    factor = torch.ones(1, device="cuda") if variant.recipe == "nvfp4" else None
    weight, scale = fp8gemm.quantize(w, variant.recipe, global_scale=factor)

    def last_row(batch):
        if variant.a_dtype == "bf16":
            return fp8gemm.linear(x[-batch:], weight, scale)[-1]
        a, scale_a = fp8gemm.quantize(x[-batch:], variant.recipe, global_scale=factor)
        return fp8gemm.scaled_mm(a, weight.t(), scale_a, scale, out_dtype=torch.bfloat16)[-1]

    with fp8gemm.batch_invariant():
        first, *others = map(last_row, (1, 31, 33, 300))
    assert all(torch.equal(first, other) for other in others)


def test_the_swizzle_helpers():
    for shape in ((1, 1), (128, 4), (130, 7), (0, 3)):
        plain = torch.randint(1, 255, shape, dtype=torch.uint8)
        expected = swizzled(plain)
        assert torch.equal(fp8gemm.swizzle_scales(plain), expected.where(expected != 255, 0))
        assert torch.equal(fp8gemm.unswizzle_scales(expected, *shape), plain)
    with pytest.raises(TypeError, match=r"scale has dtype torch\.float32"):
        fp8gemm.swizzle_scales(torch.ones(2, 2))


@pytest.mark.parametrize("variant", WEIGHT_ONLY, ids=name_of)
def test_weights_with_a_group_axis(device, variant):
    sizes = [5, 0, 150, 1]
    cases = [micro_case(size, 264, 416, variant, device) for size in sizes]

    def stacked(tensors):
        return torch.stack([t.view(torch.uint8) for t in tensors]).view(tensors[0].dtype)

    tokens, ends = torch.cat([case.a for case in cases]), torch.tensor(sizes).cumsum(0).int()
    weights, scales = stacked([c.b.t() for c in cases]).mT, stacked([c.scale_b for c in cases])
    rest = (cases[0].scale_a, scales, ends.to(device), torch.stack([case.bias for case in cases]))
    grouped = replace(variant, grouping="m")
    for config in (None, *shipped_configs(grouped) * (device == "cuda")):
        result = fp8gemm.scaled_grouped_mm(tokens, weights, *rest, config=config)
        cases[0].assert_gives(result, torch.cat([case.exact() for case in cases]))
    with pytest.raises(ValueError, match=r"scale_b has shape \(3, \d+\); swizzled group by group"):
        fp8gemm.scaled_grouped_mm(tokens, weights, rest[0], scales[1:], rest[2])
