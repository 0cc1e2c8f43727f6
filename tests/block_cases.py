"""Blocks as users write them, with names of their own."""

import copy

import torch
from torch.nn import functional

import fp8gemm

WIDTH = 128


class Rms(torch.nn.Module):
    def __init__(self, offset=0.0):
        super().__init__()
        self.gain, self.offset = torch.nn.Parameter(torch.rand(WIDTH) + 0.5), offset

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (wide * (self.offset + self.gain.float())).type_as(x)


def block(forward, recipe="rowwise", device="cpu"):
    """A converted one, and the same with its weights' values in FP64. `a` to `f` are square."""
    wide = type("Own", (torch.nn.Module,), {"forward": forward})()
    for name in "abcdef":
        setattr(wide, name, torch.nn.Linear(WIDTH, WIDTH))
        torch.nn.init.normal_(getattr(wide, name).weight, std=WIDTH**-0.5)
    wide.layer_norm, wide.rms, wide.gemma = torch.nn.LayerNorm(WIDTH), Rms(), Rms(1.0)
    wide.wide = torch.nn.Linear(2 * WIDTH, WIDTH)
    wide.twice = torch.nn.Linear(WIDTH, 2 * WIDTH)
    wide.bare_norm = torch.nn.LayerNorm(WIDTH, elementwise_affine=False)
    wide.head_norm = torch.nn.RMSNorm(WIDTH // 2, eps=1e-6)
    for vector in wide.layer_norm.parameters():
        torch.nn.init.normal_(vector, 1, 0.3)
    model = fp8gemm.nn.convert(wide.to(device, torch.bfloat16).eval(), recipe)
    return model, fp8gemm.nn.restore(copy.deepcopy(model).cpu()).double()


def heads(x):
    return x.view(*x.shape[:-1], 2, -1).transpose(1, 2)


def attend(m, h):
    mixed = functional.scaled_dot_product_attention(heads(m.a(h)), heads(m.b(h)), heads(m.c(h)))
    return m.d(mixed.transpose(1, 2).reshape(h.shape))


def encoder(m, x, _):
    x = x + attend(m, m.layer_norm(x))
    return m.f(functional.gelu(m.e(m.layer_norm(x)))) + x


def gated_in_the_open(m, x, _):
    h = m.gemma(x)
    gate, up = m.a(h), m.b(h)
    return x + m.c(up * gate * gate.sigmoid())


def gated_by_slices(m, x, _):
    both = m.twice(x)
    return m.a(functional.silu(both[..., :WIDTH]) * both[..., WIDTH:])


def gated_with_limits(m, x, _):
    gate, up = m.a(x), m.b(x)
    x = m.c(functional.silu(gate.clamp(max=0.5)) * up.clamp(min=-0.5, max=0.5))
    gate, up = m.d(x), m.e(x)
    return m.f(0.25 * torch.tanh(gate / 0.25) * torch.sigmoid(gate) * up)


def written_out(m, x, _):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    h = m.a((centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()).to(x.dtype))
    h = m.b(0.5 * h * (1 + torch.tanh(0.7978845608 * (h + 0.044715 * h**3))))
    h += x
    return h


def modulated(m, x, condition):
    shift, scale, gate = condition[:, None].chunk(3, -1)
    h = m.bare_norm(x) * (1 + scale) + shift
    return x + gate * m.b(functional.relu(m.a(h)).square())


def modulated_in_fp32(m, x, condition):
    shift, scale, gate = condition[:, None].float().chunk(3, -1)
    h = (functional.layer_norm(x.float(), (WIDTH,)) * (1 + scale) + shift).type_as(x)
    return (x.float() + m.b(functional.silu(m.a(h))) * gate).type_as(x)


def attention_beside_the_mlp(m, x, _):
    h = m.bare_norm(x)
    inner = functional.gelu(m.d(h), approximate="tanh")
    mixed = functional.scaled_dot_product_attention(heads(m.a(h)), heads(m.b(h)), heads(m.c(h)))
    return x + m.wide(torch.cat([mixed.transpose(1, 2).flatten(2), inner], dim=2))


# Each with the calls that it needs. A word after a plus is what a call has fused.
FUSABLE = {
    encoder: ["qkv_linear+norm", "linear+residual", "mlp+norm+residual"],
    gated_in_the_open: ["gated_mlp+norm+residual"],
    gated_by_slices: ["gated_mlp"],
    gated_with_limits: ["gated_mlp"] * 2,
    written_out: ["mlp+norm+residual"],
    modulated: ["mlp+norm+residual+gate"],
    modulated_in_fp32: ["mlp+norm+residual+gate"],
}


def inputs(device="cpu", tokens=20):
    sizes = (2, tokens, WIDTH), (2, 3 * WIDTH)
    return [torch.randn(size, device=device).bfloat16() for size in sizes]


def describe(op, arguments):
    has = {
        "norm": arguments.get("norm_kind"),
        "residual": arguments.get("residual"),
        "gate": arguments.get("residual_gate"),
    }
    return "+".join([op.name, *(word for word, value in has.items() if value is not None)])


def assert_as_written(run, wide, given, tolerance=0.07):
    """Also what it leaves in its inputs."""
    exact = [tensor.cpu().double() for tensor in given]
    with torch.no_grad():
        results = run(*given), wide(*exact)
    leaves = (
        torch.utils._pytree.tree_leaves(each) for each in zip(results, (given, exact), strict=True)
    )
    for found, expected in zip(*leaves, strict=True):
        assert type(found) is torch.Tensor and found.shape == expected.shape
        assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


def writes_its_input_between(m, x, _):
    first, second = m.layer_norm(x), m.rms(x)
    x += m.a(first)
    x.mul_(2)
    return m.b(second) + x, m.c(first)


def writes_through_a_view(m, x, _):
    h, product = m.layer_norm(x), m.a(x)
    inner = functional.gelu(product)
    x.view(-1, WIDTH)[::2] = 0
    product.transpose(0, 1).data.zero_()
    return m.b(h), m.c(inner), product


def writes_between_two_readers(m, x, _):
    h = m.rms(x)
    q = heads(m.a(h))
    h[:, 0] = 3
    return q, heads(m.b(h))


def writes_what_a_layer_read(m, x, condition):
    h, gate = x.sin(), condition[:, None, :WIDTH]
    branch = gate * m.a(h)
    h.zero_(), gate.zero_()
    return x + branch


def writes_the_residual(m, x, _):
    residual = x.cos()
    total = residual + m.a(x)
    residual.zero_()
    return total


def writes_a_result_that_has_a_view(m, x, _):
    h = m.a(x)
    view = heads(h)
    h += x
    return view, h


def uses_the_inner_values_too(m, x, _):
    h = m.rms(x)
    inner = functional.relu(product := m.a(h), inplace=True)
    return m.b(inner) + h, product, inner


def counts_on_contiguous_results(m, x, _):
    q, k, v = m.a(x), m.b(x).view(-1, 64), m.c(x).view(2, -1, 2, 64)
    assert q.is_contiguous() and v.is_contiguous()
    return q.view(-1), k, v.view(-1)


def only_looks_like_the_patterns(m, x, condition):
    other = condition[:, None, :WIDTH]
    by_tokens = x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)
    of_another = x * torch.rsqrt((2 * x).pow(2).mean(-1, keepdim=True) + 1e-6)
    return (
        m.a(by_tokens),
        m.b(of_another),
        m.d(functional.silu(m.c(x)) * m.e(x.flip(1))),
        m.f(functional.gelu(m.e(x)) * 1.5),
        torch.add(x, m.a(x), alpha=3) - m.b(x),
        x[:1] + m.c(x),
        m.d(m.rms(x) * other * other + other + other),
        x + m.f(x) * x[:, :, :1],
        m.a(x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1)),
    )


def changes_modes(m, x, _):
    h = m.a(m.rms(x))
    with torch.autocast(x.device.type, torch.float16):
        first = h.sin()
    with torch.inference_mode():
        return first, m.b(h) + x


TRICKY = (
    *(writes_its_input_between, writes_through_a_view, writes_between_two_readers),
    *(writes_what_a_layer_read, writes_the_residual, writes_a_result_that_has_a_view),
    attention_beside_the_mlp,
    *(uses_the_inner_values_too, counts_on_contiguous_results, only_looks_like_the_patterns),
)
