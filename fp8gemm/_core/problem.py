"""What dispatch needs to know about a call: sizes, types and scale recipe, without tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
from dataclasses import dataclass, replace

from .._formats.elements import FP6_TYPES, FP8_TYPES, OPERAND_BITS, OUTPUT_BYTES
from .._formats.granularities import BLOCK, BY_NAME, BY_RECIPE, MICRO_BLOCKS
from .._formats.recipe import ACCUMULATIONS, Recipe
from .._support.words import parse_integer
from .epilogue import EPILOGUES, WIDE_GATE, Epilogue

MAX_DIMENSION = 2**31 - 2**12  # Kernels index in 32 bits, and a cluster of tiles may overhang.

# A product's recipe is named for the format of B.
RECIPES = tuple(BY_RECIPE)

# How many rows of A and how many columns of B share a scale within one K block.
BLOCK_ROWS = {
    "1x128-128x128": (1, BLOCK),
    "1x128-1x128": (1, 1),
    "128x128-1x128": (BLOCK, 1),
    "128x128-128x128": (BLOCK, BLOCK),
}
NO_BLOCKS = "none"

# The axis that offsets on the device divide among the groups; or row counts, for "masked".
GROUPINGS = ("none", "m", "n", "k", "masked")

# The types that a recipe takes. The first is its default.
_TYPES = {
    recipe: {"a_dtype": each.token_elements, "b_dtype": each.elements}
    for recipe, each in BY_RECIPE.items()
}

# The words that each field of a Variant may hold.
VOCABULARY: dict[str, tuple[str, ...]] = {
    "recipe": RECIPES,
    "blocks": (NO_BLOCKS, *BLOCK_ROWS),
    "accumulation": ACCUMULATIONS,
    "a_dtype": (*FP8_TYPES, "e2m1", "bf16"),
    "b_dtype": (*FP8_TYPES, *FP6_TYPES, "e2m1"),
    "out_dtype": tuple(OUTPUT_BYTES),
    "grouping": GROUPINGS,
    "epilogue": tuple(EPILOGUES),
}


@dataclass(frozen=True, order=True)
class Variant:
    """The part of a problem that is compiled into a kernel."""

    recipe: str = "rowwise"
    blocks: str = NO_BLOCKS
    accumulation: str = "accurate"
    a_dtype: str = "e4m3"
    b_dtype: str = "e4m3"
    out_dtype: str = "bf16"
    grouping: str = "none"
    epilogue: str = "plain"

    @classmethod
    def of(cls, **words: str) -> Variant:
        """Checks the words, and fills in what the recipe implies."""
        for field, word in words.items():
            if word not in VOCABULARY[field]:
                raise ValueError(f"{field} is {word!r}; use one of {', '.join(VOCABULARY[field])}")
        recipe = words.get("recipe", cls.recipe)
        for field, types in _TYPES[recipe].items():
            if words.setdefault(field, types[0]) not in types:
                raise ValueError(f"{field} is {words[field]!r}; {recipe} takes {', '.join(types)}")
        variant = cls(**words)
        if variant.microscaled and variant.grouping not in GROUPINGS[:2]:
            raise ValueError(
                f"grouping is {variant.grouping!r}, but {recipe} has no groups except along m"
            )
        if recipe == "mxfp6" and variant.grouping != "none":
            raise ValueError(f"grouping is {variant.grouping!r}, but {recipe} has no groups")
        if variant.microscaled and variant.epilogue != "plain":
            if (variant.epilogue, variant.grouping, variant.a_dtype) != ("gated", "m", "bf16"):
                raise ValueError(
                    f"the {variant.epilogue} epilogue takes no microscales, except that the gated "
                    "one does for bf16 tokens in groups along m"
                )
            variant = replace(variant, out_dtype="bf16")
        elif variant.chain.quantizes:
            usual_blocks = variant.blocks in (NO_BLOCKS, next(iter(BLOCK_ROWS)))
            if not usual_blocks or variant.grouping not in GROUPINGS[:2]:
                raise ValueError(
                    f"the {variant.epilogue} epilogue takes no blocks but 1x128-128x128, and "
                    "groups only along m"
                )
            if variant.epilogue == "activated" and variant.grouping != "none":
                raise ValueError("the activated epilogue takes no groups")
            variant = replace(variant, out_dtype="e4m3")
        if recipe != "blockwise":
            if variant.blocks != NO_BLOCKS:
                raise ValueError(f"blocks is {variant.blocks!r}, which needs the blockwise recipe")
            has_one_mode = variant.microscaled and not variant.rounds_tokens
            return replace(variant, accumulation="accurate") if has_one_mode else variant
        blocks = next(iter(BLOCK_ROWS)) if variant.blocks == NO_BLOCKS else variant.blocks
        return replace(variant, blocks=blocks, accumulation="accurate")

    @classmethod
    def for_recipe(cls, recipe: Recipe | str, fast: bool = False) -> Variant:
        """A name stands for a product in its usual types, and a Recipe for that of its layers."""
        if isinstance(recipe, str):
            return cls.of(recipe=recipe, accumulation=ACCUMULATIONS[not fast])
        fast, tokens = fast or recipe.accumulation == "fast", "e4m3"
        if recipe.tokens == "wide" and not recipe.format.is_microscaled:
            return cls.of(recipe="mxfp8", a_dtype="bf16")
        if recipe.format.is_microscaled:
            fast = recipe.tokens == "fp8"
            tokens = BY_NAME[recipe.tokens].elements[0] if recipe.tokens in MICRO_BLOCKS else "bf16"
        return cls.of(recipe=recipe.weights, a_dtype=tokens, accumulation=ACCUMULATIONS[not fast])

    @property
    def block_rows(self) -> tuple[int, int]:
        return BLOCK_ROWS.get(self.blocks, (0, 0))

    @property
    def block_scaled(self) -> bool:
        return self.blocks != NO_BLOCKS

    @property
    def microscaled(self) -> bool:
        return BY_RECIPE[self.recipe].is_microscaled

    @property
    def micro_block(self) -> int:
        """How many values share a microscale, or 0."""
        return BY_RECIPE[self.recipe].block_depth * self.microscaled

    @property
    def chain(self) -> Epilogue:
        is_wide_gate = self.epilogue == "gated" and self.microscaled
        return WIDE_GATE if is_wide_gate else EPILOGUES[self.epilogue]

    @property
    def fast_accum(self) -> bool:
        return self.accumulation == "fast"

    @property
    def rounds_tokens(self) -> bool:
        """Whether FP8 tensor cores may serve bf16 tokens and MXFP4 weights."""
        return (self.recipe, self.a_dtype, self.accumulation) == ("mxfp4", "bf16", "fast")

    @property
    def has_ragged_tiles(self) -> bool:
        """Whether M or N differs from group to group."""
        return self.grouping in ("m", "n", "masked")

    def __str__(self) -> str:
        detail = self.blocks if self.block_scaled else self.accumulation
        recipe = self.recipe if self.microscaled else f"{self.recipe} {detail}"
        if self.grouping != "none":
            recipe += " masked" if self.grouping == "masked" else f" grouped along {self.grouping}"
        recipe += " fast" * self.rounds_tokens + f" {self.epilogue}" * (self.epilogue != "plain")
        return f"{recipe}, {self.a_dtype} x {self.b_dtype} -> {self.out_dtype}"


@functools.cache
def all_variants() -> tuple[Variant, ...]:
    """A process's first call waits for this, so it tries only the words that a recipe takes."""
    variants = []
    for recipe in RECIPES:
        blocks = tuple(BLOCK_ROWS) if recipe == "blockwise" else (NO_BLOCKS,)
        taken = {**VOCABULARY, **_TYPES[recipe], "recipe": (recipe,), "blocks": blocks}
        for words in itertools.product(*taken.values()):
            with contextlib.suppress(ValueError):
                variants.append(Variant.of(**dict(zip(taken, words, strict=True))))
    return tuple(dict.fromkeys(variants))


