"""Test data whose products are exact in FP32, and an FP64 oracle that shares no product code."""

from dataclasses import dataclass, replace

import torch

import fp8gemm
from fp8gemm._core.dispatch.layers import shipped_tables
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.problem import Variant
from fp8gemm._formats.elements import DTYPES

FAST = Variant.of(accumulation="fast")
ACCURATE = Variant.of()
BLOCKWISE = Variant.of(recipe="blockwise")
MAIN_VARIANTS = (FAST, ACCURATE, BLOCKWISE)
RARE_TYPES = (
    {"a_dtype": "e5m2"},
    {"b_dtype": "e5m2", "out_dtype": "fp16"},
    {"a_dtype": "e5m2", "b_dtype": "e5m2", "out_dtype": "fp32"},
    {"out_dtype": "e4m3"},
    {"out_dtype": "e5m2"},
)
GUARD = 16
ARCH = named_target().arch  # The GPU's, or the one that FP8GEMM_ARCH puts in its place.


def shipped_configs(variant):
    named = (config for table in shipped_tables(ARCH.name) for config in table.configs_for(variant))
    return [config for config in named if ARCH.why_illegal(config, variant) is None]


def shipped_table_name():
    """The one that serves dense FP8 products on this machine's Hopper card, or on a typical one."""
    return "sm90_h200.toml" if "H200" in named_target("sm90").card.split() else "sm90.toml"


def name_of(value):
    return str(value).replace(" ", "_")


def blocks(size):
    return -(-size // 128)


def integers(*shape, limit=2, device="cpu"):
    return torch.randint(-limit, limit + 1, shape, device=device).float()


def quarters(*shape, device="cpu"):
    """Scales that differ from their neighbours, and are mostly not powers of two."""
    return torch.randint(1, 8, shape, device=device) / 4


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def spread(scale, rows, columns):
    """A scale in its operand's shape."""
    scale = scale.double().reshape(1, 1) if scale.dim() < 2 else scale.double()
    for axis, size in ((-2, rows), (-1, columns)):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(128, dim=axis).narrow(axis, 0, size)
    return scale


@dataclass
class Case:
    a: torch.Tensor
    b: torch.Tensor
    scale_a: torch.Tensor
    scale_b: torch.Tensor
    bias: torch.Tensor | None
    out_dtype: torch.dtype
    fast: bool

    @property
    def arguments(self):
        return self.a, self.b, self.scale_a, self.scale_b, self.bias

    def but(self, **changes):
        return replace(self, **changes)

    def run(self, scale_result=None, **options):
        multiply = fp8gemm.scaled_bmm if 3 in (self.a.dim(), self.b.dim()) else fp8gemm.scaled_mm
        return multiply(*self.arguments, scale_result, self.out_dtype, self.fast, **options)

    def exact(self, alpha=1.0):
        a = self.a.double() * spread(self.scale_a, *self.a.shape[-2:])
        b = self.b.double() * spread(self.scale_b, *self.b.shape[-2:])
        return alpha * (a @ b) + (0 if self.bias is None else self.bias.double().unsqueeze(-2))

    def rounded(self, values):
        if self.out_dtype.itemsize == 1:
            limit = torch.finfo(self.out_dtype).max
            values = values.clamp(-limit, limit)
        return values.float().to(self.out_dtype)

    def assert_gives(self, result, expected=None):
        expected = self.rounded(self.exact() if expected is None else expected)
        assert result.dtype == self.out_dtype
        torch.testing.assert_close(result.float(), expected.float(), rtol=0, atol=0)

    def check(self, **options):
        self.assert_gives(self.run(**options))

    def check_in_guarded_window(self, alpha=1.0, beta=0.0, offset=GUARD, **options):
        """Writes into the middle of a NaN-filled buffer, all the rest of which has to stay so."""
        expected = self.exact(alpha)
        *batch, m, n = expected.shape
        shape = (*batch, m + 2 * GUARD, n + offset + GUARD)
        buffer = torch.full(shape, torch.nan, device=self.a.device).to(self.out_dtype)
        out = buffer[..., GUARD : GUARD + m, offset : offset + n]
        if beta:
            out.copy_(integers(*out.shape, limit=4, device=out.device))
            expected = expected + beta * out.double()
        assert self.run(out=out, alpha=alpha, beta=beta, **options) is out
        self.assert_gives(out, expected)
        assert buffer.float().isnan().sum() == buffer.numel() - out.numel()


def exact_case(m, n, k, variant=ACCURATE, device="cpu", bias=torch.bfloat16, batch=()):
    def scale(rows, block_rows):
        if variant.block_scaled:
            rows = rows if block_rows == 1 else blocks(rows)
            return quarters(*batch, rows, blocks(k), device=device)
        return quarters(*batch, rows if variant.recipe == "rowwise" else 1, 1, device=device)

    return Case(
        integers(*batch, m, k, device=device).to(DTYPES[variant.a_dtype]),
        integers(*batch, n, k, device=device).to(DTYPES[variant.b_dtype]).mT,
        scale(m, variant.block_rows[0]),
        scale(n, variant.block_rows[1]).mT,
        None if bias is None else integers(*batch, n, limit=8, device=device).to(bias),
        DTYPES[variant.out_dtype],
        variant.fast_accum,
    )


def random_case(m, n, k, variant=ACCURATE, device="cpu"):
    """Normal data and scales with full mantissas, where the order of sums shows."""
    case = exact_case(m, n, k, variant, device, bias=None)
    return case.but(
        a=torch.randn(m, k, device=device).to(case.a.dtype),
        b=torch.randn(n, k, device=device).to(case.b.dtype).t(),
        scale_a=torch.rand_like(case.scale_a) * 0.01 + 0.0137,
        scale_b=torch.rand_like(case.scale_b) + 0.5,
    )


def relative_error(result, expected, dim=None):
    return ((result.double() - expected).norm(dim=dim) / expected.norm(dim=dim)).max().item()


def window(tensor, top=8, left=16, pitch=1024):
    rows, columns = tensor.shape
    buffer = torch.full((top + rows + 8, pitch), torch.nan, device=tensor.device).to(tensor.dtype)
    return buffer[top : top + rows, left : left + columns].copy_(tensor)


LAYOUTS = {
    "row-major": lambda x: x.contiguous(),
    "column-major": lambda x: x.t().contiguous().t(),
    "window": window,
    "transposed window": lambda x: window(x.t()).t(),
    "one byte in": lambda x: window(x, left=1),
    "odd pitch": lambda x: window(x.t(), pitch=1001).t(),
    "no unit stride": lambda x: torch.stack([x, x], dim=-1)[..., 0],
}
