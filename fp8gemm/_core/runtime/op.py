"""An op, and the way of a call to it. All that is common to ops derives from their declaration."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import namedtuple
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._support.checks import check_tensor
from ..._support.layout import Result
from ..._support.torch_internals import is_intercepted
from .call_cache import CallCache, Tensors
from .declaration import Input, Option, Parameter, Scalar
from .plan import make_plan
from .program import Program
from .templates import Templates

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


class Checked(Protocol):
    @property
    def results(self) -> tuple[Result, ...]: ...


_Checked = TypeVar("_Checked", bound=Checked)


def _record(name: str, parameters: tuple[Parameter, ...]) -> Any:
    defaults = [getattr(each, "default", None) for each in parameters]
    return namedtuple(name, [each.name for each in parameters], defaults=defaults)


def _taker(names: tuple[str, ...]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    return itemgetter(*names) if names[1:] else lambda given: tuple(map(given.get, names))


class Op(ABC, Generic[_Checked]):
    """It is called with three tuples, which hold its inputs, options and scalars in their declared
    order; `Inputs` and `Options` make the first two by name. It returns its one result, or a tuple
    of them."""

    def __init__(self, name: str, *parameters: Parameter) -> None:
        self.name, self.parameters = name, parameters
        self.inputs = tuple(p for p in parameters if isinstance(p, Input))
        self.options = tuple(p for p in parameters if isinstance(p, Option))
        self.scalars = tuple(p for p in parameters if isinstance(p, Scalar))
        groups = (self.inputs, self.options, self.scalars)
        self.name_groups = tuple(tuple(p.name for p in group) for group in groups)
        self.Inputs: Any = _record("Inputs", self.inputs)
        self.Options: Any = _record("Options", self.options)
        self.planned_names = self.name_groups[0] + self.name_groups[1]
        self.defaults = {p.name: getattr(p, "default", None) for p in parameters}
        self._groups_in = tuple(map(_taker, self.name_groups))
        self.narrowed: dict[tuple[str, ...], Op[_Checked]] = {}
        self.out_place = next((i for i, p in enumerate(self.inputs) if p.written), None)
        self.neighbours = tuple(
            (self.name_groups[0].index(p.after), i)
            for i, p in enumerate(self.inputs)
            if p.after in self.defaults
        )
        self.templates = Templates(self.inputs)
        self.plans = CallCache(lambda *call: make_plan(self, *call), self.neighbours)

    @abstractmethod
    def check(self, arguments: dict[str, Any]) -> _Checked:
        """Takes inputs and options by name; the inputs are tensors or their layouts."""

    @abstractmethod
    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        """The results without kernels of its own: on a CPU, and where `lower` asks for it."""

    @abstractmethod
    def lower(self, checked: _Checked, arguments: dict[str, Any], program: Program) -> None:
        """Appends the kernels that compute the results."""

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        """Makes the call in a way that torch can see. It has its scalars too."""
        raise NotImplementedError(f"{self.name} takes only plain tensors")

    def __call__(
        self, tensors: Tensors, options: tuple[Any, ...], scalars: tuple[float, ...] = ()
    ) -> Any:
        """Goes round torch's dispatcher, which saves host time, unless something there has to see
        the call."""
        if not is_dynamo_compiling() and not is_intercepted():
            for tensor in tensors:
                if tensor is not None and (
                    type(tensor) not in PLAIN_TYPES
                    or (tensor.requires_grad and torch.is_grad_enabled())
                ):
                    break
            else:
                try:
                    return self.plans.call(tensors, options, scalars)
                except RuntimeError:  # Perhaps a tensor that has no address.
                    self.check_inputs(tensors)
                    raise
        self.check_inputs(tensors)
        named_scalars = dict(zip(self.name_groups[2], scalars, strict=True))
        return self.dispatch({**self.arguments(tensors, options), **named_scalars})

    def by_name(self, arguments: dict[str, Any]) -> Any:
        """Calls an op that has no scalars. What is not named has its default."""
        if is_dynamo_compiling():
            given = self.defaults | arguments
            groups: list[Any] = [tuple(given[name] for name in each) for each in self.name_groups]
            return self(*groups)
        own = self.narrowed.get(names := tuple(arguments)) or self.taking(*names)
        return own(own._groups_in[0](arguments), own._groups_in[1](arguments))

    def taking(self, *names: str) -> Op[_Checked]:
        """The same op with only these parameters. Each one less saves every call some host time."""
        if unknown := {*names} - {*self.defaults}:
            raise TypeError(f"{self.name} has no parameter {min(unknown)}")
        return self.narrowed.setdefault(names, _Narrowed(self, names))

    def arguments(self, arrays: Tensors | list[Any], options: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.planned_names, (*arrays, *options), strict=True))

    def check_inputs(self, tensors: Tensors) -> None:
        first = (self.inputs[0].name, tensors[0])
        for declared, tensor in zip(self.inputs, tensors, strict=True):
            if tensor is not None or not (declared.optional or declared.written):
                check_tensor(declared.name, tensor, declared.dtypes, first)


class _Narrowed(Op[_Checked]):
    def __init__(self, whole: Op[_Checked], names: tuple[str, ...]) -> None:
        super().__init__(whole.name, *(each for each in whole.parameters if each.name in names))
        self._whole = whole

    def check(self, arguments: dict[str, Any]) -> _Checked:
        return self._whole.check(self._whole.defaults | arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        return self._whole.evaluate(self._whole.defaults | arguments, scalars)

    def lower(self, checked: _Checked, arguments: dict[str, Any], program: Program) -> None:
        self._whole.lower(checked, self._whole.defaults | arguments, program)

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        return self._whole.dispatch(self._whole.defaults | arguments)
