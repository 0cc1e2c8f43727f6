"""Ragged calls for compute-sanitizer, one per code path. See CONTRIBUTING.md."""

import copy
import itertools
import random
import sys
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


def main(own=False, large=False):
    launches, rng = 0, random.Random(0)
    if large:  # Too slow for racecheck. The scales end inside a tile.
        exact_case(8352, 1536, 4096, ACCURATE, "cuda").check()
        launches += 1
    total = torch.cuda.get_device_properties(0).multi_processor_count
    torch._C._set_sm_carveout_experimental(total - 8)  # So that blocks take several tiles.
    microscaled = () if ARCH.name == "sm89" else (MXFP8, NVFP4, WEIGHT_ONLY[1])
    for variant in (*MAIN_VARIANTS, *microscaled):
        print(variant, flush=True)
        for shape in ((3, 203, 400), (333, 648, 656)):
            if variant.microscaled:
                case = micro_case(*shape[:2], shape[2] + 16, variant)
            else:
                case = exact_case(*shape, variant)
            ready, expected = on_gpu(case), case.exact()
            for config in representatives(variant, own):
                case.assert_gives(ready.run(config=config).cpu(), expected)
                launches += 1
    # Long enough for stages to be refilled.
    for variant, k, named in ((WEIGHT_ONLY[0], 4514, None), (FP6_WEIGHT_ONLY, 4516, "e2m3")):
        case = micro_case(11, 300, k, variant)
        for config in shipped_configs(variant):
            if config.family == "gemv":
                case.assert_gives(on_gpu(case).run(config=config, mat2_dtype=named).cpu())
                launches += 1
    if ARCH.name == "sm90":
        case = micro_case(133, 300, 676, ROUNDING, bias=None)
        case.assert_gives(rounding_mm(on_gpu(case), WIDE_TILE).cpu())
        case = micro_case(11, 300, 676, FP6_WEIGHT_ONLY)
        case.assert_gives(on_gpu(case).run(config=NARROW_TILE, mat2_dtype="e2m3").cpu())
        launches += 2
    for sizes in SIZES.values():
        experts = Experts(sizes, BLOCKWISE, "cpu", n=136, k=144)
        ready = copy.copy(experts)
        ready.case, ready.offs = on_gpu(experts.case), experts.offs.cuda()
        for config in representatives(replace(BLOCKWISE, grouping="m"), own):
            experts.assert_gives(ready.run(config=config).cpu())
            launches += 1
    if ARCH.name == "sm90":
        for granularity, shape in itertools.product(
            BY_NAME, ((6, 100), (7, 101), (134, 1288), (133, 1289))
        ):
            unit = {"fp4": 2, "fp6": 4}.get(granularity[2:], 1)
            x, named = torch.randn(shape).bfloat16(), "e2m3" if unit == 4 else None
            for ours, reference in ((x.cuda(), x), (x.cuda().t(), x.t())):
                if reference.shape[1] % unit:
                    continue
                found, expected = (
                    dequantize(*quantized(t, granularity), dtype=named) for t in (ours, reference)
                )
                assert torch.equal(found.cpu(), expected)
                launches += 1
    for shape, form in itertools.product(((7, 104), (133, 1288), (256, 256)), test_training.FORMS):
        x = torch.randint(-99, 100, shape).bfloat16()
        test_training.assert_quantises(
            quantize_both_ways(x.cuda(), form, form == "gradient")[:2], x, form
        )
        launches += 1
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
    launches += 7 + len(frozen.FORMATS)
    for recipe in ("rowwise", "blockwise", *["mxfp4"] * bool(microscaled)):
        for tokens in (1, 20, 100, 400):
            layer = expert_layer(
                tokens,
                hidden=288,
                width=144 if recipe == "rowwise" else 128,
                recipe=recipe,
                device="cuda",
                bias=True,
                gated=recipe != "rowwise" or tokens in (20, 400),
            ).but(weigh_inputs=tokens < 100)
            layer.ids[0, 0] = -1
            layer.check()
            launches += 1
        for tokens in (30, 420):
            layer = expert_layer(tokens, hidden=264, width=128, recipe=recipe, device="cuda")
            layer = layer.but(activations="fp8" if recipe == "mxfp4" else None)
            batched(layer, [70, 0, -1, 3, 900, 17], "1x128" if tokens == 30 else None)()
            layer, codes, scale = quantized_already(layer, "1x128")
            layer.check(layer.but(x=codes, x_scale=scale).run())
            launches += 2
        if recipe != "rowwise":
            launches += layer.check_every_product()
        else:
            expert_layer(203, 2, 2, 144, 1160, recipe, "cuda").but(use_fast_accum=True).check()
            launches += 1
        for tokens, gated in itertools.product((1, 11, 300, 530), (False, True, "no")):
            width = 128 if recipe == "blockwise" else 202
            layer = dense_layer((tokens,), recipe, "cuda", 1042, width, gated)
            layer.but(use_fast_accum=tokens == 300).check()
            launches += 1
        for leading, gated in itertools.product(((3, 5), (2, 333)), (False, "no")):
            dense_layer(leading, recipe, "cuda", 400, 200, gated).with_anything_around(rng).check()
            launches += 1
    if ARCH.name == "sm90":
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
            print(FUSE_EVERYTHING, file=file, flush=True)
            load_table(file.name)
        for recipe, gated in itertools.product(("rowwise", "blockwise"), (True, "no")):
            dense_layer((333,), recipe, "cuda", 400, 256 if gated is True else 200, gated).check()
            launches += 1
        for tokens in (3, 200):
            test_dense.test_fp8_weights_can_meet_wide_tokens("cuda", "rowwise", tokens)
            launches += 1
        layers._loaded.clear()
        settings.count("table_version", 1)
    assert all(norm_is_right(rng, "cuda") for _ in range(30))
    launches += 30
    print(f"{launches} calls on {ARCH.name} were right")


if __name__ == "__main__":
    main("--own" in sys.argv, "--large" in sys.argv)
