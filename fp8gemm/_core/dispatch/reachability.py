"""Finds rules that earlier rules leave nothing to match."""

from __future__ import annotations

import numpy as np

from ..config import Config
from ..kernels import Architecture
from ..problem import Variant, all_variants
from .table import ANY_SIZE, SIZES, Table

_Box = tuple[tuple[int, int], ...]
_MAX_PIECES = 256  # Past this a rule is taken to be reachable.
_WINDOW = 1024  # A rule is held against so many of the first rules, and of those just before it.
# The search stops after so many steps, which keeps its time linear in the size of a table.
_STEPS, _STEPS_PER_RULE, _STEPS_PER_KERNEL = 50_000, 10, 500


def first_unreachable(table: Table) -> str | None:
    """Says which rule is the first that can never match, and why."""
    if len(table.rules) < 2:
        return None
    boxes = [tuple(rule.condition.sizes.get(s, ANY_SIZE) for s in SIZES) for rule in table.rules]
    lows, highs = np.array(boxes).transpose(2, 0, 1)
    steps = _STEPS + _STEPS_PER_RULE * len(boxes)
    seen: dict[object, int] = {}

    def served(index: int) -> int:
        nonlocal steps
        condition, config, _ = table.rules[index]
        if (key := (config, *condition.words.items())) not in seen:
            seen[key] = _served(table.arch, config, condition.variants())
            steps -= _STEPS_PER_KERNEL
        return seen[key]

    for index, box in enumerate(boxes):
        near = np.r_[: min(index, _WINDOW), max(index - _WINDOW, _WINDOW) : index]
        touching = near[((lows[near] <= highs[index]) & (highs[near] >= lows[index])).all(axis=1)]
        if len(touching) == 0:
            continue
        # What is left of the rule: pieces of its box, each with a bit per variant still unserved.
        left, culprits = [(box, served(index))], []
        for earlier in touching[:_MAX_PIECES].tolist():
            if (steps := steps - 1) < 0:
                return None
            if served(earlier) & served(index) and 0 < len(left) < _MAX_PIECES:
                culprits.append(str(earlier + 1))
                steps -= len(left)
                left = [
                    p for piece in left for p in _without(*piece, boxes[earlier], served(earlier))
                ]
        if not left:
            return (
                f"rule {index + 1}: it can never match, because rule {' and '.join(culprits)} "
                "comes first; move it up"
            )
    return None


def _served(arch: Architecture, config: Config, admitted: tuple[Variant, ...]) -> int:
    legal = {variant for variant in admitted if arch.why_illegal(config, variant) is None}
    return sum(1 << bit for bit, variant in enumerate(all_variants()) if variant in legal)


def _without(box: _Box, variants: int, other: _Box, other_variants: int) -> list[tuple[_Box, int]]:
    if any(low > end or high < start for (low, high), (start, end) in zip(box, other, strict=True)):
        return [(box, variants)]
    pieces = []
    for axis, (start, end) in enumerate(other):
        low, high = box[axis]
        for outside in ((low, start - 1), (end + 1, high)):
            if outside[0] <= outside[1]:
                pieces.append(((*box[:axis], outside, *box[axis + 1 :]), variants))
        box = (*box[:axis], (max(low, start), min(high, end)), *box[axis + 1 :])
    if variants & ~other_variants:
        pieces.append((box, variants & ~other_variants))
    return pieces
