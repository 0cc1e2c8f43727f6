"""Checks a library once on a GPU where it has never been verified, and remembers a pass."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import build
from ..build.fingerprint import digest, stem
from ..config import Config
from ..dispatch.choice import is_set_aside, set_aside
from ..dispatch.layers import configs_in_tables
from ..kernels.instance import Kernel, Unit
from ..kernels.target import Target
from ..problem import Variant
from . import gpu, library
from .call_cache import Plan, Tensors
from .op import Op
from .plan import layouts_of
from .program import Program

Counts = Iterable[tuple[int, int]]  # Each says how many values were wrong, and how many there were.


class WrongResult(RuntimeError):
    pass


class Subject(NamedTuple):
    """What one check vouches for."""

    unit: Unit
    target: Target
    product: tuple[Variant, Config] | None = None

    @classmethod
    def of(cls, target: Target, variant: Variant, config: Config) -> Subject:
        return cls(Kernel.serving(target.arch, variant, config), target, (variant, config))

    @property
    def name(self) -> str:
        """Stream-K is a run-time setting, but takes a path of its own through the kernel."""
        path = "stream-K" if self.product and self.product[1].stream_k else ""
        return f"{_stem(self.unit)}-{digest(self.target.card, path)}.checked"


# By the kind of library. Each family of ops adds its own, which takes a subject and a device.
CHECKS: dict[type[Unit], Callable[[Subject, int], Counts]] = {}

_stem = functools.cache(stem)
_passed: set[str] = set()
_under_way: ContextVar[tuple[str, ...]] = ContextVar("checks", default=())


def guard(program: Program, subject: Subject) -> None:
    """Has the subject checked before the program first runs."""
    device, name = program.device, subject.name

    def guarded(plan: Plan) -> Plan:
        def checking_first(*arguments: Any) -> Any:
            if name not in _passed and name not in _under_way.get():
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        f"{subject.unit.name} has to be checked on this GPU before a graph "
                        "captures it; call fp8gemm.warm_up(model), or make the call once outside"
                    )
                if not passes(subject, device):
                    return None
            return plan(*arguments)

        return checking_first

    if not _has_passed(subject):
        program.guards.append(guarded)


def check(subject: Subject, device: int) -> None:
    """Raises WrongResult unless the library gives the reference's results. It synchronises."""
    token = _under_way.set((*_under_way.get(), subject.name))
    try:
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            wrong, total = map(sum, zip(*CHECKS[type(subject.unit)](subject, device), strict=True))
    finally:
        _under_way.reset(token)
    if wrong:
        raise WrongResult(
            f"{subject.unit.name} got {wrong} of {total} values wrong in a check on "
            f"{subject.target}. Please report this"
        )
    _passed.add(subject.name)
    with contextlib.suppress(OSError, build.BuildError):  # Memory will do for a read-only cache.
        (build.cache_folder() / subject.name).touch()


def passes(subject: Subject, device: int) -> bool:
    """A product that fails is set aside, so that the tables choose another. Other kernels raise."""
    if subject.product and is_set_aside(subject.target, *subject.product):
        return False
    try:
        check(subject, device)
    except WrongResult as error:
        if subject.product is None:
            raise
        set_aside(subject.target, *subject.product)
        warnings.warn(f"{error}. That kernel is set aside", stacklevel=2)
        return False
    return True


def make_ready(
    target: Target, variants: Iterable[Variant], units: Iterable[Unit], device: int
) -> dict[Subject, bool]:
    """Builds, loads and checks the units, and all that the tables can choose for the variants. It
    says which passed, and raises if that leaves a product with nothing."""
    from ..build.prebuild import build_all

    groups = {
        variant: [Subject.of(target, variant, c) for c in configs_in_tables(target, variant)]
        for variant in variants
    }
    subjects = [*(Subject(unit, target) for unit in units), *itertools.chain(*groups.values())]
    build_all(subject.unit for subject in subjects)
    passed = {}
    for subject in subjects:
        library.load(subject.unit)
        passed[subject] = subject.name in _passed or passes(subject, device)
    for variant, own in groups.items():
        if own and variant.epilogue == "plain" and not any(map(passed.get, own)):
            raise WrongResult(f"no kernel for {variant} passed its check on {target}")
    return passed


def run_once(
    device: int, tensors: Sequence[Tensor], lower: Callable[..., Program], *scalars: float
) -> Any:
    """For a check of steps that no op has alone. `lower` takes the tensors' layouts."""
    moved = tuple(tensor.to(device) for tensor in tensors)
    with gpu.current(device):
        program = lower(*layouts_of(moved))
    return program.finish()(moved, [tensor.data_ptr() for tensor in moved], scalars)


def both_results(op: Op[Any], tensors: Tensors, options: Any, device: int) -> tuple[Any, Any]:
    """The op's results on the device, and those of its reference."""
    moved = tuple(None if tensor is None else tensor.to(device) for tensor in tensors)
    return op.plans.call(moved, options), op.evaluate(op.arguments(tensors, options), ())


def normal(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


def count_unequal(found: Tensor, expected: Tensor) -> tuple[int, int]:
    bits = (t.view(torch.uint8) if t.itemsize == 1 else t.float() for t in (found, expected))
    return int((next(bits).cpu() != next(bits)).sum()), expected.numel()


def count_far(found: Tensor, expected: Tensor, roundings: int = 1) -> tuple[int, int]:
    """Those further off than fast accumulation and so many roundings to e4m3 explain."""
    allowed = roundings * 0.07 * expected.abs() + 0.01 * expected.abs().amax(dim=1, keepdim=True)
    return int((~((found.cpu() - expected).abs() <= allowed)).sum()), expected.numel()


def _has_passed(subject: Subject) -> bool:
    with contextlib.suppress(OSError, build.BuildError):
        return subject.name in _passed or (build.cache_folder() / subject.name).exists()
    return False
