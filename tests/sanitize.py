"""Ragged calls for compute-sanitizer, one per code path. See CONTRIBUTING.md."""

import argparse
import copy
import itertools
import random
import tempfile
from dataclasses import replace

import torch
from cases import ACCURATE, ARCH, BLOCKWISE, MAIN_VARIANTS, exact_case, shipped_configs
from dense_cases import dense_layer, norm_is_right
from expert_cases import batched, expert_layer, quantized_already
from microscaled_cases import (
    FP6_WEIGHT_ONLY,
    MXFP8,
    NVFP4,
    ROUNDING,
    WEIGHT_ONLY,
    micro_case,
    quantized,
)
from nn import test_training_blocks
from ops import test_dense, test_frozen_gradients, test_training
from ops.test_activations import WIDE_TILE, rounding_mm
from ops.test_grouped import SIZES, Experts

from fp8gemm import dequantize, load_table
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch import layers
from fp8gemm._formats.granularities import BY_NAME
from fp8gemm._ops.training.quantizers import quantize_both_ways
from fp8gemm._support import settings

MICROSCALED = () if ARCH.name == "sm89" else (MXFP8, NVFP4, WEIGHT_ONLY[1])
RECIPES = ("rowwise", "blockwise", *["mxfp4"] * bool(MICROSCALED))
NARROW_TILE = Config((64, 16, 256), "dequantizing", transposed=True)
FUSE_EVERYTHING = """format = 2
arch = "sm90"
[[rule]]
epilogue = "gated"
config = { tile = [128, 128] }
[[rule]]
epilogue = "activated"
config = { tile = [128, 128], cluster = [2, 1], schedule = "pingpong" }
"""


def representatives(variant, own):
    configs = shipped_configs(variant)
    if ARCH.name == "sm90" and not own:
        configs += [
            config for config in ARCH.search_space(variant) if config.family == "collective"
        ]
    kinds = {
        (c.family, c.schedule, c.transposed, c.cluster != (1, 1), c.split_k > 1, c.stream_k): c
        for c in configs
    }
    return kinds.values()


def on_gpu(case):
    """Exactly sized copies, so that a read past the end leaves the allocation."""
    names = ("a", "b", "scale_a", "scale_b", "bias")
    return case.but(**{n: t.cuda() for n in names if (t := getattr(case, n)) is not None})


def products(own):
    for variant in (*MAIN_VARIANTS, *MICROSCALED):
        for shape in ((3, 203, 400), (333, 648, 656)):
            if variant.microscaled:
                case = micro_case(*shape[:2], shape[2] + 16, variant)
            else:
                case = exact_case(*shape, variant)
            ready, expected = on_gpu(case), case.exact()
            for config in representatives(variant, own):
                case.assert_gives(ready.run(config=config).cpu(), expected)


def narrow_weights(_):
    """Long enough for stages to be refilled."""
    for variant, k, named in ((WEIGHT_ONLY[0], 4514, None), (FP6_WEIGHT_ONLY, 4516, "e2m3")):
        case = micro_case(11, 300, k, variant)
        for config in shipped_configs(variant):
            if config.family == "gemv":
                case.assert_gives(on_gpu(case).run(config=config, mat2_dtype=named).cpu())
    if ARCH.name == "sm90":
        case = micro_case(133, 300, 676, ROUNDING, bias=None)
        case.assert_gives(rounding_mm(on_gpu(case), WIDE_TILE).cpu())
        case = micro_case(11, 300, 676, FP6_WEIGHT_ONLY)
        case.assert_gives(on_gpu(case).run(config=NARROW_TILE, mat2_dtype="e2m3").cpu())


def groups(own):
    for sizes in SIZES.values():
        experts = Experts(sizes, BLOCKWISE, "cpu", n=136, k=144)
        ready = copy.copy(experts)
        ready.case, ready.offs = on_gpu(experts.case), experts.offs.cuda()
        for config in representatives(replace(BLOCKWISE, grouping="m"), own):
            experts.assert_gives(ready.run(config=config).cpu())


def quantizers(_):
    shapes = ((6, 100), (7, 101), (134, 1288), (133, 1289)) if ARCH.name == "sm90" else ()
    for granularity, shape in itertools.product(BY_NAME, shapes):
        unit = {"fp4": 2, "fp6": 4}.get(granularity[2:], 1)
        x, named = torch.randn(shape).bfloat16(), "e2m3" if unit == 4 else None
        for ours, reference in ((x.cuda(), x), (x.cuda().t(), x.t())):
            if reference.shape[1] % unit == 0:
                found, expected = (
                    dequantize(*quantized(t, granularity), dtype=named) for t in (ours, reference)
                )
                assert torch.equal(found.cpu(), expected)
    rng = random.Random(0)
    assert all(norm_is_right(rng, "cuda") for _ in range(30))


