"""A fused block does what its own `forward` would, whatever happens to it."""

import copy
import io
import random

import pytest
import torch
from cases import relative_error
from model_cases import logits, tiny, transformers
from torch.nn.functional import silu

from fp8gemm.nn import convert, restore
from fp8gemm.nn._fusion import Mlp

FACTOR = 1.0


def mlp(forward, **attributes):
    block = type("Mlp", (torch.nn.Module,), {"forward": forward})()
    block.gate_proj, block.up_proj, block.down_proj = (torch.nn.Linear(128, 128) for _ in range(3))
    for name, value in {
        "act": torch.nn.SiLU(),
        "dropout": torch.nn.Dropout(0.0),
        **attributes,
    }.items():
        setattr(block, name, value)
    return block


def assert_as_written(block, *others):
    x = 4 * torch.randn(16, 128)
    wide = restore(copy.deepcopy(block))
    results = []
    for each in (wide, block, *others):
        torch.manual_seed(1)
        results.append(each(x))
    assert max(relative_error(found, results[0].double()) for found in results[1:]) < 0.08


def in_place(m, x):
    inner = silu(m.gate_proj(x), inplace=True)
    inner *= m.up_proj(x)
    return m.down_proj(inner)


def written_out(m, x):
    gate = m.gate_proj(x)
    return m.down_proj(m.up_proj(x) * gate * torch.sigmoid(gate))


def reuses_what_it_changed(m, x):
    gate = m.gate_proj(x)
    return m.down_proj(m.up_proj(x) * gate.sigmoid_() * gate)


@pytest.mark.parametrize(
    ("forward", "is_fused"),
    [
        (lambda m, x: m.down_proj(m.up_proj(x) * m.act(m.gate_proj(x))), True),
        (lambda m, x: m.down_proj(silu(m.up_proj(x)) * m.gate_proj(x)), True),
        (lambda m, x: m.dropout(m.gate_proj(m.up_proj(x) * silu(m.down_proj(x)))), True),
        (in_place, True),
        (written_out, True),
        (reuses_what_it_changed, False),
        (lambda m, x: m.down_proj(m.up_proj(x) * silu(m.gate_proj(x))) + x, False),
        (lambda m, x: m.down_proj(m.up_proj(x) * silu(m.gate_proj(x))).mul_(2), False),
        (lambda m, x: m.down_proj(m.up_proj(2 * x) * silu(m.gate_proj(x))), False),
        (lambda m, x: m.down_proj(m.up_proj(x) * silu(m.gate_proj(x).clamp(max=1e9))), False),
        (lambda m, x: m.down_proj(m.up_proj(x) * silu(m.gate_proj(x)) * FACTOR), False),
        (
            lambda m, x: x if len(x) > 99 else m.down_proj(m.up_proj(x) * silu(m.gate_proj(x))),
            False,
        ),
        (
            lambda m, x: (
                x if random.random() > 1 else m.down_proj(m.up_proj(x) * silu(m.gate_proj(x)))
            ),
            False,
        ),
        (
            lambda m, x: (
                x
                if torch.is_inference_mode_enabled()
                else m.down_proj(m.up_proj(x) * silu(m.gate_proj(x)))
            ),
            False,
        ),
    ],
)
def test_only_what_its_operations_show_to_be_a_gated_mlp_is_fused(forward, is_fused):
    block = convert(mlp(forward), "rowwise")
    assert isinstance(block, Mlp) == is_fused
    assert_as_written(block)


@pytest.mark.parametrize(
    "name",
    [
        "silu",
        "swish",
        "gelu",
        "gelu_new",
        "gelu_fast",
        "gelu_python",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
    ],
)
def test_transformers_activations_are_known(name):
    block = mlp(
        lambda m, x: m.down_proj(m.act(m.gate_proj(x)) * m.up_proj(x)),
        act=transformers.activations.ACT2FN[name],
    )
    assert isinstance(convert(block, "rowwise"), Mlp)
    assert_as_written(block)


