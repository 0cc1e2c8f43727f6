"""nn.report."""

import copy

import pytest
import torch
from cases import relative_error
from model_cases import logits, tiny

from fp8gemm.nn import convert, report

IDS = torch.arange(24)[None]


def test_it_says_what_is_fused_and_what_was_left():
    model = convert(tiny(), "blockwise")
    before = report(model)
    assert before["model.layers.0.mlp.up_proj"].fused == ("gated mlp",)
    assert "has not run" in before["model.layers.0.self_attn.q_proj"].left
    logits(model)
    rows = {name.rpartition(".")[2]: row for name, row in report(model).items()}
    assert rows["k_proj"][1:] == ("blockwise", ("joined", "norm"), None, None, None)
    assert rows["o_proj"].fused == ("residual",)
    assert (rows["gate_proj"].fused, rows["down_proj"].fused) == (
        ("gated mlp", "norm"),
        ("gated mlp", "residual"),
    )
    assert rows["lm_head"][1:4] == (None, (), "they are output heads")
    assert str(report(model)).splitlines()[-1].split()[:2] == ["lm_head", "wide"]


@pytest.mark.parametrize(("kind", "recipe"), [("llama", "rowwise"), ("mixtral", "mxfp4")])
def test_its_errors_are_those_of_converting_one_layer(kind, recipe):
    wide = tiny(kind).float() if recipe == "rowwise" else tiny(kind)
    model = convert(copy.deepcopy(wide), recipe)
    expected = logits(model)
    rows = report(model, IDS)
    assert torch.equal(logits(model), expected)
    for name in [name for name in rows if name.endswith(("v_proj", "down_proj", "experts"))]:
        one = convert(copy.deepcopy(wide), recipe, filter=lambda _, own, name=name: own == name)
        with torch.no_grad():
            true = relative_error(one(IDS).logits, wide(IDS).logits.double())
        assert rows[name].effect == pytest.approx(true, rel=0.35)


def test_the_layer_to_leave_wide_stands_out():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(3))).bfloat16()
    with torch.no_grad():  # Its large weights drown their neighbours, and meet only zeros.
        model[0].weight[::16], model[1].weight[:, ::16] = 0, 3
    rows = report(convert(model, "mxfp4"), torch.randn(32, 64).bfloat16())
    assert rows["1"].error > 3 * max(rows["0"].error, rows["2"].error)
