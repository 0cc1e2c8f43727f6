"""What programs and stored files rely on. Entries may be added here, but never changed."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file

import fp8gemm
from fp8gemm._tools.cli import app

DATA = Path(__file__).with_name("data")


def functions():
    for module in (fp8gemm, fp8gemm.functional, fp8gemm.nn, fp8gemm.transformers):
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.ismodule(member) or not member.__module__.startswith("fp8gemm"):
                yield f"{module.__name__}.{name}"
                continue
            bare = (
                p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()
            )
            yield f"{module.__name__}.{name}{inspect.Signature(list(bare))}"


def operators():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fp8gemm::"))
    return (str(torch._C._get_schema(name, "")) for name in names)


def commands(command, words="fp8gemm"):
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")
    yield from (f"{words} {option}" for parameter in command.params for option in parameter.opts)
    yield words


def variables():
    sources = Path(fp8gemm.__file__).parent.rglob("*.py")
    return {name for path in sources for name in re.findall(r'"(FP8GEMM_\w+)"', path.read_text())}


def surface():
    return sorted(
        {*functions(), *operators(), *commands(typer.main.get_command(app)), *variables()}
    )


def test_the_public_surface_is_the_recorded_one():
    assert surface() == (DATA / "public.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("tensorwise", [-0.3105, 0.5664, 0.1797]),  # With an input_scale.
        ("rowwise", [-0.0669, 0.0981, 0.3594]),  # With an amax_cap.
        ("blockwise", [0.3789, 0.7188, 0.3633]),
    ],
)
def test_a_state_dict_of_format_1_loads_whole(recipe, expected):
    stored = load_file(DATA / "state_dict_format_1.safetensors")
    own = {key: tensor for key, tensor in stored.items() if key.startswith(recipe)}
    layer = fp8gemm.nn.Linear(144, 8, dtype=torch.bfloat16, recipe=recipe)
    model = torch.nn.ModuleDict({recipe: layer})
    model.load_state_dict(own)
    assert model.state_dict().keys() == own.keys()
    result = layer(torch.linspace(-1, 1, 144).bfloat16())
    assert result[:3].tolist() == pytest.approx(expected, rel=0.01)
