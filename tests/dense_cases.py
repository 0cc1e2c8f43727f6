"""Dense layers, and an FP64 oracle that shares no code with the product."""

from dataclasses import dataclass, replace

import torch
from expert_cases import ACTIVATIONS, MICRO_RECIPES, UNGATED, stack, through_fp8

import fp8gemm


def normalised(x, norm):
    x = x - x.mean(-1, keepdim=True) * (norm.kind == "layer")
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    x = x if norm.weight is None else x * (norm.weight.double() + norm.weight_offset)
    x = x if norm.bias is None else x + norm.bias.double()
    x = x if norm.scale is None else x * (norm.scale.double() + norm.scale_offset)
    return x if norm.shift is None else x + norm.shift.double()


def random_rows(rng, shape, device):
    """For all tokens, for each sample or for each token, in any type."""
    kept = rng.choice((0, min(1, len(shape) - 1), len(shape) - 1))
    sizes = (*shape[:kept], *[1] * (len(shape) - 1 - kept), shape[-1])
    dtype = rng.choice((torch.bfloat16, torch.float16, torch.float32))
    return torch.randn(*sizes[:-1], 3 * shape[-1], device=device).to(dtype).chunk(3, -1)[1]


def random_norm(rng, shape, device):
    def maybe(sizes):
        return random_rows(rng, sizes, device) if rng.random() < 0.6 else None

    weight, kind = maybe(shape[-1:]), rng.choice(("rms", "layer"))
    offsets = rng.choice((0.0, 1.0)) * (weight is not None), rng.choice((0.0, 1.0))
    return fp8gemm.Norm(weight, maybe(shape[-1:]), 0.25, kind, maybe(shape), maybe(shape), *offsets)


@dataclass
class Dense:
    """A linear layer if it has one matrix, and an MLP if it has two."""

    x: torch.Tensor
    recipe: str
    weights: tuple
    exact: tuple
    options: dict

    def but(self, x=None, **changes):
        return replace(self, x=self.x if x is None else x, options=self.options | changes)

    @property
    def is_gated(self):
        return len(self.exact[0]) == 2 * self.exact[-1].shape[1]

    def run(self, wrap=lambda function: function):
        if len(self.exact) == 2:
            return wrap(fp8gemm.gated_mlp if self.is_gated else fp8gemm.mlp)(
                self.x, *self.weights, **self.options
            )
        single = {"biases": "bias", "global_scales": "global_scale", "input_scales": "input_scale"}
        options = {single.get(k, k): v[0] if k in single else v for k, v in self.options.items()}
        return wrap(fp8gemm.linear)(self.x, *self.weights, **options)

    def oracle(self, x=None, rounds=True):
        """It rounds only the tokens, since the least difference before the second rounding would
        move values by a whole step of FP8."""
        get, none = self.options.get, (None, None)
        x = (self.x if x is None else x).double()
        norm = get("norm")
        if get("norm_weight") is not None:
            norm = fp8gemm.Norm(get("norm_weight"), eps=get("norm_eps", 1e-6))
        rows = (x if norm is None else normalised(x, norm)).reshape(-1, x.shape[-1])
        if rounds and self.recipe not in MICRO_RECIPES:
            width = 128 if self.recipe in ("blockwise", "1x128") else rows.shape[1]
            rows = through_fp8(rows, get("input_scales", none)[0], self.options, width)
        for index, weights in enumerate(self.exact):
            if index:
                given = get("input_scales", none)[1]
                limit = get("amax_cap", torch.inf) if given is None else 448 * given.item()
                name = get("activation", "silu" if self.is_gated else "gelu")
                rows = (
                    ACTIVATIONS[name](*rows.chunk(2, 1)) if self.is_gated else UNGATED[name](rows)
                )
                rows = rows.clamp(-limit, limit)
            bias = get("biases", none)[index]
            rows = rows @ weights.T + (0 if bias is None else bias)
        residual, gate = get("residual", torch.tensor(0)), None
        if isinstance(residual, fp8gemm.Residual):
            residual, gate = residual
        result = rows.view(*x.shape[:-1], rows.shape[1])
        return (result if gate is None else result * gate.double()) + residual.double()

    def is_right(self, result, slack=1.0):
        """The worst token counts. A norm may tip single tokens' values to the next step of FP8."""
        expected = self.oracle()
        assert (result.shape, result.dtype) == (expected.shape, self.x.dtype)
        rounds_again = len(self.exact) == 2 and self.recipe not in MICRO_RECIPES
        sizes = expected.norm(dim=-1)
        errors = (result - expected).norm(dim=-1) / sizes.clamp(min=sizes.mean())
        return bool((errors < slack * (0.065 if rounds_again else 0.015)).all())

    def with_anything_around(self, rng):
        residual, shape, device = self.options["residual"], self.x.shape, self.x.device
        gate = random_rows(rng, residual.shape, device) if rng.random() < 0.7 else None
        norm, residual = random_norm(rng, shape, device), fp8gemm.Residual(residual, gate)
        return self.but(self.x + 1, norm_weight=None, norm_eps=1e-6, norm=norm, residual=residual)

    def check(self, **options):
        assert self.is_right(self.run(**options))


def dense_layer(leading, recipe, device, hidden=272, width=256, gated=True, extras=True):
    """`extras` are biases, a norm and a residual. With `gated="no"` the MLP has no gate."""
    first = (width if gated == "no" else 2 * width, hidden, 3.0)
    sizes = [first, (hidden, width, 0.3)] if gated else [(width, hidden, 1.0)]
    stacks = [stack(1, n, k, recipe, device, size) for n, k, size in sizes]
    x, options = torch.randn(*leading, hidden, device=device).bfloat16(), {}
    if recipe in MICRO_RECIPES:
        options["global_scales"] = tuple(each[2] for each in stacks)
    if extras:
        options |= {
            "biases": tuple(torch.randn(n, device=device).bfloat16() for n, _, _ in sizes),
            "norm_weight": (torch.rand(hidden, device=device) + 0.5).bfloat16(),
            "norm_eps": 0.25,
            "residual": torch.randn(*leading, sizes[-1][0], device=device).bfloat16(),
        }
    weights = tuple(tensor[0] for each in stacks for tensor in each[:2])
    return Dense(x, recipe, weights, tuple(each[3][0] for each in stacks), options)


def norm_is_right(rng, device):
    shape = (
        *rng.choice(((), (7,), (2, 5), (2, 0), (2, 3, 4))),
        rng.choice((1, 40, 128, 200, 1303, 4096)),
    )
    dtype = rng.choice((torch.bfloat16, torch.float16, torch.float32))
    x, residual = ((torch.randn(shape, device=device) + 1).to(dtype) for _ in range(2))
    if len(shape) > 2 and rng.random() < 0.5:  # As heads lie in a joined product's result.
        x = torch.cat([residual, x], dim=-2)[..., shape[-2] :, :]
    residual, norm = rng.choice((None, residual)), random_norm(rng, shape, device)
    granularity = rng.choice((None, "rowwise", "1x128"))
    data, scale, total = fp8gemm.normalize(x, norm, granularity, residual=residual)
    expected = normalised(total.double(), norm)
    found = data if granularity is None else fp8gemm.dequantize(data, scale).reshape(shape)
    allowed = (0.064 if granularity else 0.004) * expected.abs() + 1e-3
    is_close = ((found - expected).abs() <= allowed).all()
    return bool(is_close) and torch.equal(total, x if residual is None else x + residual)
