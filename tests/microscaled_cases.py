"""MX and NVFP4 operands with exact products, encoded and swizzled without any product code."""

from dataclasses import dataclass, replace

import torch
from cases import MAIN_VARIANTS, Case, integers, quarters

import fp8gemm
from fp8gemm import functional
from fp8gemm._core.problem import Variant
from fp8gemm._formats.elements import DTYPES
from fp8gemm.functional import ScalingType, SwizzleType

FP4 = torch.float4_e2m1fn_x2
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
MXFP8, MXFP4, NVFP4 = (Variant.of(recipe=recipe) for recipe in ("mxfp8", "mxfp4", "nvfp4"))
WEIGHT_ONLY = tuple(replace(variant, a_dtype="bf16") for variant in (MXFP4, NVFP4))
MIXED = (replace(MXFP4, a_dtype="e4m3"), replace(MXFP8, a_dtype="e2m1", b_dtype="e5m2"))
ROUNDING = replace(WEIGHT_ONLY[0], accumulation="fast")
FP6_WEIGHT_ONLY = Variant.of(recipe="mxfp6", a_dtype="bf16")
FP6_VARIANTS = (
    FP6_WEIGHT_ONLY,
    Variant.of(recipe="mxfp6"),
    Variant.of(recipe="mxfp6", a_dtype="e2m1", b_dtype="e3m2"),
)
MICRO_VARIANTS = (MXFP8, MXFP4, NVFP4, *WEIGHT_ONLY)
# What `--all-kernels` looks up in the tables.
TABLE_VARIANTS = (
    *(replace(v, grouping=g) for g in ("none", "m") for v in (*MAIN_VARIANTS, *MICRO_VARIANTS)),
    *MIXED,
    *FP6_VARIANTS,
    ROUNDING,
)


def swizzled(plain):
    """By torch's formula. The padding is NaN in both types of scale, and must never be used."""
    rows, columns = plain.shape
    across = -(-columns // 4)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    places = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    flat = torch.full(
        (-(-rows // 128) * across * 512,), 255, dtype=torch.uint8, device=plain.device
    )
    flat[places.to(plain.device)] = plain.view(torch.uint8)
    return flat.view(plain.dtype)


def packed(codes):
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).contiguous().view(FP4)


def packed_fp6(codes):
    fours = (codes.unflatten(1, (codes.shape[1] // 4, 4)) << 6 * torch.arange(4)).sum(2)
    return (fours[..., None] >> 8 * torch.arange(3) & 255).flatten(1).to(torch.uint8)


def fp6_values(element):
    """By their codes, from the OCP's tables."""
    steps, smallest = {"e2m3": (8, 1 / 8), "e3m2": (4, 1 / 16)}[element]
    codes = torch.arange(32)
    normal = (steps + codes % steps) * 2.0 ** (codes // steps - 1)
    magnitudes = smallest * normal.where(codes >= steps, codes)
    return torch.cat([magnitudes, -magnitudes])


@dataclass
class Operand:
    """(rows, K)."""

    data: torch.Tensor
    values: torch.Tensor
    scale: torch.Tensor | None  # Plain.
    block: int

    @property
    def recipe(self):
        return getattr(ScalingType, f"BlockWise1x{self.block}")

    @property
    def swizzled(self):
        return self.data.new_empty(0) if self.scale is None else swizzled(self.scale)

    @property
    def exact(self):
        if self.scale is None:
            return self.values.double()
        factors = self.scale.float().double().repeat_interleave(self.block, dim=1)
        return self.values * factors[:, : self.values.shape[1]]


def operand(rows, k, dtype, recipe, device="cpu"):
    block = 16 if recipe == "nvfp4" else 32
    shape = (rows, -(-k // block))
    if dtype == "e2m1":
        codes = torch.randint(16, (rows, k), device=device)
        data, values = packed(codes), torch.tensor(E2M1, device=device)[codes]
    elif dtype in ("e2m3", "e3m2"):
        codes = torch.randint(64, (rows, k))
        data, values = packed_fp6(codes).to(device), fp6_values(dtype)[codes].to(device)
    else:
        values = integers(rows, k, limit=3, device=device)
        data = values.to(DTYPES[dtype])
    if recipe == "nvfp4":
        scale = (torch.randint(1, 4, shape, device=device) / 2).to(torch.float8_e4m3fn)
    else:
        scale = (2 ** integers(*shape, limit=1, device=device)).to(torch.float8_e8m0fnu)
    return Operand(data, values, None if dtype == "bf16" else scale, block)


@dataclass
class MicroCase(Case):
    left: Operand = None
    right: Operand = None

    def exact(self, alpha=1.0):
        bias = 0 if self.bias is None else self.bias.double()
        return alpha * (self.left.exact @ self.right.exact.t()) + bias

    def spelt_out(self, swizzle=True, global_scales=None):
        """The arguments of functional.scaled_mm."""
        layout = SwizzleType.SWIZZLE_32_4_4 if swizzle else SwizzleType.NO_SWIZZLE
        given = {
            "mat_a": self.a,
            "mat_b": self.b,
            "bias": self.bias,
            "output_dtype": self.out_dtype,
        }
        for side, own, factor in zip(
            "ab", (self.left, self.right), global_scales or (None,) * 2, strict=True
        ):
            levels = []
            if own.scale is not None:
                levels.append((own.swizzled if swizzle else own.scale, own.recipe, layout))
            if factor is not None:
                levels.append((factor, ScalingType.TensorWise, SwizzleType.NO_SWIZZLE))
            for i, name in enumerate(("scale", "scale_recipe", "swizzle")):
                given[f"{name}_{side}"] = [level[i] for level in levels]
        return given

    def check_with_global_scales(self, multiply=functional.scaled_mm, **options):
        factors = quarters(2, 1, device=self.a.device) * torch.tensor(
            [[1], [0.5]], device=self.a.device
        )
        result = multiply(**self.spelt_out(global_scales=tuple(factors), **options))
        self.assert_gives(result, self.exact(factors.prod().item()))


def micro_case(m, n, k, variant=NVFP4, device="cpu", bias=torch.bfloat16):
    left = operand(m, k, variant.a_dtype, variant.recipe, device)
    right = operand(n, k, variant.b_dtype, variant.recipe, device)
    return MicroCase(
        *(left.data, right.data.t(), left.swizzled, right.swizzled),
        None if bias is None else integers(n, limit=8, device=device).to(bias),
        *(DTYPES[variant.out_dtype], False, left, right),
    )


def quantized(x, granularity, **options):
    """NVFP4 gets a global scale of 1, so that its results can be used without one."""
    if granularity == "nvfp4":
        options.setdefault("global_scale", torch.ones(1, device=x.device))
    return fp8gemm.quantize(x, granularity, **options)
