"""Puts fp8gemm's kernels behind PyTorch's own scaled products."""

from __future__ import annotations

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._build import BuildError
from ..._runtime.call_cache import CallCache
from .overloads import OVERLOADS, Call
from .verdict import MALFORMED, NO_KERNEL, judge

_DISPATCH_KEY = "CUDA"


class Stats(NamedTuple):
    served: int
    handed_back: dict[str, int]  # By reason.


class _Installation(NamedTuple):
    library: torch.library.Library
    trust_priors: bool


_installation: _Installation | None = None
_installing = threading.RLock()
_counts: Counter[str | None] = Counter()  # By reason, and under None those that were served.
_counting = threading.Lock()


def install(*, trust_priors: bool = False) -> None:
    """Serves `torch._scaled_mm`, `torch.nn.functional.scaled_mm` and their grouped forms.

    A call goes back to PyTorch's kernel if fp8gemm could change its meaning or slow it down;
    `stats` says how many did. On a GPU whose table was never measured, that is every call that
    PyTorch has a kernel for, unless `trust_priors` is set. A CPU build of torch is left as it is.
    """
    global _installation
    if not torch.backends.cuda.is_built():
        return
    with _installing, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        uninstall()
        library = torch.library.Library("aten", "IMPL")
        for name, unpack in OVERLOADS.items():
            original = torch.library.get_kernel(f"aten::{name}", _DISPATCH_KEY)
            kernel = _override(unpack, original, trust_priors)
            library.impl(name, kernel, _DISPATCH_KEY, with_keyset=True)
        _installation = _Installation(library, trust_priors)


def uninstall() -> None:
    """Gives the operators back to PyTorch."""
    global _installation
    with _installing:
        if _installation is not None:
            _installation.library._destroy()
        _installation = None


@contextmanager
def installed(*, trust_priors: bool = False) -> Iterator[None]:
    """`install`, in all threads, for the length of a block. Afterwards all is as it was."""
    before = _installation
    install(trust_priors=trust_priors)
    try:
        yield
    finally:
        if before is None:
            uninstall()
        else:
            install(trust_priors=before.trust_priors)


def stats() -> Stats:
    """How many of PyTorch's calls were `served`, and how many were `handed_back`, by reason."""
    with _counting:
        return Stats(_counts[None], {reason: n for reason, n in _counts.items() if reason})


def _override(
    unpack: Callable[..., Call], original: Any, trust_priors: bool
) -> Callable[..., Tensor]:
    verdicts = CallCache(functools.partial(judge, trust_priors=trust_priors))

    def serve(call: Call) -> Tensor | str:
        if call is None:
            return MALFORMED
        tensors, options = call
        verdict = verdicts.find(tensors, options)
        try:
            return verdict if isinstance(verdict, str) else verdict(tensors)
        except ValueError:  # An `out` that overlaps an input. Nothing has been launched.
            return MALFORMED
        except BuildError:  # The kernel for an `out` that first had to be resized.
            return NO_KERNEL

    def kernel(keyset: Any, *positional: Any, **named: Any) -> Tensor:
        result = serve(unpack(*positional, **named))
        reason = result if isinstance(result, str) else None
        with _counting:
            _counts[reason] += 1
        if isinstance(result, str):
            theirs: Tensor = original.call_boxed(keyset, *positional, **named)
            return theirs
        return result

    return kernel
