"""A seeded differential fuzzer: `python tests/fuzz.py CASES [FIRST_SEED]`.

Each seed gives one call with exactly representable data, in random strides and offsets, whose
result has to equal the FP64 oracle's and leave the NaN around it alone.
"""

import contextlib
import itertools
import random
import sys
from dataclasses import replace

import torch
from cases import ACCURATE, ARCH, BLOCKWISE, MAIN_VARIANTS, RARE_TYPES, exact_case, integers
from dense_cases import dense_layer, norm_is_right
from expert_cases import (
    ACTIVATIONS,
    FP8_RECIPES,
    MICRO_RECIPES,
    UNGATED,
    batched,
    choosing,
    expert_layer,
    quantized_already,
)
from microscaled_cases import MICRO_VARIANTS, micro_case

import fp8gemm
from fp8gemm._core.dispatch import choose
from fp8gemm._core.dispatch.layers import configs_in_tables
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.problem import BLOCK_ROWS, Problem

RARE_VARIANTS = (
    *(replace(v, **types) for v in (ACCURATE, BLOCKWISE) for types in RARE_TYPES),
    *(replace(BLOCKWISE, blocks=blocks) for blocks in list(BLOCK_ROWS)[1:]),
)


def size(rng, smallest=1):
    """Often next to a multiple of 8, 16, 64 or 128, where edges are."""
    near = rng.choice((8, 16, 64, 128)) * rng.randint(1, 6) + rng.choice((-1, 0, 0, 1))
    return max(rng.choice((near, near, rng.randint(1, 20), rng.randint(1, 900))), smallest)


def placed(rng, tensor):
    """A copy inside a buffer of NaN, and that buffer. Half of the copies are aligned."""
    order, unit = list(range(tensor.dim())), rng.choice((1, 16))
    order.sort(key=lambda axis: (tensor.stride(axis), -axis), reverse=True)
    if unit == 1 and rng.random() < 0.4:
        rng.shuffle(order)
    strides, span = [0] * tensor.dim(), rng.choice((1, 1, 1, 2)) if unit == 1 else 1
    for axis in reversed(order):
        strides[axis] = span
        span = -(-span * tensor.shape[axis] // unit) * unit + unit * rng.randint(0, 2)
    offset = 64 + unit * rng.randint(0, 3)
    buffer = torch.full((offset + span + 64,), torch.nan, device=tensor.device).to(tensor.dtype)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor), buffer


def scattered(rng, case):
    names = [name for name in ("a", "b", "scale_a", "scale_b", "bias") if rng.random() < 0.5]
    tensors = {name: getattr(case, name) for name in names}
    return case.but(**{name: placed(rng, t)[0] for name, t in tensors.items() if t is not None})


def pick_config(rng, variant):
    """Rare variants get two kernels each, so that a run does not spend its time compiling."""
    target = named_target()
    usual = (*MAIN_VARIANTS, *MICRO_VARIANTS)
    if replace(variant, grouping="none") in usual and variant.grouping != "masked":
        config = rng.choice([None, *[rng.choice(configs_in_tables(target, variant))] * 3])
    else:
        config = choose(Problem(rng.choice((9, 1100)), 1296, 272, variant), target).config
    changes = (
        {"raster": rng.choice("mn"), "swizzle": rng.choice((1, 2, 3, 8))},
        {"cluster": rng.choice(((1, 2), (2, 1), (2, 2), (4, 1)))},
        {"split_k": rng.randint(1, 8)},
        {"stages": rng.randint(2, 5)},
    )
    for change in changes if config and config.family != "collective" else ():
        if rng.random() < 0.25 and not ARCH.why_illegal(replace(config, **change), variant):
            config = replace(config, **change)
    return config


