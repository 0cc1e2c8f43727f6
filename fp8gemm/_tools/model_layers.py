"""The weights of a model of transformers or diffusers, which is built on the meta device."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._fusion.experts import arrangements_of, holds_experts
from .._fusion.facts import Finding
from .._fusion.modules import mlp_in
from .._fusion.roles import joined_groups

_MAX_LAYERS = 1024
_TASKS = ("CausalLM", "ImageTextToText", "Seq2SeqLM", "")
_TOP_K = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")

# How servers divide layers among tensor-parallel ranks, and which they run as one.
_BY_OUTPUTS = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "qkv", "query_key_value", "c_attn", "q", "k", "v"),
    *("q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1", "c_fc"),
    *("dense_h_to_4h", "wi", "wi_0", "wi_1", "lm_head"),
}
_BY_INPUTS = {"o_proj", "out_proj", "dense", "c_proj", "o", "down_proj", "w2", "fc2", "wo"}
_BY_INPUTS.add("dense_4h_to_h")


class Weight(NamedTuple):
    """A matrix; or with a `width`, a whole MLP from K values to N, or a layer of those."""

    n: int
    k: int
    width: int = 0
    experts: int = 0
    top_k: int = 0
    is_gated: bool = True
    beside: int = 0  # How many further values its last product reads.


def build_empty(config: dict[str, Any]) -> Any:
    """No code or file is fetched."""
    if "_class_name" in config:
        return _build_diffusion_model(config)
    try:
        import transformers
    except ImportError:
        raise ValueError("--model needs transformers: pip install transformers") from None
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers does not know the model_type {kind!r}")
    settings = _plain(config)
    try:
        parsed = transformers.CONFIG_MAPPING[kind].from_dict(settings)
        autos = (getattr(transformers, f"AutoModel{task and 'For'}{task}") for task in _TASKS)
        auto = next(auto for auto in autos if type(parsed) in auto._model_mapping)
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return auto.from_config(parsed, trust_remote_code=False, attn_implementation="eager")
    except Exception as error:  # Its models check their settings in every possible way.
        raise ValueError(f"transformers cannot build the model: {error!r}") from None


def _build_diffusion_model(config: dict[str, Any]) -> Any:
    try:
        import diffusers
    except ImportError:
        raise ValueError("this model needs diffusers: pip install diffusers") from None
    kind = getattr(diffusers.models, str(name := config["_class_name"]), None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise ValueError(f"diffusers has no model of the class {name!r}")
    settings = _plain(config)
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return kind.from_config(settings)
    except Exception as error:
        raise ValueError(f"diffusers cannot build the model: {error!r}") from None


def weights_of(model: Any, ranks: int) -> Iterator[Weight]:
    """One rank's share of every layer, with projections both apart and joined."""
    for path, module in model.named_modules():
        own = {
            name: _share(f"{path}.{name}", Weight(*sizes), module, ranks)
            for name, child in module.named_children()
            if (sizes := _sizes(child))
        }
        yield from own.values()
        for group in joined_groups(own):
            if len({own[name].k for name in group}) == 1:
                yield Weight(sum(own[name].n for name in group), own[group[0]].k)
        if holds_experts(module):
            yield from _experts(f"{path}.down_proj", module, model.config.get_text_config(), ranks)
        elif len(own) > 1 and (found := _mlp_in(module)).layers:
            n, width, *_ = own[found.layers[-1]]
            yield Weight(n, own[found.layers[0]].k, width, is_gated=found.is_gated)
        elif hasattr(model, "register_to_config"):
            yield from _diffusion_mlp(module, list(own.values()))


def _mlp_in(module: Any) -> Finding:
    return mlp_in(module, type(module), lambda layer: bool(_sizes(layer)), training=False)


def _diffusion_mlp(module: Any, own: list[Weight]) -> Iterator[Weight]:
    """diffusers' code for them cannot be followed without running it, but two layers that widen
    their tokens and narrow them again are one. A single block's last also reads its attention."""
    inner = [Weight(*sizes) for layer in module.modules() if (sizes := _sizes(layer))]
    first, last = inner if len(inner) == 2 else own if len(own) == 2 else (Weight(0, 0),) * 2
    if first.k == last.n < last.k and first.n in (last.k, 2 * last.k):
        yield Weight(last.n, first.k, last.k, is_gated=first.n != last.k)
    elif first.k == last.n == last.k - first.n > 0:
        yield Weight(last.n, first.k, first.n, is_gated=False, beside=first.k)


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that name code to load, or that say how weights are stored."""
    plain = {}
    for key, value in config.items():
        if key.endswith(("layers", "n_layer")) and isinstance(value, int) and value > _MAX_LAYERS:
            raise ValueError(f"{key} is {value}; the limit is {_MAX_LAYERS}")
        if not key.endswith(("_implementation", "auto_map", "quantization_config", "backbone")):
            plain[key] = _plain(value) if isinstance(value, dict) else value
    return plain


def _sizes(layer: Any) -> tuple[int, int] | None:
    if isinstance(layer, torch.nn.Linear):
        return layer.out_features, layer.in_features
    return (layer.nf, layer.nx) if type(layer).__name__ == "Conv1D" else None


def _experts(path: str, module: Any, config: Any, ranks: int) -> Iterator[Weight]:
    """Only those that `moe` serves."""
    if (arrangements := arrangements_of(module)) is not None:
        down = arrangements["down_proj"].to_kernels(module.down_proj)
        hidden, width, *_ = _share(path, Weight(*down.shape[1:]), module, ranks)
        top_k = next((v for name in _TOP_K if isinstance(v := getattr(config, name, None), int)), 1)
        yield Weight(hidden, hidden, width, len(down), top_k, "gate_up_proj" in arrangements)


def _share(path: str, weight: Weight, owner: Any, ranks: int) -> Weight:
    """Layers that servers do not divide stay whole."""
    name = path.rpartition(".")[2]
    axis = "n" if name in _BY_OUTPUTS else "k" if name in _BY_INPUTS else None
    if axis is None:
        return weight
    size = getattr(weight, axis)
    if name in ("k_proj", "v_proj"):  # With fewer key-value heads than ranks, each keeps a copy.
        size = max(size, ranks * getattr(owner, "head_dim", 0))
    if size % ranks and name != "lm_head":  # Its vocabulary is padded.
        raise ValueError(f"{path} has {size} channels, which {ranks} ranks cannot share evenly")
    return weight._replace(**{axis: -(-size // ranks)})
