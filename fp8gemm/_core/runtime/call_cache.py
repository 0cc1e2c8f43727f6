"""Remembers what was worked out for a kind of call. Every call pays for one look-up here."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from ..._support import settings
from ..._support.torch_internals import guard, sm_carve_out

Tensors = tuple[Any, ...]  # Each is a tensor or None.
Neighbours = tuple[tuple[int, int], ...]  # Pairs of places among them.

# Takes a call's tensors, their addresses and its scalars. It returns None, and has done nothing, if
# it was made for another CUDA context, or if one of its kernels has been set aside.
Plan = Callable[[Tensors, list[int], tuple[float, ...]], Any]

SKEW = 32  # Plans may depend on an address only modulo this.
_MAX_KEYS = 8192
_MAX_LAYOUTS = 32  # Shapes, types and strides that share a key.


def touching(tensors: Tensors, neighbours: Neighbours) -> Neighbours:
    """The pairs whose second tensor begins where the first ends."""
    found: Neighbours = ()
    for pair in neighbours:
        if (later := tensors[pair[1]]) is not None and (earlier := tensors[pair[0]]) is not None:
            if later.data_ptr() == earlier.data_ptr() + earlier.nbytes:
                found += (pair,)
    return found


class CallCache:
    def __init__(self, make: Callable[[Tensors, Any], Plan], neighbours: Neighbours = ()) -> None:
        self._make, self._neighbours = make, neighbours
        self._adding = threading.Lock()
        self.entries: OrderedDict[Hashable, tuple[tuple[Any, Plan], ...]] = OrderedDict()

    def call(self, tensors: Tensors, options: Hashable, scalars: tuple[float, ...] = ()) -> Any:
        """Runs the plan for such tensors and options, which is made if there is none."""
        parts, present, addresses = [options, settings.current, sm_carve_out()], [], []
        for tensor in tensors:
            if tensor is None:
                parts.append(None)
                addresses.append(0)
            else:
                address = tensor.data_ptr()
                parts.append(tensor.numel() * SKEW + address % SKEW)
                addresses.append(address)
                present.append(tensor)
        if self._neighbours:
            parts.append(touching(tensors, self._neighbours))
        key = tuple(parts)
        for fits, plan in self.entries.get(key, ()):
            if fits(*present) and (result := plan(tensors, addresses, scalars)) is not None:
                return result

        plan = self._make(tensors, options)
        with self._adding:
            others = self.entries.pop(key, ())[: _MAX_LAYOUTS - 1]
            self.entries[key] = ((guard(present), plan), *others)
            while len(self.entries) > _MAX_KEYS:
                self.entries.popitem(last=False)
        if (result := plan(tensors, addresses, scalars)) is not None:
            return result
        if settings.current is parts[1]:
            raise RuntimeError("the CUDA context changed during the call")
        return self.call(tensors, options, scalars)
