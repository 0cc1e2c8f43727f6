"""Expert layers, and an FP64 oracle that shares no code with the product."""

import contextlib
from dataclasses import dataclass, replace
from unittest import mock

import torch
from cases import spread
from microscaled_cases import operand

import fp8gemm
from fp8gemm._core import dispatch
from fp8gemm._core.dispatch.layers import configs_in_tables
from fp8gemm._ops.experts import choice, lowering
from fp8gemm._support import settings

E4M3 = torch.float8_e4m3fn
FP8_RECIPES = ("tensorwise", "rowwise", "blockwise", "1x128")
MICRO_RECIPES = ("mxfp4", "nvfp4")


def at_most(x, limit):
    """Not through `clamp`, whose slope at the limit itself differs between versions of torch."""
    return torch.where(x > limit, limit, x)


def within(x, limit):
    return -at_most(-at_most(x, limit), limit)


def clamped(limit, rate, offset):
    return lambda g, u: (
        (g := at_most(g, limit)) * (rate * g).sigmoid() * (within(u, limit) + offset)
    )


def capped_silu(limit, *_):
    return lambda g, u: at_most(g * g.sigmoid(), limit) * within(u, limit)


def situ(limit, up_limit, *_):
    def gate(g, u):
        u = u if up_limit == torch.inf else up_limit * (u / up_limit).tanh()
        return limit * (g / limit).tanh() * g.sigmoid() * u

    return gate


WITH_LIMITS = {"clamped": clamped, "capped_silu": capped_silu, "situ": situ}
UNGATED = {
    "silu": lambda g: g * g.sigmoid(),
    "gelu": lambda g: g * (1 + (g / 2**0.5).erf()) / 2,
    "gelu_tanh": lambda g: g * (1 + (0.7978845608 * (g + 0.044715 * g**3)).tanh()) / 2,
    "quick_gelu": lambda g: g * (1.702 * g).sigmoid(),
    "relu": lambda g: g * (g > 0),
    "relu2": lambda g: g * g * (g > 0),
}
ACTIVATIONS = {name: lambda g, u, f=f: f(g) * u for name, f in UNGATED.items()}
ACTIVATIONS |= {"swiglu_oai": clamped(7, 1.702, 1), "clamped(2.5)": clamped(2.5, 1, 0)}
ACTIVATIONS |= {"situ(3)": situ(3, torch.inf), "situ(2, 4)": situ(2, 4)}
ACTIVATIONS["capped_silu(2)"] = capped_silu(2)


