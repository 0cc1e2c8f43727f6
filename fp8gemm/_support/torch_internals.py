"""Every private name of torch's that fp8gemm uses, each with a public way to the same end.

The private ones save host time. Where a version of torch lacks one, calls are only slower.
"""

from __future__ import annotations

import contextlib
import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.dlpack import from_dlpack

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN_KEY = re.compile(r"CPU|CUDA|Meta|ADInplaceOrView|Auto(grad|cast)\w+")


def _private(path: str, fallback: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


def _missing(*_: object) -> Tensor:
    raise RuntimeError("this version of torch does not have the operator")


current_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# Takes a shape, strides and a type, and allocates on the current GPU.
empty_on_gpu: Callable[..., Tensor] = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
sm_carve_out: Callable[[], int | None] = _private("_C._get_sm_carveout_experimental", lambda: None)

# Without these, every call goes through the dispatcher.
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: True)
_function_modes = _private("_C._is_torch_function_mode_enabled", lambda: True)
_transforms = _private("_C._are_functorch_transforms_active", lambda: True)
_jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]

_TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
_dispatch_keys = _private("_C._dispatch_keys", None)
_key_bits = _private("_C.DispatchKeySet.raw_repr", str)
_plain: dict[object, bool] = {}  # By those bits.

# The benchmark's peers.
scaled_mm: Callable[..., Tensor] = _private("_scaled_mm", _missing)
scaled_grouped_mm: Callable[..., Tensor] = _private("_scaled_grouped_mm", _missing)


def is_intercepted() -> bool:
    """Whether a mode, a transform or the tracer has to see every operator."""
    return bool(_dispatch_modes() or _function_modes() or _transforms() or _jit_tracing())


def holds_its_values(tensor: Tensor) -> bool:
    """False for a tensor whose memory is not its value, such as a negated view or a lazy zero."""
    if _dispatch_keys is None:
        return not tensor.is_neg() and tensor.untyped_storage().data_ptr() != 0
    keys = _dispatch_keys(tensor)
    if (bits := _key_bits(keys)) not in _plain:
        _plain[bits] = all(map(_PLAIN_KEY.fullmatch, re.findall(r"\w+", str(keys))[1:]))
    return _plain[bits]


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether other tensors have the same kinds, types, devices, shapes and strides."""
    if _TensorGuards is None:
        forms = list(map(_form, tensors))
        return lambda *others: list(map(_form, others)) == forms
    if len(set(map(id, tensors))) < len(tensors):  # torch's rejects a tensor that comes twice.
        each = [guard([tensor]) for tensor in tensors]
        return lambda *others: all(map(operator.call, each, others))
    made = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = made.check
    return check


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, holds_its_values(tensor)


def version_of(tensor: Tensor) -> object:
    """It differs after any write in place. Without the counter, it always differs."""
    return getattr(tensor, "_version", object())


_will_execute = _private("_C._will_engine_execute_node", lambda node: False)


def running_gradient(parameter: Tensor) -> Tensor | None:
    """Its `grad`, if the backward pass that is running would add to it with nothing watching.
    Distributed wrappers watch in ways that cannot be seen."""
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks")
    if (
        type(gradient := parameter.grad) is not Tensor
        or gradient.dtype != parameter.dtype
        or gradient.layout != torch.strided
        or torch.is_grad_enabled()
        or any(getattr(parameter, name, True) for name in hooks)
        or (torch.distributed.is_available() and torch.distributed.is_initialized())
    ):
        return None
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as own:  # A node's hooks show only through a handle.
            if len(own.hooks_dict_ref() or ()) != 1:
                return None
    try:
        return gradient if _will_execute(node) else None
    except RuntimeError:  # It is torch.autograd.grad that runs.
        return None


# A context in which operators skip autograd. Without it, torch only warns of a missing gradient.
below_autograd = _private("_C._AutoDispatchBelowAutograd", None)
_include_key = _private("_C._SetExcludeDispatchKeyGuard", lambda *_: contextlib.nullcontext())


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    keys = torch.DispatchKey.AutogradFunctionality
    with torch.inference_mode(False), torch.enable_grad(), _include_key(keys, False):
        yield


disabled_torch_function = torch.nn.Parameter.__torch_function__
without_torch_function = _private("_C.DisableTorchFunctionSubclass", None)
_count_function_modes = _private("_C._len_torch_function_stack", lambda: 0)
_without_last_function_mode = _private("overrides._pop_mode_temporarily", contextlib.nullcontext)
is_any_autocast_enabled = _private("_C._is_any_autocast_enabled", lambda: True)
# Has C++ that asks for the tensor's address raise.
forbid_address = _private("_C._set_throw_on_mutable_data_ptr", lambda tensor: None)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """A class's own `__torch_function__` still holds."""
    with contextlib.ExitStack() as stack:
        for _ in range(_count_function_modes()):
            stack.enter_context(_without_last_function_mode())
        yield


