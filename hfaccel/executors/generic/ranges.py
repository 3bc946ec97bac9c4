"""Lets a traced step find its positions as `arange(n, n + k)` or `x[n : n + k]`.

There `n` is the cache's length, which in a trace is a tensor. torch would read it on the host.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ADDING = ("add", "__add__", "__radd__")


class _Length(NamedTuple):
    tensor: Tensor  # Held, so that no other takes its identity.
    base: int  # The identity of the counter that it was computed from.
    offset: int


class LengthRanges(TorchFunctionMode):
    def __init__(self, counters: Iterable[Tensor]) -> None:
        super().__init__()
        self._lengths = {id(x): _Length(x, id(x), 0) for x in counters}

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function is torch.arange and len(args) == 2 and (count := self._distance(*args)):
            return torch.arange(count, **kwargs) + args[0]
        if name == "__getitem__":
            args = (args[0], self._without_lengths(*args))
        result = function(*args, **kwargs)
        if name in _ADDING and len(args) == 2 and type(args[1]) is int and not kwargs:
            if length := self._lengths.get(id(args[0])):
                self._lengths[id(result)] = _Length(result, length.base, length.offset + args[1])
        elif name.endswith("_") and not name.endswith("__") or name.startswith("__i"):
            self._lengths.pop(id(args[0]) if args else 0, None)  # Changed in place.
        return result

    def _distance(self, start: Any, end: Any) -> int | None:
        first = self._lengths.get(id(start))
        last = self._lengths.get(id(end))
        if not (first and last and first.base == last.base and 0 <= first.offset < last.offset):
            return None
        return last.offset - first.offset

    def _without_lengths(self, tensor: Tensor, index: Any) -> Any:
        """Turn a slice between lengths into a tensor of places, while it lies inside `tensor`."""
        parts = index if type(index) is tuple else (index,)
        if not all(type(part) is slice for part in parts) or len(parts) > tensor.ndim:
            return index
        for dim, part in enumerate(parts):
            count = self._distance(part.start, part.stop) if part.step is None else None
            if count and part.stop <= tensor.shape[dim]:  # The plan checks this at each step.
                places = torch.arange(count, device=part.start.device) + part.start
                return (*parts[:dim], places, *parts[dim + 1 :])
        return index
