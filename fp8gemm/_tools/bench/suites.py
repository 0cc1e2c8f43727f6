"""The named lists of shapes."""

from __future__ import annotations

import random
from collections.abc import Iterator

from ..._core.shape_list import Shape

# Weights as (N, K).
_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_DEEPSEEK_V3 = ((2112, 7168), (24576, 1536), (7168, 2048), (7168, 16384))
_GEMMA_27B = ((8192, 5376), (5376, 4096), (5376, 21504))
_QWEN_7B = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
_PHI_3 = ((9216, 3072),)
# Mixtures of experts as (experts, N, K).
_EXPERTS = (
    *((8, 28672, 4096), (8, 4096, 14336), (32, 4096, 7168)),
    *((32, 7168, 2048), (128, 1536, 2048), (128, 2048, 768)),
)
_TOKENS = (1, 16, 64, 128, 256, 512, 1024, 4096)
_TRAINING_TOKENS = 16384

_SPECIAL = (
    *((4, 2880, 512), (32, 4096, 512), (32, 2880, 512), (256, 3072, 1536)),  # Short K.
    *((256, 256, 4096), (128, 128, 8192), (256, 256, 16384)),  # Small output, long K.
    *((1024, 1024, 1024), (8448, 8448, 128)),  # Bound by the launch or by stores.
)
_LARGE = (
    (8192, 8192, 8192),
    (12288, 4096, 2560),
    (4096, 4096, 32768),
    (7680, 8448, 8192),
    (1024, 50304, 8192),
)
_SMALL_LAYERS = (
    *((4, 2880, 512), (16, 2112, 7168), (32, 4096, 512)),
    *((32, 2880, 512), (64, 7168, 2048), (256, 3072, 1536)),
)


def band_of(m: int) -> str:
    return "decode" if m <= 64 else "mid" if m < 1024 else "prefill"


def _layers(weights: tuple[tuple[int, int], ...]) -> list[Shape]:
    return [Shape(m, n, k, band=band_of(m)) for n, k in weights for m in _TOKENS]


def _training_step(n: int, k: int) -> list[Shape]:
    t = _TRAINING_TOKENS
    return [Shape(*sizes, band="training") for sizes in ((t, n, k), (t, k, n), (n, k, t))]


def _invented_layers(count: int, seed: int, log_most_rows: float) -> Iterator[Shape]:
    """Random layers of invented models."""
    rng = random.Random(seed)
    for _ in range(count):
        width = rng.choice((1792, 2304, 2816, 3328, 3840, 4352, 4864, 5632, 6656, 7680, 8704))
        inner = 128 * round(width * rng.uniform(2.3, 4) / 128 / rng.choice((1, 1, 2, 4)))
        attention = width + 256 * rng.choice((2, 4, 8))
        n, k = rng.choice(((attention, width), (width, width), (2 * inner, width), (width, inner)))
        m = int(2 ** rng.uniform(0, log_most_rows))
        yield Shape(m, n, k, band=band_of(m))


_KINDS_OF_SUMS = [
    (("recipe", recipe), ("accumulation", kind))
    for recipe, kind in (("rowwise", "fast"), ("rowwise", "accurate"), ("blockwise", "accurate"))
]
_STANDARD = [
    *_layers(_LLAMA_8B + _DEEPSEEK_V3),
    *(Shape(*sizes, band="prefill") for sizes in _LARGE),
    *(Shape(*sizes, band="special") for sizes in _SPECIAL),
]

SUITES = {
    "standard": _STANDARD,
    **{
        band: [shape for shape in _STANDARD if shape.band == band]
        for band in ("decode", "mid", "prefill", "special")
    },
    "few-tokens": [
        Shape(m, n, k, band=f"M = {m}") for m in (1, 16, 32) for n, k in _LLAMA_8B + _DEEPSEEK_V3
    ],
    "large": [Shape(*sizes, band="large") for sizes in _LARGE[:3]],
    "small-layers": [Shape(*sizes, band="small layers") for sizes in _SMALL_LAYERS],
    "other-models": _layers(_GEMMA_27B + _QWEN_7B + _PHI_3),
    "unseen": [
        shape._replace(words=_KINDS_OF_SUMS[index % 3])
        for index, shape in enumerate(_invented_layers(60, 20261225, 12.3))
    ],
    "any-m": list(_invented_layers(150, 20270102, 13)),
    "training": list(dict.fromkeys(s for n, k in _LLAMA_8B for s in _training_step(n, k))),
    "experts": [
        Shape(m, n, k, experts, (("grouping", "m"),), f"{m} rows")
        for m in (4, 32, 256, 2048)
        for experts, n, k in _EXPERTS
    ],
    "batched": [
        Shape(1024, 1024, 1024, groups=2, band="batched"),
        Shape(8192, 8192, 2000, groups=4, band="batched"),
        Shape(12288, 4096, 2560, groups=8, band="batched"),
    ],
}
