"""Grouped and masked products, against one dense FP64 product per group."""

import itertools
from dataclasses import replace

import pytest
import torch
from cases import (
    ACCURATE,
    ARCH,
    BLOCKWISE,
    FAST,
    MAIN_VARIANTS,
    bits,
    exact_case,
    name_of,
    shipped_configs,
)
from microscaled_cases import MIXED, MXFP8, NVFP4, WEIGHT_ONLY, micro_case

import fp8gemm
from fp8gemm._core.problem import Variant

each_recipe = pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
SIZES = {
    "uneven": [5, 0, 300, 1, 0, 0, 130, 64],
    "one huge": [0, 0, 2900, 0],
    "odd tile counts": [384, 128],
    "all empty": [0, 0],
    "256 groups": [(7 * group) % 11 for group in range(256)],
}


def offsets(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def spans(sizes):
    return enumerate(
        itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
    )


def configs(variant, grouping, device):
    """The tables' choice, and on a GPU all that they could have chosen."""
    return [None, *(shipped_configs(replace(variant, grouping=grouping)) * (device == "cuda"))]


class Experts:
    """Rows of A, divided among a batch of weights."""

    def __init__(self, sizes, variant, device, n=264, k=400):
        self.sizes = sizes
        weights = exact_case(1, n, k, variant, device, batch=(len(sizes),))
        rows = exact_case(sum(sizes) + 3, 1, k, variant, device)
        self.case = weights.but(a=rows.a, scale_a=rows.scale_a)
        self.offs = offsets(sizes, device)

    def run(self, **options):
        *operands, bias = self.case.arguments
        return fp8gemm.scaled_grouped_mm(
            *operands, self.offs, bias, use_fast_accum=self.case.fast, **options
        )

    def assert_gives(self, result):
        case = self.case
        assert result.shape == (case.a.shape[0], case.b.shape[2])
        parts = [
            case.but(
                a=case.a[rows], scale_a=case.scale_a[rows],
                b=case.b[group], scale_b=case.scale_b[group], bias=case.bias[group],
            ).exact()
            for group, rows in spans(self.sizes)
        ]  # fmt: skip
        case.assert_gives(result[: sum(self.sizes)], torch.cat(parts))


@each_recipe
@pytest.mark.parametrize("sizes", SIZES)
def test_groups_along_m(device, variant, sizes):
    experts = Experts(SIZES[sizes], variant, device)
    experts.assert_gives(experts.run())


@pytest.mark.gpu
@each_recipe
def test_every_grouped_configuration(variant, usable_sms):
    configs = shipped_configs(replace(variant, grouping="m"))
    assert configs
    for sms, sizes in (
        (132, "uneven"),
        (8, "odd tile counts"),
        (132, "one huge"),
        (20, "256 groups"),
    ):
        usable_sms(min(sms, torch.cuda.get_device_properties(0).multi_processor_count))
        experts = Experts(SIZES[sizes], variant, "cuda", n=648)
        for config in configs:
            experts.assert_gives(experts.run(config=config))
        swizzle = 4 if configs[0].family == "collective" else 3  # CUTLASS takes powers of two.
        experts.assert_gives(experts.run(config=replace(configs[0], swizzle=swizzle)))
        changes = ({"cluster": (2, 1)}, {"cluster": (1, 2), "swizzle": 3}, {"split_k": 2})
        for change in changes if ARCH.name == "sm90" else ():
            experts.assert_gives(experts.run(config={"tile": (128, 128), **change}))


@pytest.mark.gpu
@pytest.mark.sm90
@each_recipe
@pytest.mark.parametrize("transposed", [False, True])
def test_collectives_get_their_groups_from_the_device(variant, transposed):
    """Blackwell's run the same code for that."""
    tile = (128, 32 if transposed else 128)
    config = {"family": "collective", "tile": tile, "transposed": transposed}
    for sizes in SIZES.values():
        experts = Experts(sizes, variant, "cuda")
        experts.assert_gives(experts.run(config=config))
    experts = with_bad_offsets(variant, "cuda")
    experts.assert_gives(experts.run(config=config))
    check_masked(variant, "cuda", config)


@pytest.mark.microscaled
@pytest.mark.parametrize("variant", [MXFP8, NVFP4, MIXED[0], WEIGHT_ONLY[0]], ids=name_of)
@pytest.mark.parametrize("k", [256, 416])
def test_microscaled_groups(device, variant, k):
    sizes = [100, 0, 131, 1, 300]
    tokens = micro_case(sum(sizes), 1, k, variant, device)
    cases = [micro_case(1, 264, k, variant, device).but(left=tokens.left) for _ in sizes]
    weights, scales, bias = (
        torch.stack([bits(t) for t in each]).view(each[0].dtype)
        for each in zip(*((c.b.t(), c.scale_b, c.bias) for c in cases), strict=True)
    )
    expected = torch.cat([cases[group].exact()[rows] for group, rows in spans(sizes)])
    arguments = [tokens.a, weights.mT, tokens.scale_a, scales, offsets(sizes, device), bias]
    for config in configs(variant, "m", device):
        tokens.assert_gives(fp8gemm.scaled_grouped_mm(*arguments, config=config), expected)
    if variant.a_dtype != "bf16":  # As torch has them, they would mean something else.
        arguments[2] = tokens.scale_a.view(640, -1)
        with pytest.raises(ValueError, match="swizzled and flat"):
            fp8gemm.scaled_grouped_mm(*arguments)


@pytest.mark.parametrize(
    "variant", [FAST, Variant.of(recipe="blockwise", blocks="1x128-1x128")], ids=name_of
)
def test_groups_along_n(device, variant):
    sizes = [8, 0, 200, 3, 141]
    rows = exact_case(70, 1, 400, variant, device, batch=(5,))
    case = exact_case(1, sum(sizes), 400, variant, device).but(a=rows.a, scale_a=rows.scale_a)
    arguments = (*case.arguments[:4], offsets(sizes, device), case.bias, None, None, case.fast)
    for config in configs(variant, "n", device):
        result = fp8gemm.scaled_grouped_mm(*arguments, config=config)
        for group, columns in spans(sizes):
            case.assert_gives(result[:, columns], case.exact()[group, :, columns])


@pytest.mark.parametrize("sizes", [[16, 0, 272, 48, 128], [464, 0]], ids=name_of)
def test_rowwise_groups_along_k(device, sizes):
    case = exact_case(150, 264, sum(sizes), device=device, batch=(len(sizes),), bias=None)
    case = case.but(a=case.a[0], b=case.b[0])
    case.a.view(torch.uint8)[3, sizes[0] % 464] = 0x7F  # NaN, which must stay in its own group.
    scales = case.scale_a.flatten(), case.scale_b.flatten()
    exact = [case.but(a=case.a[:, k], b=case.b[k]).exact()[group] for group, k in spans(sizes)]
    expected, offs = case.rounded(torch.stack(exact)), offsets(sizes, device)
    for config in configs(ACCURATE, "k", device):
        result = fp8gemm.scaled_grouped_mm(case.a, case.b, *scales, offs, config=config)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_blockwise_groups_along_k(device):
    sizes = [128, 0, 384, 144, 0]
    variant, offs = replace(BLOCKWISE, blocks="1x128-1x128"), offsets(sizes, device)
    case = exact_case(150, 264, sum(sizes), variant, device, None)
    owner = torch.bucketize(torch.arange(sum(sizes), device=device), offs, right=True)
    expected = torch.stack([case.but(a=case.a.float() * (owner == g)).exact() for g in range(5)])
    for config in configs(variant, "k", device):
        result = fp8gemm.scaled_grouped_mm(*case.arguments[:4], offs, config=config)
        case.assert_gives(result, expected)


@pytest.mark.parametrize("blocks", ["1x128-128x128", "1x128-1x128"])
def test_a_group_along_k_meets_only_its_own_scales(device, blocks):
    variant, offs = replace(BLOCKWISE, blocks=blocks), offsets([0, 128, 0, 128, 0], device)
    case = exact_case(150, 264, 384, variant, device, None)
    second = case.but(a=case.a.float() * (torch.arange(384, device=device) // 128 == 1)).exact()
    case.scale_a[:, ::2] = case.scale_b[::2] = torch.nan
    for config in configs(variant, "k", device):
        result = fp8gemm.scaled_grouped_mm(*case.arguments[:4], offs, config=config)
        case.assert_gives(result[3], second)
        assert result[1].isnan().all() and not result[::2].any()


@pytest.mark.parametrize(
    ("variant", "ends"), [(ACCURATE, [24, 64, 96]), (BLOCKWISE, [64, 256, 384])]
)
def test_a_group_that_ends_between_two_steps_of_k_is_never_rounded(device, variant, ends):
    case = exact_case(150, 264, ends[-1], variant, device, None)
    offs = torch.tensor(ends, dtype=torch.int32, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"offs has {ends[0]}; groups along K end on"):
            fp8gemm.scaled_grouped_mm(*case.arguments[:4], offs)
        return
    last = case.but(a=case.a.float() * (torch.arange(ends[-1], device=device) >= ends[1])).exact()
    for config in configs(variant, "k", device):
        result = fp8gemm.scaled_grouped_mm(*case.arguments[:4], offs, config=config)
        assert result[:2].isnan().all()
        case.assert_gives(result[2], last)


def test_torchs_scale_shapes(device):
    experts = Experts([3, 20], FAST, device, n=32, k=64)
    case = experts.case
    short = case.scale_a.squeeze(-1), case.scale_b.squeeze(-2)
    experts.assert_gives(
        fp8gemm.scaled_grouped_mm(case.a, case.b, *short, experts.offs, case.bias, None, None, True)
    )
    case = exact_case(20, 32, 64, device=device, batch=(3,), bias=None)
    case.assert_gives(
        fp8gemm.scaled_grouped_mm(case.a, case.b, case.scale_a[..., 0], case.scale_b[:, 0])
    )


def with_bad_offsets(variant, device):
    experts = Experts([0, 40, 0, 0, 63, 0], variant, device)
    experts.offs = torch.tensor(
        [-9, 40, 7, -(2**31), 2**31 - 1, 50], dtype=torch.int32, device=device
    )
    experts.sizes = [0, 40, 0, 0, 66, 0]
    return experts


def test_bad_offsets_are_clamped(device):
    experts = with_bad_offsets(ACCURATE, device)
    experts.assert_gives(experts.run())


def check_masked(variant, device, config, expected_m=None):
    case = exact_case(200, 264, 400, variant, device, batch=(6,))
    counts = torch.tensor([3, 0, 200, -5, 129, 999], dtype=torch.int32, device=device)
    arguments = (*case.arguments[:4], counts, case.bias, None, case.fast)
    valid = torch.arange(200, device=device) < counts[:, None]
    out = torch.full((6, 200, 264), torch.nan, dtype=torch.bfloat16, device=device)
    fp8gemm.masked_grouped_mm(*arguments, out=out, expected_m=expected_m, config=config)
    case.assert_gives(out[valid], case.exact()[valid])
    assert out[~valid].isnan().all()


@each_recipe
@pytest.mark.parametrize("expected_m", [None, 4])
def test_masked_rows_are_left_alone(device, variant, expected_m):
    for config in configs(variant, "masked", device):
        check_masked(variant, device, config, expected_m)


@pytest.mark.gpu
def test_a_replayed_graph_follows_new_sizes():
    experts = Experts([100, 0, 30, 70], BLOCKWISE, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = experts.run()
    experts.sizes = [0, 199, 0, 1]
    experts.offs.copy_(offsets(experts.sizes, "cuda"))
    graph.replay()
    experts.assert_gives(result)


def test_under_compile(device):
    torch._dynamo.reset()
    experts = Experts([3, 20], ACCURATE, device)
    experts.assert_gives(torch.compile(experts.run, fullgraph=True, backend="aot_eager")())
    case = exact_case(8, 32, 64, device=device, batch=(2,))
    counts = torch.tensor([8, 8], dtype=torch.int32, device=device)
    masked = torch.compile(fp8gemm.masked_grouped_mm, fullgraph=True, backend="aot_eager")
    for out in (None, torch.empty(2, 8, 32, dtype=torch.bfloat16, device=device)):
        case.assert_gives(masked(*case.arguments[:4], counts, case.bias, out=out, expected_m=4))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda offs: None, TypeError, "offs is a NoneType"),
        (lambda offs: offs.long(), TypeError, "offs has dtype torch.int64"),
        (lambda offs: offs[:1], ValueError, "mat2 has 2 groups, and 1 are needed"),
        (lambda offs: offs[None], ValueError, r"offs has shape \(1, 2\)"),
    ],
)
def test_bad_offs_is_named(spoil, error, message):
    experts = Experts([3, 20], ACCURATE, "cpu")
    experts.offs = spoil(experts.offs)
    with pytest.raises(error, match=message):
        experts.run()


def test_blocks_of_rows_cannot_be_grouped():
    experts = Experts([100, 200], replace(BLOCKWISE, blocks="128x128-1x128"), "cpu")
    with pytest.raises(ValueError, match="scale_a has 128x128 blocks"):
        experts.run()
