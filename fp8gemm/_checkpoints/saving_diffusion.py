"""diffusers' `save_pretrained` for frozen layers. Its config names our method, so that diffusers
alone refuses the folder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from .diffusion import file_tensors
from .saving import changed, check_gathered, frozen_layers, was_quantized


def save_pretrained(original: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
    layers = frozen_layers(model)
    if not layers and not any(map(was_quantized, model.modules())):
        return original(model, *given, **named)
    if named.get("use_flashpack"):
        raise ValueError("FlashPack would cast quantised weights without their scales")
    state = dict(model.state_dict())
    check_gathered(state)
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    for name, layer in layers.items():
        weights = layer.quantized_in("weight", state, f"{name}.")
        for key in layer.state_dict().keys() - {"bias"}:
            del state[f"{name}.{key}"]
        state |= file_tensors(name, weights, layer.recipe)
        if layer.input_scale is not None:
            state[f"{name}.input_scale"] = layer.input_scale.reshape(())
    if layers:
        usual = Counter(layer.recipe for layer in layers.values()).most_common(1)[0][0]
        others = {name: asdict(x.recipe) for name, x in layers.items() if x.recipe != usual}
        settings = {"quant_method": "fp8gemm", "recipe": asdict(usual), "other_recipes": others}
        config["quantization_config"] = settings
    own = {"_internal_dict": type(model.config)(config), "state_dict": lambda: state}
    with changed(model, hf_quantizer=None, **own):
        return original(model, *given, **named)
