"""Fuses a block in eager mode, by putting its operations off until something needs their values.

The block's own code runs on every call. Its input is a Tracked tensor, and a layer, a norm or any
arithmetic on such a tensor gives another, which has only a node. Any other operation first
*releases* its arguments: they and all that depends on them are computed, and become ordinary
tensors. So nothing can change what an operation that was put off will read.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from .._core.runtime import gpu
from .._formats.elements import WIDE_DTYPES
from .._ops.norm.check import Norm
from .._ops.quantize.calls import quantize_tokens
from .._ops.tokens import as_rows
from .._support import torch_internals as internals
from .calls import Call, as_mlp
from .evaluating import Evaluator, Guesses
from .nodes import HALVES, RULES, Node, Unknown, Uses, half_at, node_for, part_of
from .patterns import inner_of
from .scopes import Groups, Scope, current

_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "layout")
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_MOST_SAMPLES = 64
_SWAPS = ("transpose", "permute", "movedim")
_VIEWS = ("view", "reshape", "unflatten", "flatten", "unsqueeze", *_SWAPS)
_HALVING = ("chunk", "__getitem__")
_FRESH = ("cat", "scaled_dot_product_attention")  # They only read, and give new memory.
_IN_PLACE = {f"{name}_": name for name in RULES}
_IN_PLACE |= {f"__i{name}__": f"__{name}__" for name in ("add", "sub", "mul", "truediv")}
_ACTIVATING = ("gelu", "silu", "relu", "sigmoid", "tanh", "erf", "pow")
_PASSING = ("to", "type", "type_as", "float", "dropout", "layer_norm", "rms_norm")


class Tracked(Tensor):
    """A tensor of which a scope sees every use."""

    node: Node
    scope: Deferring

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _METADATA:
            scope = current()
            if isinstance(scope, Deferring) and scope.is_usual():
                try:
                    return scope.apply(function, args, kwargs)
                except Unknown:
                    pass
            for tensor in [*_tracked_in((args, [*kwargs.values()]))]:
                if isinstance(tensor, Tracked):
                    tensor.scope.release(tensor)
        with internals.without_torch_function():
            return function(*args, **kwargs)


class _Deferred(Tracked):
    """One that has no memory yet."""

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ that calls operators on it."""
        if internals.arguments_written_by(operator, args, kwargs or {}):
            for tensor in _tracked_in(args):
                tensor.scope.compute_dependants(tensor.node)
        args, kwargs = internals.tree_map_only(
            _Deferred, lambda tensor: tensor.scope.value_of(tensor.node), (args, kwargs or {})
        )
        return operator(*args, **kwargs)


_TRACKED = (Tracked, _Deferred)


def _tracked_in(items: Any) -> Iterator[Tracked]:
    for item in items:
        if isinstance(item, Tracked):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tracked_in(item)


