"""torchtitan builds its debug model through the converter, and that trains. `run` installs it."""

import pytest
import torch
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.llama3.flavors import build_model_config

from fp8gemm.torchtitan import Converter


@pytest.fixture(autouse=True)
def attention_with_gradients(monkeypatch):
    """Neither of torchtitan's kernels for it has a backward pass on the CPU."""

    def attend(self, *heads, **_):
        heads = (each.transpose(0, 1) for each in heads)
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return attended.transpose(0, 1)

    monkeypatch.setattr(FlexInnerAttention, "forward", attend)


def debug_model(*converters):
    options = {"parallelism": ParallelismConfig(), "seq_len": 128, "attn_backend": "flex"}
    model = build_model_config("debugmodel", converters=[*converters], **options).build()
    torch.manual_seed(0)
    model.init_states(buffer_device=torch.device("cpu"))
    return model


def losses(model):
    tokens, found = torch.arange(129) * 7 % 61, []
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(6):
        found.append(torch.nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]))
        found[-1].backward(), optimiser.step(), optimiser.zero_grad()
    return torch.stack(found).detach()


def converted_in(model):
    return [name for name, module in model.named_modules() if hasattr(module, "recipe")]


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_debug_model_follows_the_wide_ones_loss(recipe):
    wide, model = debug_model(), debug_model(Converter.Config(recipe=recipe))
    assert len(converted_in(model)) == 24 and "lm_head" not in converted_in(model)
    assert model.state_dict().keys() == wide.state_dict().keys()
    expected, found = losses(wide), losses(model)
    assert found[-1] < found[0] / 2 and not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)


def test_names_choose_the_layers():
    assert converted_in(debug_model(Converter.Config(fqns=["lm_head"]))) == ["lm_head"]
    with pytest.raises(ValueError, match="no linear layer"):
        debug_model(Converter.Config(fqns=["absent"]))
    with pytest.raises(ValueError, match="training takes"):
        debug_model(Converter.Config(recipe="nvfp4"))
