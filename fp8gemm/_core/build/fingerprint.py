"""Names a library after all that goes into it."""

from __future__ import annotations

import functools
import hashlib
import re

from ..._support import paths
from ..kernels.instance import Unit
from . import toolchain


def stem(unit: Unit) -> str:
    """Its name and a digest. Only the compiler is left out."""
    headers = map(_included_text, _includes(unit.source))
    return f"{unit.name}-{digest(unit.source, *headers, toolchain.cutlass_identity(), *unit.flags)}"


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


@functools.cache
def _included_text(header: str) -> str:
    """A digest of `header` and those of our headers that it includes, directly or not."""
    texts: dict[str, str] = {}
    pending = [header]
    while pending:
        if (name := pending.pop()) not in texts:
            texts[name] = (paths.SOURCES / name).read_text(encoding="utf-8")
            pending += _includes(texts[name])
    return digest(*(texts[name] for name in sorted(texts)))


def _includes(text: str) -> list[str]:
    return re.findall(r'^#include "(.+)"', text, flags=re.MULTILINE)