def arguments_written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    # Collectives do not say what they write.
    if operator.namespace == "c10d" and not operator.__name__.startswith("send"):
        names.append(declared[0].name)
    return tree_leaves([given.get(name) for name in names])


def swap_contents(first: Tensor, second: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses any tensor that compiled code has seen."""
    _private("_C._swap_tensor_impl", _missing)(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def with_own_storage(part: Tensor) -> Tensor:
    """The same bytes, in a storage of just their size. Another process still gets them by the
    handle of the allocation that they lie in."""
    own, whole, offset = from_dlpack(part), part.untyped_storage(), part.storage_offset()
    size = part.nbytes

    def share() -> tuple[Any, ...]:
        device, handle, _, start, *rest = whole._share_cuda_()
        return device, handle, size, start + offset, *rest

    own.untyped_storage()._share_cuda_ = share  # type: ignore[method-assign]
    return own


def constant_under_dynamo(function: _Function) -> _Function:
    """Has Dynamo call a function rather than trace it. The public decorator would import Dynamo;
    if the mark is renamed, the function costs a graph break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_rows_dynamic(matrix: Tensor) -> None:
    """Spares torch.compile a compilation, which it would otherwise spend to find that out."""
    _private("_dynamo.maybe_mark_dynamic", lambda *_: None)(matrix, 0)
    _private("_dynamo.mark_static", lambda *_: None)(matrix, 1)


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_can_see_hooks = all(
    hasattr(torch.nn.Module(), name) and hasattr(torch.nn.modules.module, f"_global{name}")
    for name in _HOOKS
)


def runs_only_its_forward(module: torch.nn.Module) -> bool:
    """Whether calling it is no more than calling its class's `forward`."""
    everywhere = torch.nn.modules.module
    return _can_see_hooks and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or "forward" in module.__dict__
        # Dynamo sets a guard for this, and none for the line above.
        or (torch.compiler.is_compiling() and not isinstance(module.forward, MethodType))
    )


def inner_modules_run_only_their_forward(block: torch.nn.Module) -> bool:
    """`runs_only_its_forward` for all that lies in a block, in a third of the time."""
    inner: list[Any] = [*block._modules.values()]
    for module in inner:
        if module is not None:
            own = module.__dict__
            if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
                return False
            if own.get("_compiled_call_impl") is not None:
                return False
            inner += own["_modules"].values()
    everywhere = torch.nn.modules.module
    return not (everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)


def before_compiling(callback: Callable[..., None]) -> None:
    """Has Dynamo call it before it looks at any frame, until it is reset."""
    handler = getattr(sys.modules.get("torch._dynamo"), "callback_handler", None)
    if handler is not None and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def add_inductor_rewrite(
    operator: Any,
    rewrite: Callable[[Any], None],
    turn: int,
    applies: Callable[[Any], bool] = lambda match: True,
) -> None:
    """Has Inductor call `rewrite` with a match for each call of the operator in a graph. Those of
    turn 0 come before those of turn 1."""
    try:
        from torch._inductor.fx_passes.post_grad import pass_patterns
        from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
    except ImportError:
        return
    passes: Any = pass_patterns[turn]
    register_graph_pattern(CallFunctionVarArgs(operator), applies, pass_dict=passes)(
        lambda match, *_, **__: rewrite(match)
    )


def fsdp_parameters() -> Iterator[Any]:
    """FSDP2's record of each parameter that it has sharded."""
    states = _private("distributed._composable_state._module_state_mapping", {})
    for reference in [*states.values()]:
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups or [getattr(state, "_fsdp_param_group", None)]:
            yield from getattr(group, "fsdp_params", ())
