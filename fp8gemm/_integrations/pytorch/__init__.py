"""Puts fp8gemm's kernels behind PyTorch's own scaled products."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime.call_cache import CallCache
from .admission import MALFORMED, plan_or_reason
from .overloads import OVERLOADS, Call

_DISPATCH_KEY = "CUDA"
_INSTALLED = object()  # Stands for `install` among the requests.


class Stats(NamedTuple):
    served: int
    handed_back: dict[str, int]  # By reason.


# Whether each open request trusts priors, the latest last; and the same for the one that counts.
_requests: dict[object, bool] = {}
_trust_priors: bool | None = None
_changing = threading.Lock()
# It is never destroyed: torch would free the kernels under the threads that are running them.
_library: torch.library.Library | None = None

_counts: Counter[str | None] = Counter()  # By reason, and under None those that were served.
_counting = threading.Lock()


def install(*, trust_priors: bool = False) -> None:
    """Serves `torch._scaled_mm`, `torch.nn.functional.scaled_mm` and their grouped forms.

    A call goes back to PyTorch's kernel if fp8gemm could change its meaning or slow it down;
    `stats` says how many did. On a GPU whose table was never measured, that is every call that
    PyTorch has a kernel for, unless `trust_priors` is set. A CPU build of torch is left as it is.
    """
    _request(_INSTALLED, trust_priors)


def uninstall() -> None:
    """Has PyTorch's kernels run every call again, also inside an `installed` block."""
    global _trust_priors
    with _changing:
        _requests.pop(_INSTALLED, None)
        _trust_priors = None


@contextmanager
def installed(*, trust_priors: bool = False) -> Iterator[None]:
    """`install`, in all threads, for as long as any thread is inside such a block."""
    token = object()
    _request(token, trust_priors)
    try:
        yield
    finally:
        _request(token, None)


def stats() -> Stats:
    """How many of PyTorch's calls were `served`, and how many were `handed_back`, by reason."""
    with _counting:
        return Stats(_counts[None], {reason: n for reason, n in _counts.items() if reason})


def _request(token: object, trust_priors: bool | None) -> None:
    """None withdraws the request."""
    global _trust_priors
    with _changing:
        if _library is None and torch.backends.cuda.is_built():
            _register()
        _requests.pop(token, None)
        if trust_priors is not None:
            _requests[token] = bool(trust_priors)
        _trust_priors = next(reversed(_requests.values()), None)


def _register() -> None:
    global _library
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, unpack in OVERLOADS.items():
            packet, _, overload = name.partition(".")
            if hasattr(getattr(torch.ops.aten, packet, None), overload or "default"):
                original = torch.library.get_kernel(f"aten::{name}", _DISPATCH_KEY)
                _library.impl(name, _override(unpack, original), _DISPATCH_KEY, with_keyset=True)


def _override(unpack: Callable[..., Call], original: Any) -> Callable[..., Tensor]:
    plans = CallCache(plan_or_reason)

    def kernel(keyset: Any, *positional: Any, **named: Any) -> Tensor:
        if (trust_priors := _trust_priors) is not None:
            call = unpack(*positional, **named)
            result = MALFORMED if call is None else plans.call(call[0], (call[1], trust_priors))
            with _counting:
                _counts[result if isinstance(result, str) else None] += 1
            if isinstance(result, Tensor):
                return result
        theirs: Tensor = original.call_boxed(keyset, *positional, **named)
        return theirs

    return kernel