def stack(experts, n, k, recipe, device, size):
    """Data, scale, global scale and exact values, for results of about `size`."""
    size /= k**0.5
    if recipe in MICRO_RECIPES:
        each = [operand(n, k, "e2m1", recipe, device) for _ in range(experts)]
        data, scale = (
            torch.stack([t.view(torch.uint8) for t in parts]).view(parts[0].dtype)
            for parts in ([o.data for o in each], [o.swizzled for o in each])
        )
        factors = (torch.rand(experts, device=device) + 0.5) * size / 3
        return data, scale, factors, torch.stack([o.exact for o in each]) * factors[:, None, None]
    rows = {"tensorwise": 1, "blockwise": -(-n // 128)}.get(recipe, n)
    columns = 1 if recipe in ("tensorwise", "rowwise") else -(-k // 128)
    data = torch.randn(experts, n, k, device=device).to(E4M3)
    scale = (torch.rand(experts, rows, columns, device=device) + 0.5) * size
    return data, scale, None, data.double() * spread(scale, n, k)


def through_fp8(x, given, options, width=128):
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % width)).unflatten(1, (-1, width))
    scale = blocks.abs().amax(2, keepdim=True).clamp(1e-12, options.get("amax_cap")).float()
    scale = scale * (1 / 448) if given is None else given.float()
    scale = scale.log2().ceil().exp2() if options.get("scale_rounding") else scale
    rounded = (blocks.float() * scale.reciprocal()).clamp(-448, 448).to(E4M3).double() * scale
    return rounded.flatten(1)[:, : x.shape[1]]


@dataclass
class Layer:
    x: torch.Tensor
    weights: tuple
    ids: torch.Tensor
    shares: torch.Tensor
    exact: tuple
    options: dict
    exact_x: torch.Tensor | None = None  # If the tokens are quantised already.

    def but(self, **changes):
        own = {
            name: changes.pop(name) for name in ("x", "weights", "ids", "shares") if name in changes
        }
        return replace(self, **own, options=self.options | changes)

    def run(self, function=fp8gemm.moe):
        return function(self.x, *self.weights, self.ids, self.shares, **self.options)

    def oracle(self, segment):
        """It may round the tokens as the kernels do, in segments of that many values. It never
        rounds what follows, since the least difference before would move values by a whole step."""
        get, none = self.options.get, (None, None)

        def project(rows, index, expert, factors=1):
            given = get("input_scales", none)[index]
            if segment and index == 0 and self.exact_x is None:
                rows = through_fp8(rows, given, self.options, segment)
            limit = get("amax_cap", torch.inf) if given is None else 448 * given.item()
            rows = rows.clamp(-limit, limit) * factors
            bias = get("biases", none)[index]
            return rows @ self.exact[index][expert].T + (0 if bias is None else bias[expert])

        x = self.x.reshape(-1, self.x.shape[-1]).double()
        x = x if self.exact_x is None else self.exact_x
        out, ids = torch.zeros_like(x), self.ids.reshape(len(x), self.ids.shape[-1])
        for expert in set(ids.unique().tolist()) & set(range(len(self.exact[0]))):
            tokens, slots = (ids == expert).nonzero().T
            shares = self.shares.reshape(ids.shape)[tokens, slots, None].double()
            before, after = (shares, 1) if get("weigh_inputs") else (1, shares)
            both, name = project(x[tokens], 0, expert, before), get("activation", "silu")
            inner = (
                ACTIVATIONS[name](*both.chunk(2, 1)) if get("gated", True) else UNGATED[name](both)
            )
            out.index_add_(0, tokens, project(inner, 1, expert) * after)
        return out

    def error(self, result):
        """The worst token's, relative to the typical one's size or to its own if that is more.

        Few tokens stay wide, and fast sums take whole rows, so the nearest oracle counts.
        """
        if result.numel() == 0:
            return 0.0
        wide = self.weights[0].dtype != E4M3
        may_be_wide = not {"input_scales", "amax_cap", "scale_rounding"} & self.options.keys()
        whole_rows = [self.x.shape[-1]] * self.options.get("use_fast_accum", False)
        errors = []
        for segment in [128, *whole_rows] * (not wide) + [0] * may_be_wide:
            expected = self.oracle(segment)
            sizes = expected.norm(dim=1)
            off = (result.reshape(expected.shape) - expected).norm(dim=1)
            errors.append((off / sizes.clamp(min=sizes.mean() + 1e-30)).max().nan_to_num(9).item())
        return min(errors)

    def check_every_product(self):
        """With each that the tables have, as its first and as its second."""
        counts, turn = [1], 0

        def pick(products):
            counts.append(len(products))
            return products[turn % len(products)]

        while turn < max(counts):
            with choosing(pick):
                self.check()
            turn += 1
        return turn

    @property
    def tolerance(self):
        """e4m3 moves a value by at most 6%."""
        rounds = self.weights[0].dtype == E4M3 or self.options.get("activations") == "fp8"
        return (0.065 if self.weights[0].dtype == E4M3 else 0.12) if rounds else 0.015

    def check(self, result=None):
        result = self.run() if result is None else result
        assert (result.shape, result.dtype) == (self.x.shape, self.x.dtype)
        assert self.error(result) < self.tolerance


def expert_layer(
    tokens,
    experts=6,
    top_k=2,
    hidden=272,
    width=256,
    recipe="blockwise",
    device="cpu",
    bias=False,
    gated=True,
):
    first = stack(experts, (1 + gated) * width, hidden, recipe, device, 3.0)
    second = stack(experts, hidden, width, recipe, device, 0.3)
    scores, ids = torch.randn(tokens, experts, device=device).topk(top_k)
    options = {"global_scales": (first[2], second[2])} if recipe in MICRO_RECIPES else {}
    options |= {} if gated else {"gated": False}
    if bias:
        sizes = ((1 + gated) * width, hidden)
        options["biases"] = tuple(torch.randn(experts, n, device=device).bfloat16() for n in sizes)
    x = torch.randn(tokens, hidden, device=device).bfloat16()
    weights = (*first[:2], *second[:2])
    return Layer(x, weights, ids, scores.softmax(1), (first[3], second[3]), options)


def quantized_already(layer, granularity):
    """The layer with the values that its tokens have in FP8; their codes; and their scales."""
    codes, scale = fp8gemm.quantize(layer.x, granularity)
    exact = codes.double() * spread(scale, *codes.shape)
    return replace(layer, exact_x=exact), codes, scale


def batched(layer, counts, granularity=None):
    """Deals the tokens out to the experts. Returns a check of `masked_moe` on them."""
    experts, device, x, options = len(counts), layer.x.device, layer.x, {}
    if granularity is not None:
        layer, x, scale = quantized_already(layer, granularity)
        options["x_scale"] = scale.unflatten(0, (experts, -1))
    x = x.clone().unflatten(0, (experts, -1))
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    counted = torch.arange(x.shape[1], device=device) < counts[:, None]
    x.copy_(x.float().where(counted[..., None], torch.nan))
    ids = torch.arange(experts, device=device)[:, None].where(counted, -1).view(-1, 1)
    routed = layer.but(ids=ids, shares=torch.ones_like(ids).float())

    def check(function=fp8gemm.masked_moe, slack=1, **more):
        out = layer.x.new_full(x.shape, 7)
        function(x, *layer.weights, counts, out=out, **layer.options, **options, **more)
        assert (out[~counted] == 7).all()
        assert routed.error(out * counted[..., None]) < slack * layer.tolerance

    return check


@contextlib.contextmanager
def choosing(pick):
    """Inside, `pick` chooses each product from a list of all that the tables have for it. The first
    one's has those with a fused gate first."""

    def choose(layer, pairs, target):
        def candidates(*problems):
            return [
                choice.Product(problem, dispatch.choose(problem, target, config).config)
                for problem in filter(None, problems)
                for config in configs_in_tables(target, problem.variant)
            ]

        plain, fused, second = choice.problems_of(layer, pairs)
        return pick(candidates(fused, plain)), pick(candidates(second))

    settings.count("table_version", 1)
    with mock.patch.object(lowering, "choose_products", choose):
        yield
    settings.count("table_version", 1)
