"""The patches of other libraries. Those that layers need last only while a frozen layer exists.

`save_pretrained` would write codes without saying that they have scales. transformers' hook for
that belongs to a whole model, which a layer or a block that is converted on its own cannot reach.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._checkpoints import saving, saving_diffusion

_lock = threading.RLock()
_counted: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_layers = 0
_originals: dict[Any, Any] = {}


def apply_for(layer: torch.nn.Module) -> None:
    """In the libraries that the program has imported, until the layer is gone."""
    global _layers
    with _lock:
        if layer not in _counted:
            _counted.add(layer)
            _layers += 1
            weakref.finalize(layer, _release).atexit = False
        for module, name, around in (
            ("transformers.modeling_utils", "PreTrainedModel", saving.save_pretrained),
            ("diffusers.models.modeling_utils", "ModelMixin", saving_diffusion.save_pretrained),
        ):
            owner = getattr(sys.modules.get(module), name, None)
            if owner is not None and owner not in _originals:
                _originals[owner] = original = owner.save_pretrained
                owner.save_pretrained = _wrapped(original, around)


def _wrapped(original: Any, around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return around(original, self, *arguments, **keywords)

    return wrapper


def _release() -> None:
    global _layers
    with _lock:
        _layers -= 1
        for owner, original in [] if _layers else list(_originals.items()):
            is_on_top = getattr(owner.save_pretrained, "__wrapped__", None) is original
            if is_on_top:
                owner.save_pretrained = _originals.pop(owner)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """For a module's function or a class method. `around` gets the original function first. It
    returns what undoes this."""
    original = vars(owner)[name]
    wrapper = _wrapped(getattr(original, "__func__", original), around)
    setattr(owner, name, classmethod(wrapper) if isinstance(original, classmethod) else wrapper)
    return lambda: setattr(owner, name, original)


class ConfigReader:
    """Takes the place of a library's class for a `quantization_config`, or of None. `read` gets
    that, and a file's settings."""

    def __init__(self, original: Any, read: Callable[[Any, dict[str, Any]], Any]) -> None:
        self._original, self.from_dict = original, functools.partial(read, original)

    def __instancecheck__(self, config: object) -> bool:
        return isinstance(config, self._original or ())
