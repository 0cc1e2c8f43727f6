"""Changes modules that accelerate has put hooks on. It is never imported from here."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


def set_class(module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    """A hook goes on calling the `forward` that it found, unless it is given the new one."""
    own = vars(module)
    wrapped = [
        name
        for name in ("forward", "_old_forward")
        if getattr(own.get(name), "__func__", None) is type(module).forward
    ]
    module.__class__ = kind
    for name in wrapped:
        own[name] = kind.forward.__get__(module)


@contextmanager
def onloaded(module: torch.nn.Module) -> Iterator[None]:
    """Brings back a module's offloaded weights. What it holds afterwards is offloaded again."""
    hook = _offloading_hook(module)
    if hook is None:
        yield
        return
    hook.pre_forward(module)
    try:
        yield
    finally:
        hook.weights_map, hook.tied_params_names = None, set()
        hook.init_hook(module)


def assemble_offloaded(module: Any, assemble: Callable[[str, Mapping[str, Any]], Any]) -> None:
    """Offloading keeps a state dict, and brings back one entry for each parameter. `assemble` takes
    the parameter's name and that state, and gives what to bring back."""
    if (hook := _offloading_hook(module)) is not None:
        hook.weights_map = _Assembling(hook.weights_map, assemble)


class _Assembling(UserDict[str, Any]):
    def __init__(self, state: Any, assemble: Callable[[str, Mapping[str, Any]], Any]) -> None:
        self.data, self._assemble = state, assemble

    def __getitem__(self, name: str) -> Any:
        return self._assemble(name, self.data)


def is_offloaded(model: torch.nn.Module, name: str) -> bool:
    """Whether a hook brings back the weights of the model's module of that name."""
    parts = name.split(".")
    owners = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts) + 1))
    return any(map(_offloading_hook, owners))


def _offloading_hook(module: torch.nn.Module) -> Any:
    outer = getattr(module, "_hf_hook", None)
    hooks = getattr(outer, "hooks", [outer])
    return next((hook for hook in hooks if getattr(hook, "offload", False)), None)
