"""A block is fused in eager mode by what it computes, and still does what it was written to do."""

import copy
import gc
import inspect
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from block_cases import (
    FUSABLE,
    TRICKY,
    assert_as_written,
    attend,
    block,
    changes_modes,
    describe,
    encoder,
    heads,
    inputs,
)
from cases import relative_error
from torch.nn import functional

import fp8gemm
from fp8gemm._fusion import scopes
from fp8gemm._ops.dense.op import DenseOp
from fp8gemm.nn._fusion import Block


@pytest.fixture(params=["gpu", "host"])
def pace(request, monkeypatch):
    monkeypatch.setattr(scopes, "is_bound_by_the_host", lambda *_: request.param == "host")


@pytest.fixture
def calls(monkeypatch):
    made, by_name = [], DenseOp.by_name

    def noting(op, arguments):
        count, result = len(made), by_name(op, arguments)
        made[count:] = [describe(op, arguments)]  # Without the calls of which it is composed.
        return result

    monkeypatch.setattr(DenseOp, "by_name", noting)
    return made


@pytest.mark.parametrize("forward", FUSABLE)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("pace", ["gpu"], indirect=True)
def test_what_is_fused(anywhere, pace, calls, forward, recipe):
    (model, wide), given = block(forward, recipe, anywhere), inputs(anywhere, 130)
    with torch.inference_mode():
        first, second = model(*given), model(*given)
    assert calls == 2 * FUSABLE[forward] and torch.equal(first, second)
    assert_as_written(model, wide, given)


@pytest.mark.parametrize("forward", [*FUSABLE, *TRICKY, changes_modes])
@pytest.mark.parametrize(
    "recipe", ["rowwise", pytest.param("nvfp4", marks=pytest.mark.microscaled)]
)
def test_it_does_what_it_was_written_to_do(anywhere, pace, forward, recipe):
    model, wide = block(forward, recipe, anywhere)
    for _ in range(2):  # The second call knows which layers go together.
        assert_as_written(model, wide, inputs(anywhere))


@pytest.mark.parametrize("pace", ["host"], indirect=True)
def test_a_hurried_block_joins_its_layers_and_repeats_its_bits(anywhere, pace, calls):
    (model, _), given = (
        block(lambda m, x, _: attend(m, m.rms(x)) + x, device=anywhere),
        inputs(anywhere),
    )
    with torch.inference_mode():
        first, *others = (model(*given) for _ in range(3))
    assert calls == ["qkv_linear"] * 3 and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("pace", ["gpu"], indirect=True)
def test_attention_is_left_alone_once_its_layers_are_known(anywhere, pace, calls):
    def forward(m, x, _):
        h = m.bare_norm(x)
        inner = functional.gelu(m.d(h))
        q, k, v = (layer(h).unflatten(-1, (2, -1)) for layer in (m.a, m.b, m.c))
        m.saw = type(q)
        q, k, v = (each.transpose(1, 2) for each in (m.head_norm(q), m.head_norm(k), v))
        mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        both = torch.cat([mixed, inner], dim=2)
        if m.erases:
            mixed.zero_()
        return x + m.wide(both)

    (model, wide), given = block(forward, device=anywhere), inputs(anywhere, 130)
    model.erases = wide.erases = False
    with torch.inference_mode():
        assert torch.equal(model(*given), model(*given)) and model.saw is torch.Tensor
    assert calls == 2 * ["qkv_linear+norm", "mlp+norm+residual"]
    model.erases = wide.erases = True
    assert_as_written(model, wide, given)


def test_a_view_that_a_slice_allows_only_with_one_token(pace):
    def forward(m, x, _):
        q, k = (layer(x).view(-1, 1, 64).transpose(1, 2) for layer in (m.a, m.b))
        return q @ k.mT

    model, wide = block(forward)
    for tokens in (1, 1, 5):
        assert_as_written(model, wide, [each[:1] for each in inputs(tokens=tokens)])


def test_layers_that_stop_sharing_their_tokens(pace):
    def forward(m, x, _):
        q, k = heads(m.a(x)), heads(m.b(x if m.shares else 2 * x))
        return q @ k.mT

    model, wide = block(forward)
    for model.shares in (True, True, False, False, True):
        wide.shares = model.shares
        assert_as_written(model, wide, inputs())


def test_a_norm_follows_its_attributes_and_its_parameters(pace):
    model, wide = block(lambda m, x, _: m.a(m.gemma(x)) + m.b(x))
    for change in (
        lambda m: None,
        lambda m: setattr(m.gemma, "offset", -3.0),
        lambda m: m.gemma.gain.data.neg_(),
        lambda m: setattr(m.gemma, "gain", torch.nn.Parameter(m.gemma.gain[:1])),
        lambda m: setattr(m, "gemma", torch.nn.Tanh()),
    ):
        change(model), change(wide)
        assert_as_written(model, wide, inputs())


