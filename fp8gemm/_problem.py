"""What dispatch needs to know about a call: sizes, types and scale recipe, without tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

BLOCK = 128
MAX_DIMENSION = 2**31 - 2**12  # Kernels index in 32 bits, and a cluster of tiles may overhang.

RECIPES = ("tensorwise", "rowwise", "blockwise")
ACCUMULATIONS = ("fast", "accurate")
OPERAND_TYPES = ("e4m3", "e5m2")
OUTPUT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e5m2": 1}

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

# The words that each field of a Variant may hold.
VOCABULARY: dict[str, tuple[str, ...]] = {
    "recipe": RECIPES,
    "blocks": (NO_BLOCKS, *BLOCK_ROWS),
    "accumulation": ACCUMULATIONS,
    "a_dtype": OPERAND_TYPES,
    "b_dtype": OPERAND_TYPES,
    "out_dtype": tuple(OUTPUT_BYTES),
    "grouping": GROUPINGS,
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

    @classmethod
    def of(cls, **words: str) -> Variant:
        """Checks the words, and fills in what a blockwise recipe implies."""
        for field, word in words.items():
            if word not in VOCABULARY[field]:
                raise ValueError(f"{field} is {word!r}; use one of {', '.join(VOCABULARY[field])}")
        variant = cls(**words)
        if variant.recipe != "blockwise":
            if variant.blocks != NO_BLOCKS:
                raise ValueError(f"blocks is {variant.blocks!r}, which needs the blockwise recipe")
            return variant
        blocks = next(iter(BLOCK_ROWS)) if variant.blocks == NO_BLOCKS else variant.blocks
        return replace(variant, blocks=blocks, accumulation="accurate")

    @property
    def block_rows(self) -> tuple[int, int]:
        return BLOCK_ROWS.get(self.blocks, (0, 0))

    @property
    def block_scaled(self) -> bool:
        return self.blocks != NO_BLOCKS

    @property
    def fast_accum(self) -> bool:
        return self.accumulation == "fast"

    @property
    def has_ragged_tiles(self) -> bool:
        """Whether M or N differs from group to group."""
        return self.grouping in ("m", "n", "masked")

    def __str__(self) -> str:
        detail = self.blocks if self.block_scaled else self.accumulation
        if self.grouping != "none":
            detail += " masked" if self.grouping == "masked" else f" grouped along {self.grouping}"
        return f"{self.recipe} {detail}, {self.a_dtype} x {self.b_dtype} -> {self.out_dtype}"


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
                raise ValueError(f"{name} is {size!r}; use an integer from 1 to {MAX_DIMENSION}")

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        output = self.m * self.n * OUTPUT_BYTES[self.variant.out_dtype]
        return self.groups * ((self.m + self.n) * self.k + output)

    @property
    def shape(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        return sizes if self.groups == 1 else f"{self.groups}x{sizes}"

    def __str__(self) -> str:
        return f"{self.shape} ({self.variant})"


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
