"""The GPU that a choice is made for."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import dataclass, replace

import torch

from ..._support import driver
from ..._support.torch_internals import current_device, current_stream, sm_carve_out
from ..._support.words import parse_integer, parse_word
from . import ARCHITECTURES, Architecture, Evidence, architecture_named
from .persistent import MAX_CLUSTER

MAX_SM_COUNT = 1024


@dataclass(frozen=True)
class Target:
    arch: Architecture
    card: str
    sm_count: int  # Those that kernels may use.
    max_cluster: int = MAX_CLUSTER  # The most blocks that the tables may put in one.

    def __str__(self) -> str:
        return f"{self.card} ({self.arch.name}, {self.sm_count} SMs)"


def architecture_with(capability: tuple[int, int]) -> Architecture:
    for arch in ARCHITECTURES.values():
        if capability in arch.capabilities:
            return arch
    served = ", ".join(f"{a}.{b}" for arch in ARCHITECTURES.values() for a, b in arch.capabilities)
    raise RuntimeError(
        f"fp8gemm has no kernels for compute capability {capability[0]}.{capability[1]}; "
        f"it supports {served}"
    )


@functools.cache
def _whole_device(index: int) -> Target:
    properties = torch.cuda.get_device_properties(index)
    arch = architecture_with((properties.major, properties.minor))
    if override := os.environ.get("FP8GEMM_ARCH"):
        wanted = ARCHITECTURES[parse_word("FP8GEMM_ARCH", override, tuple(ARCHITECTURES))]
        if wanted is not arch and arch.evidence is not Evidence.HARDWARE:
            raise RuntimeError(f"FP8GEMM_ARCH={override} needs a Hopper GPU, not {properties.name}")
        arch = wanted if wanted is arch else wanted.on_hopper()
    return Target(arch, properties.name, properties.multi_processor_count)


def device_target(index: int) -> Target:
    """A CUDA device, as far as a launch could now use it."""
    _whole_device(index)  # It initialises CUDA.
    context = driver.context_of(current_stream(index)) if current_device() == index else None
    return target_in(index, MAX_SM_COUNT if context is None else context.sm_count)


def target_in(index: int, context_sms: int) -> Target:
    """What a context has of a device, less the SMs that torch has been told to leave free."""
    return _part_of_device(index, context_sms, sm_carve_out() or 0)


@functools.lru_cache(maxsize=256)
def _part_of_device(index: int, context_sms: int, carve_out: int) -> Target:
    whole = _whole_device(index)
    usable = max(min(whole.sm_count - carve_out, context_sms), 1)
    return replace(whole, sm_count=usable, max_cluster=min(MAX_CLUSTER, context_sms))


def current_target(purpose: str) -> Target:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{purpose} needs a GPU, and torch sees none")
    return device_target(torch.cuda.current_device())


def named_target(arch: str | None = None, sm_count: int | None = None) -> Target:
    """The current GPU if it is of that architecture, or else a typical one."""
    wanted = architecture_named(arch) if arch is not None else None
    target = None
    if torch.cuda.is_available():
        with contextlib.suppress(RuntimeError) if wanted else contextlib.nullcontext():
            target = device_target(torch.cuda.current_device())
    if target is None or (wanted is not None and wanted.name != target.arch.name):
        wanted = wanted or ARCHITECTURES["sm90"]
        target = Target(wanted, wanted.typical_card, wanted.typical_sm_count)
    if sm_count is None:
        return target
    return replace(target, sm_count=parse_integer("sm_count", sm_count, 1, MAX_SM_COUNT))