def test_what_a_block_keeps_or_raises_with_is_an_ordinary_tensor():
    def forward(m, x, _):
        m.kept = [m.a(m.rms(x)), x]
        raise KeyError

    (model, wide), given = block(forward), inputs()
    for each, arguments in ((model, given), (wide, [t.double() for t in given])):
        with torch.no_grad(), pytest.raises(KeyError):
            each(*arguments)
    assert_as_written(lambda *_: model.kept, lambda *_: wide.kept, given)


def test_no_tensor_waits_for_the_garbage_collector():
    model, _ = block(encoder)
    with torch.no_grad():
        model(*inputs())
        gc.collect(), gc.disable()
        try:
            given = inputs()
            storages = [weakref.ref(t.untyped_storage()) for t in (given[0], model(*given))]
            del given
            assert not any(storage() for storage in storages)
        finally:
            gc.enable()


def test_a_hook_sees_ordinary_tensors_and_gradients_flow(calls):
    (model, wide), given, seen = block(encoder), inputs(), []
    with model.layer_norm.register_forward_hook(lambda _, x, y: seen.extend([*x, y])):
        assert_as_written(model, wide, given)
    assert {*map(type, seen)} == {torch.Tensor} and not calls
    for each, dtype in ((model, torch.bfloat16), (wide, torch.float64)):
        each(*(t.to(dtype) for t in given)).square().sum().backward()
    found, expected = (each.layer_norm.weight.grad for each in (model, wide))
    assert (found - expected).norm() < 0.1 * expected.norm()


@torch._dynamo.config.patch(recompile_limit=3)  # For two types, and the first strides.
def test_a_block_that_calls_a_compiled_function(pace):
    torch._dynamo.reset()
    inner = torch.compile(lambda q, k, x: (q @ k.mT, x.sin()), backend="eager", fullgraph=True)
    model, wide = block(lambda m, x, _: inner(heads(m.a(x)), heads(m.b(x)), x))
    for _ in range(5):
        assert_as_written(model, wide, inputs())


def test_a_block_that_calls_an_extension_is_left_alone():
    def forward(m, x, _):
        return Foreign.apply(m.a(x)) + m.b(x)

    assert not isinstance(block(forward)[0], Block)
    assert isinstance(block(lambda m, x, _: m.a(x) * math.pi)[0], Block)


class Foreign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)


def test_threads_share_a_block(pace):
    (model, _), given = block(encoder), inputs()
    run = torch.no_grad()(lambda _: model(*given))
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, run(0)) for result in pool.map(run, range(16)))


def test_it_keeps_its_signature():
    assert list(inspect.signature(block(encoder)[0].forward).parameters) == ["x", "_"]


@pytest.mark.gpu
def test_a_result_that_is_first_used_on_another_stream(pace):
    side = torch.cuda.Stream()

    def forward(m, x, _):
        if not x.is_cuda:
            return (y := attend(m, x)).sin(), y.cos()
        y = attend(m, x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            first = y.sin()
        second = y.cos()
        torch.cuda.current_stream().wait_stream(side)
        return first, second

    assert_as_written(*block(forward, device="cuda"), inputs("cuda"))


@pytest.mark.gpu
def test_after_warm_up_a_block_needs_no_new_kernel(pace, monkeypatch):
    model, _ = block(encoder, "blockwise", "cuda")
    fp8gemm._core.runtime.library.load.cache_clear()
    fp8gemm._core.runtime.steps._product_step.cache_clear()
    fp8gemm.warm_up(model)
    monkeypatch.setattr(fp8gemm._core.build, "obtain", lambda unit: pytest.fail(unit.name))
    with torch.no_grad():
        assert all(model(*inputs("cuda", count)).isfinite().all() for count in (3, 77, 3001))


class QueriesFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (torch.nn.Linear(128, n) for n in (128, 64, 64))

    def forward(self, x, other=None, changes=False):
        queries = self.q_proj(x).sin()
        x = x.mul_(2) if changes else x if other is None else other
        return queries + torch.cat([self.k_proj(x).view(-1, 64), self.v_proj(x).cos()], -1)


@pytest.mark.parametrize("way", ["same", "other", "changed"])
def test_keys_and_values_join_queries_that_were_needed_before_them(anywhere, pace, calls, way):
    model = fp8gemm.nn.convert(QueriesFirst().to(anywhere, torch.bfloat16), "rowwise")
    wide, (x, other) = fp8gemm.nn.restore(copy.deepcopy(model)), torch.randn(2, 130, 128).bfloat16()
    rest = (other.to(anywhere) if way == "other" else None, way == "changed")
    for _ in range(2):
        calls.clear()
        with torch.no_grad():
            found, expected = (each(x.to(anywhere, copy=True), *rest) for each in (model, wide))
        assert relative_error(found, expected.double()) < 0.05
        assert way != "same" or calls == ["qkv_linear"]
    assert ("joined" in fp8gemm.nn.report(model)["q_proj"].fused) == (way == "same")
