"""Dense layers, and an FP64 oracle that shares no code with the product."""

from dataclasses import dataclass, replace

import torch
from expert_cases import ACTIVATIONS, MICRO_RECIPES, stack, through_fp8

import fp8gemm


@dataclass
class Dense:
    """A linear layer if it has one matrix, and a gated MLP if it has two."""

    x: torch.Tensor
    recipe: str
    weights: tuple
    exact: tuple
    options: dict

    def but(self, x=None, **changes):
        return replace(self, x=self.x if x is None else x, options=self.options | changes)

    def run(self, wrap=lambda function: function):
        if len(self.exact) == 2:
            return wrap(fp8gemm.gated_mlp)(self.x, *self.weights, **self.options)
        single = {"biases": "bias", "global_scales": "global_scale", "input_scales": "input_scale"}
        options = {single.get(k, k): v[0] if k in single else v for k, v in self.options.items()}
        return wrap(fp8gemm.linear)(self.x, *self.weights, **options)

    def oracle(self, x=None, rounds=True):
        """It rounds only the tokens, since the least difference before the second rounding would
        move values by a whole step of FP8."""
        get, none = self.options.get, (None, None)
        x = (self.x if x is None else x).double()
        rows = x.reshape(-1, x.shape[-1])
        if get("norm_weight") is not None:
            mean = rows.square().mean(1, keepdim=True)
            rows = rows / (mean + get("norm_eps", 1e-6)).sqrt() * get("norm_weight").double()
        if rounds and self.recipe not in MICRO_RECIPES:
            width = 128 if self.recipe in ("blockwise", "1x128") else rows.shape[1]
            rows = through_fp8(rows, get("input_scales", none)[0], self.options, width)
        for index, weights in enumerate(self.exact):
            if index:
                given = get("input_scales", none)[1]
                limit = get("amax_cap", torch.inf) if given is None else 448 * given.item()
                rows = ACTIVATIONS[get("activation", "silu")](*rows.chunk(2, 1)).clamp(
                    -limit, limit
                )
            bias = get("biases", none)[index]
            rows = rows @ weights.T + (0 if bias is None else bias)
        return rows.view(*x.shape[:-1], rows.shape[1]) + get("residual", torch.tensor(0)).double()

    def is_right(self, result, slack=1.0):
        """The worst token counts. A norm may tip single tokens' values to the next step of FP8."""
        expected = self.oracle()
        assert (result.shape, result.dtype) == (expected.shape, self.x.dtype)
        rounds_again = len(self.exact) == 2 and self.recipe not in MICRO_RECIPES
        sizes = expected.norm(dim=-1)
        errors = (result - expected).norm(dim=-1) / sizes.clamp(min=sizes.mean())
        return bool((errors < slack * (0.065 if rounds_again else 0.015)).all())

    def check(self, **options):
        assert self.is_right(self.run(**options))


def dense_layer(leading, recipe, device, hidden=272, width=256, gated=True, extras=True):
    """With `extras` it has biases, a norm and a residual."""
    sizes = [(2 * width, hidden, 3.0), (hidden, width, 0.3)] if gated else [(width, hidden, 1.0)]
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