def dense(rng, device):
    variant = rng.choice(rng.choice((MAIN_VARIANTS, MAIN_VARIANTS, RARE_VARIANTS)))
    # Smaller sizes would make the scales those of another recipe, which `config` may not suit.
    m, n = (size(rng, {0: 1, 1: 2, 128: 129}[rows]) for rows in variant.block_rows)
    k = size(rng, 129 if variant.block_scaled else 1)
    batch = rng.choice(((), (), (rng.randint(1, 4),)))
    bias = rng.choice((None, torch.bfloat16, torch.float16, torch.float32))
    config = pick_config(rng, variant)
    if not variant.block_scaled and rng.random() < 0.25:
        variant = replace(variant, recipe="tensorwise")
    case = exact_case(m, n, k, variant, device, bias, batch)
    if batch and rng.random() < 0.3:
        case = case.but(b=case.b[0], scale_b=case.scale_b[0])
    alpha, beta = rng.choice((1.0, 0.5, -2.0)), rng.choice((0.0, 0.0, 0.25))
    old = integers(*batch, m, n, limit=4, device=device)
    out, buffer = placed(rng, (old if beta else old * torch.nan).to(case.out_dtype))
    scattered(rng, case).run(out=out, alpha=alpha, beta=beta, config=config)
    return out, case.rounded(case.exact(alpha) + beta * old), buffer


def grouped(rng, device):
    variant, groups = rng.choice(MAIN_VARIANTS), rng.randint(1, 9)
    counts = [rng.choice((0, size(rng), rng.randint(1, 9))) for _ in range(groups)]
    rows, masked = max(*counts, 2), rng.random() < 0.4
    case = exact_case(rows, size(rng, 129), size(rng, 129), variant, device, batch=(groups,))
    config = pick_config(rng, replace(variant, grouping="masked" if masked else "m"))
    on_device = torch.tensor(counts, dtype=torch.int32, device=device)
    expected = case.rounded(case.exact())
    if masked:
        out, buffer = placed(rng, torch.full_like(expected, torch.nan))
        *operands, bias = scattered(rng, case).arguments
        fp8gemm.masked_grouped_mm(
            *operands, on_device, bias, None, case.fast, out=out, config=config
        )
        valid = torch.arange(rows, device=device) < on_device[:, None]
        return out, expected.where(valid[..., None], torch.nan), buffer

    def packed(tensor):  # With two rows more, which belong to no group.
        parts = (matrix[:count] for matrix, count in zip(tensor, counts, strict=True))
        return torch.cat([*parts, tensor[0, :2]])

    ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)
    *operands, bias = scattered(
        rng, case.but(a=packed(case.a), scale_a=packed(case.scale_a))
    ).arguments
    out = fp8gemm.scaled_grouped_mm(*operands, ends, bias, None, None, case.fast, config=config)
    return out[:-2], packed(expected)[:-2], out[:-2]


def microscaled(rng, device):
    variant = rng.choice(MICRO_VARIANTS)
    m, n, k = size(rng), size(rng), 2 * size(rng)
    case = micro_case(m, n, k, variant, device, rng.choice((None, torch.bfloat16, torch.float32)))
    out, buffer = placed(rng, torch.full((m, n), torch.nan, dtype=case.out_dtype, device=device))

    def moved(tensor):  # Any byte can be copied as e5m2.
        if tensor.itemsize != 1 or rng.random() < 0.5:
            return tensor
        return placed(rng, tensor.view(torch.float8_e5m2))[0].view(tensor.dtype)

    case = case.but(
        **{name: moved(getattr(case, name)) for name in ("a", "b", "scale_a", "scale_b")}
    )
    case.run(out=out, alpha=0.5, config=pick_config(rng, variant))
    return out, case.rounded(case.exact(0.5)), buffer


