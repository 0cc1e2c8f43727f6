"""Every configuration that can be chosen, against the FP64 oracle."""

from dataclasses import replace

import pytest
import torch
from cases import (
    ACCURATE,
    ARCH,
    BLOCKWISE,
    FAST,
    MAIN_VARIANTS,
    exact_case,
    name_of,
    random_case,
    shipped_configs,
)

import fp8gemm
from fp8gemm._core.config import Config
from fp8gemm._core.kernels.instance import Kernel

pytestmark = pytest.mark.gpu


def configs_by_kernel():
    kernels = {}
    for variant in MAIN_VARIANTS:
        collectives = [
            c
            for c in ARCH.search_space(variant)
            if ARCH.name == "sm90" and c.family == "collective"
        ]
        for config in dict.fromkeys(shipped_configs(variant) + collectives):
            kernels.setdefault(Kernel.serving(ARCH, variant, config), []).append(config)
    return kernels


KERNELS = configs_by_kernel()


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_every_configuration_on_ragged_shapes(kernel):
    few_rows, odd_tiles, many_waves = (
        exact_case(*shape, kernel.variant, "cuda")
        for shape in ((3, 328, 400), (777, 1096, 1168), (4100, 3000, 272))
    )
    for config in KERNELS[kernel]:
        few_rows.check(config=config)
        many_waves.check(config=config)
        odd_tiles.check_in_guarded_window(alpha=0.5, beta=0.25, config=config)
        odd_tiles.check_in_guarded_window(offset=3, config=config)


@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
@pytest.mark.parametrize("sms", [1, 8, 78])
def test_every_configuration_on_a_small_grid(usable_sms, variant, sms):
    usable_sms(sms)
    case = exact_case(600, 840, 1168, variant, "cuda")
    for config in shipped_configs(variant):
        case.check(config=config)


@pytest.mark.sm90
@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
@pytest.mark.parametrize("sms", [1, 8, 78])
def test_every_cluster_and_split_on_a_small_grid(usable_sms, variant, sms):
    usable_sms(sms)
    case = exact_case(600, 840, 1168, variant, "cuda")
    case.check()
    clusters = [(1, 2), (2, 1), (2, 2), (4, 1), (1, 4), (2, 4)]
    for tile in (Config((128, 128, 128)), Config((64, 64, 128), transposed=True)):
        for cluster in clusters:
            case.check(config=replace(tile, cluster=cluster))
        for split_k in range(2, 9):
            case.check(config=replace(tile, split_k=split_k))
        case.check(config=replace(tile, cluster=(2, 2), split_k=2, stages=2))


@pytest.mark.sm90
@pytest.mark.parametrize("stages", [0, 2])
def test_a_block_beyond_the_corner_does_not_run_ahead_of_its_cluster(stages):
    case = exact_case(567, 3200, 7680, BLOCKWISE, "cuda")
    expected = case.run(config=Config((192, 128, 128)))
    config = Config((192, 128, 128), cluster=(2, 2), stages=stages)
    assert not sum((case.run(config=config) != expected).any() for _ in range(500))


@pytest.mark.sm90
@pytest.mark.parametrize("raster", ["m", "n"])
@pytest.mark.parametrize(
    ("family", "swizzles"), [("persistent", (1, 2, 3, 5, 64)), ("collective", (1, 2, 4, 8))]
)
def test_tile_order_changes_nothing(raster, family, swizzles):
    case = exact_case(1700, 2184, 400, BLOCKWISE, "cuda")
    cluster = (1, 2)
    for swizzle in swizzles:
        case.check(config=Config((128, 128, 128), family, cluster, swizzle=swizzle, raster=raster))


@pytest.mark.sm90
@pytest.mark.parametrize("variant", [FAST, BLOCKWISE], ids=name_of)
def test_collectives_take_batches_and_any_alignment(variant):
    config = Config((64, 128, 128), "collective", schedule="pingpong")
    case = exact_case(70, 133, 100, variant, "cuda", batch=(3,))
    case.check(config=config)
    case.but(b=case.b[0], scale_b=case.scale_b[0]).check(config=config)


def test_split_sums_are_repeatable():
    case = random_case(9, 2112, 7168, ACCURATE, "cuda")
    space = ARCH.search_space(ACCURATE)
    splitting = {c.family: c for c in reversed(space) if c.stream_k or c.split_k == 4}
    for config in (None, *splitting.values()):
        results = torch.stack([case.run(config=config) for _ in range(1000)])
        assert (results == results[0]).all()


@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
def test_all_batch_invariant_configurations_give_the_same_bits(variant):
    case = random_case(300, 520, 2048, variant, "cuda")
    configs = [c for c in shipped_configs(variant) if ARCH.family(c).is_batch_invariant(c)]
    first, *others = (case.run(config=config) for config in configs)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_does_not_depend_on_its_batch(variant, compiled):
    torch._dynamo.reset()
    case = random_case(4096, 2112, 7168, variant, "cuda")
    multiply = fp8gemm.scaled_mm
    if compiled:
        multiply = torch.compile(multiply, fullgraph=True, backend="aot_eager")

    def last_row(batch):
        a, scale_a = case.a[-batch:], case.scale_a[-batch:]
        return multiply(a, case.b, scale_a, case.scale_b, None, None, torch.bfloat16, case.fast)[-1]

    last_row(1)  # A plan from outside the mode must not be reused inside it.
    with fp8gemm.batch_invariant():
        first, *others = map(last_row, (1, 31, 32, 33, 128, 4096))
    assert all(torch.equal(first, other) for other in others)
