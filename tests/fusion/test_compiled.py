"""Inductor's graphs get the same fusions."""

import pytest
import torch
from block_cases import FUSABLE, TRICKY, assert_as_written, block, describe, encoder, inputs
from model_cases import logits, tiny
from torch._inductor.utils import fresh_cache

import fp8gemm
from fp8gemm._fusion import fx_nodes, inductor


@pytest.fixture
def calls(monkeypatch):
    """Our operators in the rewritten graphs. On a CPU those run as they are, which spares g++."""
    made = []

    def note(graph):
        for node in graph.nodes:
            if op := fx_nodes.op_of(node):
                made.append(describe(op, fx_nodes.arguments_of(node)))
            elif getattr(node.target, "namespace", "") == "fp8gemm":
                made.append(node.target.overloadpacket.__name__)

    torch._dynamo.reset()
    rewrite = inductor.rewrite
    monkeypatch.setattr(inductor, "rewrite", lambda graph: rewrite(graph) or note(graph))
    with fresh_cache():
        yield made


def compiled(model, device, **options):
    def rewritten(graph, _):
        from torch._inductor.fx_passes.post_grad import view_to_reshape

        view_to_reshape(graph)
        inductor.rewrite(graph.graph)
        graph.graph.lint()
        graph.recompile()
        return graph

    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    backend = aot_autograd(fw_compiler=rewritten, decompositions=select_decomp_table())
    return torch.compile(
        model, fullgraph=True, backend=backend if device == "cpu" else "inductor", **options
    )


@pytest.mark.parametrize("forward", FUSABLE)
@pytest.mark.parametrize("dynamic", [False, True])
def test_what_is_fused(device, calls, forward, dynamic):
    (model, wide), given = block(forward, device=device), inputs(device)
    if dynamic:
        torch._dynamo.mark_dynamic(given[0], 1)
    assert_as_written(compiled(model, device), wide, given)
    assert calls == FUSABLE[forward]


@pytest.mark.parametrize("forward", [f for f in TRICKY if "through_a_view" not in f.__name__])
def test_it_does_what_it_was_written_to_do(device, calls, forward):
    model, wide = block(forward, device=device)
    assert_as_written(compiled(model, device), wide, inputs(device))


def test_tokens_that_several_calls_read_are_normalised_once_after_their_sum(device, calls):
    def forward(m, x, other):
        h = m.rms(total := x + other)
        return m.b(torch.relu(m.a(h))) * m.c(h), total

    model, wide = block(forward, device=device)
    assert_as_written(compiled(model, device), wide, [inputs(device)[0] for _ in range(2)])
    assert calls == ["normalize", "mlp", "linear"]


@pytest.mark.parametrize(
    "recipe", ["blockwise", pytest.param("mxfp4", marks=pytest.mark.microscaled)]
)
def test_inductor_itself_runs_the_rewrite(device, calls, recipe):
    model, wide = block(encoder, recipe, device)
    assert_as_written(torch.compile(model, fullgraph=True), wide, inputs(device))
    assert calls == FUSABLE[encoder]


@pytest.mark.parametrize(
    ("kind", "mlp"), [("llama", "gated_mlp"), ("phi3", "gated_mlp"), ("gpt2", "mlp")]
)
def test_transformers_layers(device, calls, kind, mlp):
    model = fp8gemm.nn.convert(tiny(kind).to(device), "rowwise")
    expected = logits(model)
    assert (logits(compiled(model, device)) - expected).norm() < 0.05 * expected.norm()
    first = "qkv_linear" if kind == "llama" else "linear"
    assert calls == [f"{first}+norm", "linear+residual", f"{mlp}+norm+residual"]
