"""The weight shapes of a Hugging Face model, read from its config.json."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._core.problem import MAX_DIMENSION, ceil_div
from .._core.shape_list import Shape
from .._support.files import StrPath, read_text
from .._support.words import parse_integer
from .model_layers import Weight, build_empty, weights_of

DEFAULT_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "intermediate_size": "n_inner",
}


def model_shapes(path: StrPath, tensor_parallel: int, tokens: Sequence[int]) -> list[Shape]:
    """Every layer on one rank, with projections both apart and fused as servers fuse them."""
    file = Path(path, "config.json") if Path(path).is_dir() else path
    text = read_text(file)
    try:
        config = json.loads(text)
        if not isinstance(config, dict) or not isinstance(config.get("text_config", {}), dict):
            raise ValueError("this is not a model's config.json")
        ranks = parse_integer("the tensor-parallel degree", tensor_parallel, 1, 1024)
        try:
            weights = list(weights_of(build_empty(config), ranks))
        except LookupError as reason:
            weights = _Guess(config.get("text_config", config), ranks).weights()
            warnings.warn(f"{file}: the shapes are a guess, since {reason}", stacklevel=2)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: {error}") from None
    return list(dict.fromkeys(_shape(weight, m) for weight in weights for m in tokens))


def _shape(weight: Weight, tokens: int) -> Shape:
    """Experts count by their mean number of rows."""
    n, k, experts, top_k = weight
    if not experts:
        return Shape(tokens, n, k)
    return Shape(ceil_div(tokens * top_k, experts), n, k, experts, (("grouping", "m"),))


class _Guess:
    """What the settings would mean in a model like Llama or DeepSeek."""

    def __init__(self, config: dict[str, Any], ranks: int) -> None:
        self._config = config
        self._ranks = ranks
        self._hidden = self._size("hidden_size")

    def weights(self) -> list[Weight]:
        found = [Weight(*sizes) for sizes in (*self.attention(), *self.feed_forward())]
        if name := next(filter(self._config.get, _EXPERT_COUNTS), None):
            width = self._size("moe_intermediate_size", self._config.get("intermediate_size"))
            width = self._share("the experts' width", width)
            routing = self._size(name), self._size("num_experts_per_tok", 1)
            found += (
                Weight(2 * width, self._hidden, *routing),
                Weight(self._hidden, width, *routing),
            )
        return found

    def attention(self) -> Iterator[tuple[int, int]]:
        all_heads = self._size("num_attention_heads")
        heads = self._share("num_attention_heads", all_heads)
        if self._config.get("kv_lora_rank"):
            yield from self._latent_attention(heads)
            return
        head = self._size("head_dim", self._hidden // all_heads)
        # With fewer key-value heads than ranks, each rank keeps a copy of one.
        all_kv_heads = max(self._size("num_key_value_heads", all_heads), self._ranks)
        query, key = heads * head, self._share("num_key_value_heads", all_kv_heads) * head
        yield from ((n, self._hidden) for n in (query + 2 * key, query, key))
        yield self._hidden, query

    def _latent_attention(self, heads: int) -> Iterator[tuple[int, int]]:
        names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        latent, rotary, plain, value = map(self._size, names)
        yield latent + rotary, self._hidden
        query_input = self._size("q_lora_rank", self._hidden)
        if query_input != self._hidden:
            yield query_input, self._hidden
            yield query_input + latent + rotary, self._hidden
        yield heads * (plain + rotary), query_input
        yield heads * (plain + value), latent
        yield self._hidden, heads * value

    def feed_forward(self) -> Iterator[tuple[int, int]]:
        widths = [self._size("intermediate_size", 4 * self._hidden)]
        if self._config.get("n_shared_experts"):
            widths.append(self._size("n_shared_experts") * self._size("moe_intermediate_size"))
        for width in (self._share("intermediate_size", width) for width in widths):
            yield from ((2 * width, self._hidden), (width, self._hidden), (self._hidden, width))

    def _size(self, name: str, default: int | None = None) -> int:
        value = self._config.get(name) or self._config.get(_OTHER_NAMES.get(name, name)) or default
        return parse_integer(name, value, 1, MAX_DIMENSION)

    def _share(self, name: str, size: int) -> int:
        if size % self._ranks:
            raise ValueError(f"{name} is {size}, which {self._ranks} ranks cannot share evenly")
        return size // self._ranks
