"""Tensors at the very edge of mapped memory, where any access outside them is a fault.

compute-sanitizer does not see all that TMA touches, and an allocator's neighbours hide the rest.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cases import ACCURATE, BLOCKWISE, MAIN_VARIANTS, exact_case, name_of, shipped_configs
from microscaled_cases import MICRO_VARIANTS, micro_case
from ops.test_grouped import SIZES, Experts, offsets

import fp8gemm
from fp8gemm._support.layout import extent

pytestmark = pytest.mark.gpu
PAGE = 2 << 20


@pytest.fixture(params=["start", "end"])
def fenced(request):
    """Copies a tensor to one end of a page whose neighbours are reserved, and not mapped."""
    cuda = pytest.importorskip("cuda.bindings.driver")
    torch.zeros(1, device="cuda")
    ranges = []

    def checked(status, *results):
        assert status == cuda.CUresult.CUDA_SUCCESS
        return results[0] if results else None

    def map_page():
        kind, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (kind.location, access.location):
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device()
        ranges.append(int(checked(*cuda.cuMemAddressReserve(3 * PAGE, 0, 0, 0))))
        address, memory = ranges[-1] + PAGE, checked(*cuda.cuMemCreate(PAGE, kind, 0))
        checked(*cuda.cuMemMap(address, PAGE, 0, memory, 0))
        checked(*cuda.cuMemRelease(memory))
        checked(*cuda.cuMemSetAccess(address, PAGE, [access], 1))
        return address

    def place(tensor):
        if tensor is None or tensor.numel() == 0:
            return tensor
        size = extent(tensor)
        address = map_page() + (0 if request.param == "start" else (PAGE - size) // 16 * 16)
        described = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device="cuda")
        memory.copy_(tensor.as_strided((size // tensor.itemsize,), (1,)).view(torch.uint8))
        return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    yield place
    torch.cuda.synchronize()
    for start in ranges:
        checked(*cuda.cuMemUnmap(start + PAGE, PAGE))
        checked(*cuda.cuMemAddressFree(start, 3 * PAGE))


def moved(case, fenced):
    names = ("a", "b", "scale_a", "scale_b", "bias")
    return case.but(**{name: fenced(getattr(case, name)) for name in names})


@pytest.mark.parametrize(
    "variant",
    [*MAIN_VARIANTS, *(pytest.param(v, marks=pytest.mark.microscaled) for v in MICRO_VARIANTS)],
    ids=name_of,
)
@pytest.mark.parametrize("m", [3, 150])
def test_dense_products(fenced, variant, m):
    make = micro_case if variant.microscaled else exact_case
    case = moved(make(m, 264, 416, variant, "cuda"), fenced)
    expected, out = case.exact(), fenced(case.run())
    for config in shipped_configs(variant):
        case.assert_gives(case.run(out=out.fill_(torch.nan), config=config), expected)


@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
def test_a_small_operand_that_all_batches_share(fenced, variant):
    case = exact_case(20, 40, 400, variant, "cuda", batch=(24,))
    for shared in (case.but(a=case.a[0]), case.but(b=case.b[:1].expand_as(case.b))):
        moved(shared, fenced).check()


@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
def test_groups_along_m(fenced, variant):
    experts = Experts(SIZES["uneven"], variant, "cuda")
    experts.case, experts.offs = moved(experts.case, fenced), fenced(experts.offs)
    for config in shipped_configs(replace(variant, grouping="m")):
        experts.assert_gives(experts.run(config=config))


@pytest.mark.parametrize(
    "variant", [ACCURATE, replace(BLOCKWISE, blocks="1x128-1x128")], ids=name_of
)
def test_groups_along_k(fenced, variant):
    case = exact_case(150, 264, 400, variant, "cuda", None)
    offs = offsets([0, 128, 0, 272, 0], "cuda")
    expected = fp8gemm.scaled_grouped_mm(*(t.cpu() for t in (*case.arguments[:4], offs)))
    arguments = [fenced(tensor) for tensor in (*case.arguments[:4], offs)]
    for config in shipped_configs(replace(variant, grouping="k")):
        assert torch.equal(fp8gemm.scaled_grouped_mm(*arguments, config=config).cpu(), expected)
