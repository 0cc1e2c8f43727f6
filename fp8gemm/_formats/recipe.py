"""How a layer quantises its weights and its tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from .._support.layout import Array
from .._support.words import parse_flag, parse_word
from .elements import DTYPES, FP6_TYPES
from .granularities import (
    BY_NAME,
    BY_RECIPE,
    MICRO_BLOCKS,
    ROUNDABLE,
    ROUNDINGS,
    SMALLEST_AMAX,
    WIDE,
    Format,
)
from .request import Request

ACCUMULATIONS = ("fast", "accurate")
PRESETS = tuple(name for name, each in BY_RECIPE.items() if each.elements != FP6_TYPES)
FEW_TOKENS = 32  # Rounding so few to a microscaled format would cost a launch, and gain nothing.


@dataclass(frozen=True, eq=False)
class Recipe:
    """How a layer quantises its weights and its tokens, and keeps its sums. The name of a format
    of weights stands for the recipe with all other fields at their defaults, and equals it.

    Args:
        weights: "tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4" or "nvfp4".
        tokens: What `linear` takes as `activations`. The default is "fp8" for FP8 weights, and
            "wide" for microscaled ones.
        static: The layer holds an `input_scale`, which starts at 1, in place of finding scales.
        amax_cap: The largest magnitude that counts for a token's scale.
        scale_rounding: How the tokens' scales become powers of two.
        weight_rounding: The same for the weights. MX formats default to their most accurate rule.
        accumulation: "fast" permits faster, less precise sums.
    """

    weights: str = "rowwise"
    tokens: str | None = None
    static: bool = False
    amax_cap: float | None = None
    scale_rounding: str | None = None
    weight_rounding: str | None = None
    accumulation: str = "accurate"

    def __post_init__(self) -> None:
        own = vars(self)
        own["weights"] = parse_word("recipe", self.weights, PRESETS)
        form, declared = self.format, BY_RECIPE[self.weights]
        own["tokens"] = parse_word("tokens", self.tokens or usual_tokens(form), _token_words(form))
        own["accumulation"] = parse_word("accumulation", self.accumulation, ACCUMULATIONS)
        own["weight_rounding"] = self.weight_rounding or declared.weight_rounding
        check_rounding("weight_rounding", self.weight_rounding, form.granularity)
        given = parse_flag("static", self.static) or None
        token_rule(form, given, self.amax_cap, self.scale_rounding, self.activations)

    @classmethod
    def of(cls, recipe: Recipe | str) -> Recipe:
        return recipe if isinstance(recipe, Recipe) else cls(recipe)

    @property
    def format(self) -> Format:
        """That of the weights."""
        declared = BY_RECIPE[self.weights]
        return Format(declared.elements[0], declared.block_rows, declared.block_depth)

    def with_weights(self, weights: Format) -> Recipe:
        """For weights whose scales had to be repeated, as joining tensorwise ones does."""
        return replace(self, weights=weights.recipe)

    @property
    def needs_bf16(self) -> bool:
        """Whether its kernels take tokens of no other type."""
        return self.format.is_microscaled or self.tokens == "wide"

    @property
    def activations(self) -> str | None:
        """`tokens`, as calls take it."""
        return None if self.tokens == usual_tokens(self.format) else self.tokens

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that all layers' calls take from it."""
        fast = self.accumulation == "fast"
        return {
            "amax_cap": self.amax_cap,
            "scale_rounding": self.scale_rounding,
            "use_fast_accum": fast,
            "activations": self.activations,
        }

    def __repr__(self) -> str:
        usual = vars(Recipe(self.weights))
        changes = "".join(f", {k}={v!r}" for k, v in vars(self).items() if v != usual[k])
        return f"Recipe({self.weights!r}{changes})"

    def __str__(self) -> str:
        return self.weights if vars(self) == vars(Recipe(self.weights)) else repr(self)

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, Recipe) else str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))


class TokenRule(NamedTuple):
    """What happens to the tokens of one product. Every way of running a layer follows it."""

    granularity: str | None  # None if they reach the product in bf16.
    given: Array = None  # A fixed scale, or NVFP4's global one.
    amax_cap: float | None = None
    scale_rounding: str | None = None
    is_roundable: bool = False  # Whether a kernel may round those in bf16 to e4m3 itself.

    @property
    def request(self) -> Request:
        assert self.granularity is not None
        dtype = DTYPES[BY_NAME[self.granularity].elements[0]]
        cap = check_cap(self.amax_cap)
        return Request(self.granularity, dtype, cap, self.scale_rounding or "floor")

    @property
    def wide_format(self) -> Format:
        return ROUNDABLE if self.is_roundable else WIDE


def token_rule(
    weights: Format,
    input_scale: Array = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
    activations: str | None = None,
    *,
    in_segments: bool = False,
) -> TokenRule:
    """Checks a call's options. `in_segments` is for tokens that a kernel makes tile by tile, as a
    gate's results are: a whole row's scale is not known there."""
    check_cap(amax_cap)
    if activations is not None:
        name = f"activations, with {weights.recipe} weights,"
        activations = parse_word(name, activations, _token_words(weights))
    if input_scale is not None and amax_cap is not None:
        raise ValueError("amax_cap takes effect only without an input_scale")
    granularity: str | None = "1x128" if weights.has_blocks or in_segments else "rowwise"
    if weights.is_microscaled or activations == "wide":
        granularity = activations if activations in MICRO_BLOCKS else None
        if amax_cap is not None or (input_scale is not None and granularity != "nvfp4"):
            raise ValueError("input_scale and amax_cap take effect only on FP8 tokens")
    elif input_scale is not None:
        granularity = "tensorwise"
    if scale_rounding is not None and (granularity is None or input_scale is not None):
        raise ValueError("scale_rounding takes effect only where scales are found, not given")
    if granularity is not None:
        check_rounding("scale_rounding", scale_rounding, granularity)
    is_roundable = granularity is None and activations == "fp8"
    return TokenRule(granularity, input_scale, amax_cap, scale_rounding, is_roundable)


def usual_tokens(weights: Format) -> str:
    return "wide" if weights.is_microscaled else "fp8"


def _token_words(weights: Format) -> tuple[str, ...]:
    depth = weights.block_depth
    return ("wide", "fp8", *[name for name in PRESETS if MICRO_BLOCKS.get(name) == depth])


def check_rounding(name: str, rounding: str | None, granularity: str) -> None:
    if rounding is None:
        return
    if "scale_rounding" not in BY_NAME[granularity].keywords:
        raise ValueError(f"{name} takes effect only for the FP8 and MX formats")
    if parse_word(name, rounding, ROUNDINGS) != "rceil" and granularity not in MICRO_BLOCKS:
        raise ValueError(
            f"{name} is {rounding!r}, which takes effect only for the MX formats; "
            "FP32 scales take 'rceil'"
        )


def check_cap(amax_cap: float | None) -> float:
    if isinstance(amax_cap, Tensor) or not (amax_cap is None or SMALLEST_AMAX <= amax_cap <= 1e38):
        raise ValueError(f"amax_cap is {amax_cap!r}; use a number from {SMALLEST_AMAX} to 1e38")
    return float("inf") if amax_cap is None else amax_cap