class Deferring(Scope, Evaluator):
    """It tracks those of the block's arguments whose rows have one of the `widths`. If it
    `is_hurried`, it only finds the groups, and computes just what a Hurried scope will."""

    def __init__(
        self, first: Tensor, groups: Groups, guesses: Guesses, widths: Any, is_hurried: bool
    ) -> None:
        Scope.__init__(self, groups)
        Evaluator.__init__(self, guesses)
        internals.before_compiling(_give_way_to_the_compiler)
        self._device, self._rank = first.device, first.dim()
        self._widths, self._is_hurried = widths, is_hurried
        self._state = self._present_state()
        self._tensors: list[weakref.ref[Tracked]] = []
        self._inputs = Node(None, (), (), None)  # They may share memory.

    def call(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = dict[int, Tensor]()

        def tracked(value: Any) -> Any:
            if type(value) is not Tensor or value.shape[-1:] not in self._widths:
                return value
            if id(value) not in inputs and self._holds_tokens(value):
                inputs[id(value)] = self.tracked(value.detach(), self._inputs)
            return inputs.get(id(value), value)

        try:
            result = super().call(
                forward, map(tracked, args), {k: tracked(v) for k, v in kwargs.items()}
            )
        finally:
            self.release_all()
        self.forget_wrong_guesses()
        self._remember_groups()
        return result

    def is_usual(self) -> bool:
        """Whether an operation now would run as one at the block's start."""
        return self._present_state() == self._state and not self.has_met_compiler

    def linear(self, layer: Any, x: Any) -> Tensor | None:
        self.called.add(layer)
        if type(x) in _TRACKED and x.scope is self and self.is_usual():
            if (known := self._known(layer, x.node)) is not None:
                return known  # type: ignore[no-any-return]
        return None if (call := layer.as_call()) is None else self.product(call, x)

    def product(self, call: Call, x: Any) -> Tensor | None:
        is_own, first = type(x) in _TRACKED and x.scope is self, call.layers[0]
        if not (is_own or (type(x) is Tensor and self._holds_tokens(x))) or not self.is_usual():
            return None
        if self._is_hurried and (not is_own or len(call.layers) > 1):
            return None
        node, beside = x.node if is_own else _leaf(x), tuple[Node, ...]()
        if not first.can_take(node.shape, node.dtype):
            return None
        if not is_own:  # Its owner may change it, so the tokens are taken from it now.
            if (rule := first.early_rule).granularity is None:
                return None
            tokens = quantize_tokens(as_rows(x), rule)
            parts = _leaf(tokens.data.view(x.shape)), _leaf(tokens.scale)
            node = Node("tokens", parts, x.shape, x.dtype)
        elif node.op not in (None, "norm") and (found := self._as_mlp(call, node)):
            call, node, beside = found
        shape = (*node.shape[:-1], call.layers[-1].out_features)
        _note_read(node)
        self.may_join(product := Node("call", (node, *beside), shape, node.dtype, call))
        product.uses = Uses()
        return self._deferred(product)

    def norm(self, x: Any, norm: Norm, parameters: Any, dtype: Any) -> Tensor | None:
        is_own = type(x) in _TRACKED and x.scope is self
        if not self.is_usual() or not (is_own or type(x) is Tensor):
            return None
        if self._is_hurried or not is_own:
            result: Any = super().norm(self._plain_value(x), norm, parameters, dtype)
            is_tracked = self._is_hurried and self._can_read(result)
            return self.tracked(result) if is_tracked else result
        # Parameters do not change while a block runs.
        vectors = (name and _leaf(parameters[name]) for name in norm[:2])
        return self._deferred(Node("norm", (x.node, *vectors, *norm[2:]), x.node.shape, dtype))

    def apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Raises Unknown unless the operation only reads its arguments, or can be put off."""
        name, first = getattr(function, "__name__", ""), args[0] if args else None
        if name in _VIEWS or name in _HALVING:
            return self._view(name, function, args, kwargs)
        if self._is_hurried:
            raise Unknown
        if name in _FRESH and "out" not in kwargs:
            return self._fresh(name, function, args, kwargs)
        if name == "contiguous" and len(args) == 1 and not kwargs and self._own(first).op == "call":
            return first
        in_place = name in _IN_PLACE or kwargs.get("inplace", False)
        if (name := _IN_PLACE.get(name, name)) not in RULES:
            raise Unknown
        kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
        node, is_safe = self._node(name, function, args, kwargs)
        if isinstance(first, Tracked) and node is first.node:
            return first
        if in_place:
            old = self._own(first)
            is_alike = (old.shape, old.dtype) == (node.shape, node.dtype)
            if old.op is None or old.base or old.is_viewed or not is_alike:
                raise Unknown
            pure = getattr(Tensor, name, None) or getattr(torch.nn.functional, name)
            node.source, first.node = (pure, *node.source[1:]), node  # type: ignore[union-attr]
            if not is_safe:
                self.value_of(node)
            return first
        return self._deferred(node) if is_safe else self.tracked(self.value_of(node).detach())

    def tracked(self, value: Tensor, base: Node | None = None) -> Tensor:
        """For an object that nobody else has."""
        node = _leaf(value.detach())
        node.base, value.__class__ = base, Tracked
        return self._adopted(value, node)

    def release(self, tensor: Tracked) -> None:
        root = tensor.node.base or tensor.node
        self._release([each for each in self._alive() if _reaches(each.node, root)])

    def release_all(self) -> None:
        self._release(self._alive())

    def compute_dependants(self, node: Node) -> None:
        for each in [each.node for each in self._alive() if _reaches(each.node, node.base or node)]:
            self.value_of(each)

    def _known(self, layer: Any, x: Node) -> Tensor | None:
        if (node := self.early.pop((layer, x), None)) is not None:
            return self._deferred(node)
        return self.from_its_group(layer, x, lambda call: self.run(call, x))

    def _remember_groups(self) -> None:
        """The next call runs them at once and stays out of their attention, with the same bits."""
        for group in self.joined:
            if self._is_hurried or not any(uses.is_read for uses in group.values()):
                layers = {layer: uses.needs_contiguous for layer, uses in group.items()}
                self.groups.update(dict.fromkeys(layers, layers))

    def _present_state(self) -> tuple[Any, ...]:
        stream = self._device.type == "cuda" and gpu.current_stream(self._device.index)
        return stream, torch.is_grad_enabled(), internals.is_any_autocast_enabled()

    def _can_read(self, tensor: Tensor) -> bool:
        return (
            tensor.dtype in WIDE_DTYPES
            and tensor.device == self._device
            and tensor.dim() > 0
            and tensor.layout is torch.strided
            and not tensor.is_nested
        )

    def _holds_tokens(self, tensor: Tensor) -> bool:
        """A row for each sample is not worth putting off."""
        return self._can_read(tensor) and (
            tensor.dim() >= self._rank or len(tensor) > _MOST_SAMPLES
        )

    def _own(self, tensor: Any) -> Node:
        if not isinstance(tensor, Tracked) or tensor.scope is not self:
            raise Unknown
        return tensor.node

    def _plain_value(self, tensor: Any) -> Any:
        return self.value_of(self._own(tensor)) if isinstance(tensor, Tracked) else tensor

    def _alive(self) -> list[Tracked]:
        tensors: Iterator[Any] = (reference() for reference in self._tensors)
        return [tensor for tensor in tensors if type(tensor) in _TRACKED]

    def _adopted(self, tensor: Any, node: Node) -> Tensor:
        tensor.node, tensor.scope = node, self
        self._tensors.append(weakref.ref(tensor))
        return tensor  # type: ignore[no-any-return]

    def _deferred(self, node: Node) -> Tensor:
        tensor = Tensor._make_wrapper_subclass(
            _Deferred, node.shape, dtype=node.dtype, device=self._device
        )
        internals.forbid_address(tensor)
        return self._adopted(tensor, node)

    def _node(self, name: str, function: Any, args: Any, kwargs: Any) -> tuple[Node, bool]:
        """And whether nothing that it reads can change unseen."""
        others: list[Node] = []

        def node_of(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if isinstance(value, Tracked):
                if (node := self._own(value)).is_reordered:  # No pattern goes on from there.
                    raise Unknown
                if name in _ACTIVATING:
                    (node.base or node).is_taken = True
                elif name in _PASSING:
                    return node
                _note_read(node)
                return node
            if type(value) not in (Tensor, torch.nn.Parameter) or not self._can_read(value):
                raise Unknown
            others.append(_leaf(value))
            return others[-1]

        args, kwargs = [*map(node_of, args)], {k: node_of(v) for k, v in kwargs.items()}
        node = node_for(name, args, kwargs)
        if node in args or name == "type_as":  # Only the other's type counts.
            others = [each for each in others if each is args[0]]
            if others:
                raise Unknown
        if node not in args:
            node.source = function, args, kwargs
        others = [each for each in others if type(each.source) is Tensor]
        is_safe = all(
            len(each.shape) < 2 or each.shape[-2] == 1 < node.shape[-2] for each in others
        )
        for each in others if is_safe else ():  # A row for each sample is cheap to keep.
            each.source = each.source.clone()
        return node, is_safe

    def _fresh(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "cat" and args:
            with contextlib.suppress(Unknown):  # It may be what an MLP's last product reads.
                return self._side_by_side(*args, **kwargs)
        plain = [
            [*map(self._plain_value, a)] if type(a) in (list, tuple) else self._plain_value(a)
            for a in args
        ]
        result = function(*plain, **{name: self._plain_value(a) for name, a in kwargs.items()})
        return self.tracked(result) if type(result) is Tensor and self._can_read(result) else result

    def _side_by_side(self, tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
        *others, last = tensors
        is_plain = [*map(type, others)] == [Tensor] and self._can_read(others[0])
        nodes = [*map(_leaf if is_plain else self._own, others), self._own(last)]
        node = node_for("cat", (nodes, *args), kwargs)
        if nodes[1].op in (None, "view"):
            raise Unknown
        if is_plain:  # Its owner may change it.
            nodes[0].source = nodes[0].source.clone()
        return self._deferred(node)

    def _view(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x = self._own(args[0] if args else None)
        root, rest = x.base or x, args[1:]
        if root.op is None and not root.is_slice and name not in _HALVING and not self._is_hurried:
            result = function(self.value_of(x), *rest, **kwargs)
            if not self._can_read(result):
                raise Unknown
            return self.tracked(result.detach(), root)
        # No pattern has a view of anything else. A query's norm waits for the key and the value.
        if root.op not in ("call", "norm") and not root.is_slice:
            raise Unknown
        if name in _HALVING:
            nodes = [_half(x, place) for place in _halves_taken(name, x, *rest, *kwargs.values())]
        else:
            outline = function(torch.empty(x.shape, dtype=x.dtype, device="meta"), *rest, **kwargs)
            if outline.dtype != x.dtype:
                raise Unknown
            keeps_tokens = outline.shape[: len(root.shape) - 1] == root.shape[:-1]
            if name == "view" and root.op != "norm" and not keeps_tokens:
                root.uses.needs_contiguous = True  # A slice may allow it only at these sizes.
            nodes = [Node("view", (x,), outline.shape, x.dtype, (function, (x, *rest), kwargs))]
        for node in nodes:
            node.base, node.is_reordered = root, x.is_reordered or name in _SWAPS
        x.is_viewed = True
        return tuple(map(self._deferred, nodes)) if name == "chunk" else self._deferred(nodes[0])

    def _as_mlp(self, down: Call, inner: Node) -> tuple[Call, Node, tuple[Node, ...]] | None:
        if (found := inner_of(inner)) is None:
            return None
        activation, is_gated, firsts, beside = found
        call = as_mlp([*(first.source for first in firsts), down], activation, is_gated)
        if call is None or firsts[0].dtype != inner.dtype:
            return None
        for first in firsts:
            first.is_taken = True
        return call, firsts[0].args[0], (beside,) if beside else ()

    def _release(self, tensors: list[Tracked]) -> None:
        nodes = [tensor.node for tensor in tensors]
        with contextlib.ExitStack() as stack:
            if not self.is_usual():
                self._as_at_the_start(stack)
            for node in nodes:
                root = node.base or node
                # Unless it has moved the axes, code may count on a contiguous result.
                if (root.op == "call" or root.is_slice) and not node.is_reordered:
                    root.source = self.value_of(root).contiguous()
                    root.uses.needs_contiguous = True
            values = [self.value_of(node) for node in nodes]
        for tensor, value in zip(tensors, values, strict=True):
            del tensor.node, tensor.scope
            if type(tensor) is _Deferred:
                internals.swap_contents(tensor, value.detach())
            else:
                tensor.__class__ = Tensor  # type: ignore[assignment]

    def _as_at_the_start(self, stack: contextlib.ExitStack[Any]) -> None:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(self._device.type, enabled=False))
        if self._device.type == "cuda" and self._present_state()[0] != self._state[0]:
            first = (
                torch.cuda.ExternalStream(self._state[0], self._device)
                if self._state[0]
                else torch.cuda.default_stream(self._device)
            )
            stack.callback(torch.cuda.current_stream(self._device).wait_stream, first)
            stack.enter_context(torch.cuda.stream(first))


def _give_way_to_the_compiler(*_: object) -> None:
    """The block has called a compiled function, which can take only ordinary tensors."""
    if isinstance(scope := current(), Deferring):
        scope.has_met_compiler = True
        scope.release_all()


def _halves_taken(name: str, x: Node, *arguments: Any) -> tuple[int, ...]:
    match name, arguments:
        case "chunk", (int(2), int(-1)) if x.shape[-1] % 2 == 0:
            return 0, 1
        case "__getitem__", ((EllipsisType(), slice(step=None) as part),):
            return (half_at(x, part.start, part.stop),)
    raise Unknown


def _half(x: Node, place: int) -> Node:
    node = part_of(x, HALVES[place])
    node.source = Tensor.narrow, (x, -1, place * node.shape[-1], node.shape[-1]), {}
    return node


def _leaf(tensor: Tensor) -> Node:
    return Node(None, (), tensor.shape, tensor.dtype, tensor)


def _note_read(node: Node) -> None:
    """Patterns see through views, casts and norms."""
    while (node := node.base or node).op in ("to", "norm"):
        node = node.args[0]
    if node.op == "call" or node.is_slice:
        node.uses.is_read = True


def _reaches(node: Node, root: Node) -> bool:
    """Whether it lies in the root's memory, or has yet to read that."""
    seen, pending = {node}, [node]
    for each in pending:
        if each is root or each.base is root:
            return True
        fresh = {arg for arg in each.args if type(arg) is Node} - seen
        seen |= fresh
        pending += fresh
    return False