@dataclass(frozen=True, order=True)
class Problem:
    """`groups` products of an M x K and a K x N matrix. A grouped axis has its mean length."""

    m: int
    n: int
    k: int
    variant: Variant = Variant()
    groups: int = 1

    def __post_init__(self) -> None:
        for name in ("m", "n", "k", "groups"):
            size = getattr(self, name)
            if type(size) is not int or not 1 <= size <= MAX_DIMENSION:
                object.__setattr__(self, name, parse_integer(name, size, 1, MAX_DIMENSION))
        if self.groups != 1 and self.variant.microscaled and self.variant.grouping == "none":
            raise ValueError(f"groups is {self.groups}, but {self.variant.recipe} has no batches")
        if self.k % 2 and "e2m1" in (self.variant.a_dtype, self.variant.b_dtype):
            raise ValueError(f"k is {self.k}; FP4 values come in pairs, so it must be even")
        if self.k % 4 and self.variant.b_dtype in FP6_TYPES:
            raise ValueError(f"k is {self.k}; FP6 values come in fours, so it must be a multiple")

    @property
    def weight_rows(self) -> int:
        return self.variant.chain.weight_sets * self.n

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.m * self.weight_rows * self.k

    @property
    def bytes_moved(self) -> int:
        variant = self.variant
        bits = (
            self.m * OPERAND_BITS[variant.a_dtype]
            + self.weight_rows * OPERAND_BITS[variant.b_dtype]
        )
        scales = self.weight_rows * self.k // variant.micro_block if variant.microscaled else 0
        output = self.m * self.n * OUTPUT_BYTES[variant.out_dtype]
        return self.groups * (bits * self.k // 8 + scales + output)

    @property
    def shape(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        return sizes if self.groups == 1 else f"{self.groups}x{sizes}"

    def __str__(self) -> str:
        return f"{self.shape} ({self.variant})"