def test_a_parameter_that_starts_at_one():
    def forward(m, x):
        return m.down_proj(m.act(m.gate_proj(x)) * m.up_proj(x) * m.factor)

    block = convert(mlp(forward, factor=torch.nn.Parameter(torch.ones(()))), "rowwise")
    block.factor.data.fill_(3)
    assert_as_written(block)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "act", torch.nn.GELU()),
        lambda m: setattr(m, "act", torch.nn.Tanh()),
        lambda m: setattr(m, "function", torch.tanh),
        lambda m: setattr(m, "factor", 3.0),
        lambda m: setattr(m.dropout, "p", 0.5),
        lambda m: setattr(m.act, "forward", torch.tanh),
        lambda m: m.act.register_forward_hook(lambda _, __, result: -result),
        lambda m: setattr(type(m).__bases__[1], "forward", lambda m, x: m.up_proj(x)),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)  # Else no module follows a hook.
def test_it_follows_any_change(change, compiled):
    def forward(m, x):
        return m.down_proj(m.dropout(m.act(m.gate_proj(x))) * m.function(m.up_proj(x)) * m.factor)

    torch._dynamo.reset()
    block = convert(mlp(forward, factor=1.0, function=lambda x: x), "rowwise")
    run = torch.compile(block, backend="eager") if compiled else block
    assert isinstance(block, Mlp)
    run(torch.randn(16, 128))
    change(block)
    results = []
    for each in (run, restore(copy.deepcopy(block))):
        torch.manual_seed(1)
        results.append(each(torch.linspace(-9, 9, 2048).view(16, 128)))
    assert relative_error(results[0], results[1].double()) < 0.08


def test_dropout_is_fused_only_while_it_does_nothing(emulator):
    def forward(m, x):
        return m.down_proj(m.dropout(m.act(m.gate_proj(x)) * m.up_proj(x)))

    block = convert(mlp(forward, dropout=torch.nn.Dropout(0.5)), "rowwise")
    for training in (True, False, True, False):
        emulator.launched.clear()
        with torch.no_grad():
            block.train(training)(torch.randn(4, 128))
        assert ("activate" in emulator.launched) != training


@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_of_a_compiled_block_is_its_own_and_fused(request, way):
    torch._dynamo.reset()
    block, x = convert(tiny(), "rowwise").model.layers[0].mlp, torch.randn(4, 256).bfloat16()
    block.compile(backend="eager")
    with torch.no_grad():
        expected = block(x)
        emulator = request.getfixturevalue("emulator")
        if way == "pickle":
            torch.save(block, file := io.BytesIO())
        other = (
            torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            if way == "pickle"
            else copy.deepcopy(block)
        )
        block.load_state_dict(convert(tiny(), "rowwise").model.layers[0].mlp.state_dict())
        emulator.launched.clear()
        assert relative_error(other(x), expected.double()) < 0.03
    assert emulator.launched.count("gemm") == 2


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("gpt_oss", {"limit": 0.2}),
        ("gpt_oss", {"alpha": -3.0}),
        ("qwen3_moe", {"act_fn": torch.nn.Tanh()}),
    ],
)
def test_experts_follow_a_change_to_their_gate(kind, change):
    wide = tiny(kind)
    model = convert(copy.deepcopy(wide), "rowwise")
    x, ids = torch.randn(9, 256).bfloat16(), torch.tensor([[0, 1]] * 9)
    results = []
    for experts in (each.model.layers[0].mlp.experts for each in (model, wide)):
        for name, value in change.items():
            setattr(experts, name, value)
        results.append(experts(x, ids, torch.ones(9, 2).bfloat16()))
    assert relative_error(results[0], results[1].double()) < 0.1


def test_one_joined_gate_and_up_projection(emulator):
    model = convert(tiny("phi3"), "rowwise")
    assert relative_error(logits(model), logits(restore(copy.deepcopy(model)))) < 0.08
    assert "activate" in emulator.launched