def training(_):
    for shape, form in itertools.product(((7, 104), (133, 1288), (256, 256)), test_training.FORMS):
        x = torch.randint(-99, 100, shape).bfloat16()
        test_training.assert_quantises(
            quantize_both_ways(x.cuda(), form, form == "gradient")[:2], x, form
        )
    test_training.test_it_gathers_rows_and_takes_any_other_index_for_zeros("cuda")
    test_training.test_the_gate_and_its_gradient_inside_the_quantisers("cuda", "silu")
    test_training_blocks.test_an_mlp_without_a_gate_trains_in_one_step("cuda", "rowwise", "GELU")
    frozen = test_frozen_gradients
    for name, element in frozen.FORMATS:
        frozen.test_decoding_gives_the_values_of_the_used_matrices(
            "cuda", name, element, (136, 416)
        )
    frozen.test_transposing_moves_every_byte("cuda", (136, 408))
    frozen.test_a_gradient_is_weighed_before_it_is_quantised("cuda", torch.bfloat16, (203, 392))
    frozen.test_pairs_are_sorted_by_expert_and_their_rows_summed("cuda", 700, 3, 128)


def routed_experts(_):
    for recipe, tokens in itertools.product(RECIPES, (1, 20, 100, 400)):
        width = 144 if recipe == "rowwise" else 128
        gated = recipe != "rowwise" or tokens in (20, 400)
        layer = expert_layer(tokens, 6, 2, 288, width, recipe, "cuda", bias=True, gated=gated)
        layer.ids[0, 0] = -1
        layer.but(weigh_inputs=tokens < 100).check()
    expert_layer(203, 2, 2, 144, 1160, "rowwise", "cuda").but(use_fast_accum=True).check()


def exchanged_experts(_):
    for recipe, tokens in itertools.product(RECIPES, (30, 420)):
        layer = expert_layer(tokens, hidden=264, width=128, recipe=recipe, device="cuda")
        layer = layer.but(activations="fp8" if recipe == "mxfp4" else None)
        batched(layer, [70, 0, -1, 3, 900, 17], "1x128" if tokens == 30 else None)()
        layer, codes, scale = quantized_already(layer, "1x128")
        layer.check(layer.but(x=codes, x_scale=scale).run())


def expert_products(_):
    for recipe in RECIPES[1:]:
        layer = expert_layer(420, hidden=264, width=128, recipe=recipe, device="cuda")
        layer.but(activations="fp8" if recipe == "mxfp4" else None).check_every_product()


def dense_layers(_):
    rng = random.Random(0)
    for recipe in RECIPES:
        for tokens, gated in itertools.product((1, 11, 300, 530), (False, True, "no")):
            width = 128 if recipe == "blockwise" else 202
            layer = dense_layer((tokens,), recipe, "cuda", 1042, width, gated)
            layer.but(use_fast_accum=tokens == 300).check()
        for leading, gated in itertools.product(((3, 5), (2, 333)), (False, "no")):
            dense_layer(leading, recipe, "cuda", 400, 200, gated).with_anything_around(rng).check()
    if ARCH.name == "sm90":
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
            print(FUSE_EVERYTHING, file=file, flush=True)
            load_table(file.name)
        for recipe, gated in itertools.product(("rowwise", "blockwise"), (True, "no")):
            dense_layer((333,), recipe, "cuda", 400, 256 if gated is True else 200, gated).check()
        for tokens in (3, 200):
            test_dense.test_fp8_weights_can_meet_wide_tokens("cuda", "rowwise", tokens)
        layers._loaded.clear()
        settings.count("table_version", 1)


PARTS = {
    part.__name__: part
    for part in (
        *(products, narrow_weights, groups, quantizers, training),
        *(routed_experts, exchanged_experts, expert_products, dense_layers),
    )
}


def main(parts=tuple(PARTS), own=False, large=False):
    if large:  # Too slow for racecheck. The scales end inside a tile.
        exact_case(8352, 1536, 4096, ACCURATE, "cuda").check()
    total = torch.cuda.get_device_properties(0).multi_processor_count
    torch._C._set_sm_carveout_experimental(total - 8)  # So that blocks take several tiles.
    for name in parts:
        PARTS[name](own)
        print(f"{name} on {ARCH.name}: right", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--own", action="store_true", help="leave out CUTLASS's collectives")
    parser.add_argument("--large", action="store_true")
    main(**vars(parser.parse_args()))