def experts_are_right(rng, device):
    """Rounding between its products leaves nothing exact, so each token has a tolerance."""
    recipe = rng.choice(FP8_RECIPES + MICRO_RECIPES * (ARCH.name != "sm89"))
    count, unit = rng.choice((1, 2, 5, 8, 13)), rng.choice((2, 16, 16, 128))
    hidden, width = (-(-size(rng, 129) // unit) * unit for _ in range(2))
    tokens, top_k = rng.choice((1, 2, size(rng), size(rng))), rng.randint(1, count)
    bias, gated = rng.random() < 0.5, rng.random() < 0.75
    may_sum_fast = recipe in ("tensorwise", "rowwise") and tokens * top_k > 190 * count
    width += 1024 * may_sum_fast  # Narrow experts never do.
    layer = expert_layer(tokens, count, top_k, hidden, width, recipe, device, bias, gated)
    ids = layer.ids.to(rng.choice((torch.int32, torch.int64)))
    if rng.random() < 0.4:
        ids = torch.randint_like(ids, -1, count + 1).square() // count - 1
    x = placed(rng, layer.x.to(rng.choice((torch.bfloat16, torch.float16))))[0]
    activation = rng.choice(list(ACTIVATIONS if gated else UNGATED))
    layer = layer.but(x=x, ids=ids, activation=activation, weigh_inputs=rng.random() < 0.25)
    if recipe == "mxfp4" and rng.random() < 0.5:
        layer = layer.but(activations="fp8")
    granularity, form = rng.choice((None, "1x128", "rowwise")), rng.random()
    if form < 0.2 and tokens >= count:
        layer = layer.but(x=layer.x[: tokens // count * count])
        del layer.options["weigh_inputs"]
        counts = [rng.randint(-1, tokens // count + 1) for _ in range(count)]
        try:
            batched(layer, counts, granularity)(slack=1.2, expected_m=rng.choice((None, 1, 200)))
        except AssertionError:
            return False
        return True
    given = layer = layer.but(use_fast_accum=may_sum_fast)
    if form < 0.5 and granularity is not None:
        layer, codes, scale = quantized_already(layer, granularity)
        given = layer.but(x=codes, x_scale=scale)
    return layer.error(given.run()) < 1.2 * layer.tolerance


def dense_layer_is_right(rng, device):
    recipe = rng.choice(FP8_RECIPES + MICRO_RECIPES * (ARCH.name != "sm89"))
    unit, gated = rng.choice((2, 16, 16, 128)), rng.choice((False, True, True, "no"))
    hidden, width = (-(-size(rng, 129) // unit) * unit for _ in range(2))
    leading = rng.choice(((size(rng),), (rng.randint(1, 3), size(rng))))
    layer = dense_layer(leading, recipe, device, hidden, width, gated, rng.random() < 0.7)
    names = (name for name in ("norm_weight", "residual") if name in layer.options)
    changes = {name: placed(rng, layer.options[name])[0] for name in names}
    if gated:
        changes["activation"] = rng.choice(list(UNGATED if gated == "no" else ACTIVATIONS))
    layer = layer.but(placed(rng, layer.x)[0], use_fast_accum=rng.random() < 0.5, **changes)
    if "residual" in changes and rng.random() < 0.6:
        layer = layer.with_anything_around(rng)
    return layer.is_right(layer.run(), slack=1.2)


def is_right(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    if seed % 8 == 7:
        with choosing(rng.choice) if seed % 16 == 7 else contextlib.nullcontext():
            return experts_are_right(rng, device)
    if seed % 8 == 3:
        return dense_layer_is_right(rng, device) and norm_is_right(rng, device)
    call = rng.choices((dense, grouped, microscaled), (6, 2, 0 if ARCH.name == "sm89" else 2))[0]
    result, expected, buffer = (tensor.float() for tensor in call(rng, device))
    same = ((result == expected) | (result.isnan() & expected.isnan())).all()
    return bool(same & ((~buffer.isnan()).sum() == (~expected.isnan()).sum()))


def main(cases, first_seed=0):
    device, wrong = "cuda" if torch.cuda.is_available() else "cpu", []
    for done, seed in enumerate(range(first_seed, first_seed + cases), start=1):
        try:
            wrong += [] if is_right(seed, device) else [seed]
        except Exception as error:
            error.add_note(f"at seed {seed}")
            raise
        if done % 500 == 0 or done == cases:
            print(f"{done} cases on {device}; wrong seeds: {wrong}", flush=True)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
