"""Notices when code that is not stock's depends on the length of the mask or the cache.

A graph has the capacity of its buffers there. So one trial pass is given a length that nothing
else in the model has. The code may pass that on as a size, and attend over it, but no more.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Size, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from hfaccel.executors.generic.observation import Observation

_PRIMES = (211, 223, 227, 229, 233, 239, 241)
_DEED = "depends on the length of the mask or the cache"
# Their results have no length, and a masked column makes no difference to them.
_ATTENDING = {"matmul", "__matmul__", "bmm", "einsum", "scaled_dot_product_attention", "amax"}
_DESCRIBING = {"dtype", "device", "ndim", "dim", "is_cuda", "requires_grad", "is_floating_point"}
_READING = (
    *("eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "float", "hash", "neg", "repr", "format"),
    *(f"{side}{x}" for side in ("", "r") for x in ("add", "sub", "mul", "truediv", "floordiv")),
    *("mod", "rmod", "pow", "rpow", "and", "rand"),
)


def telltale_length(sizes: Iterable[int]) -> int:
    """Choose a length that divides none of the sizes."""
    sizes = set(sizes) - {0}
    return next((x for x in _PRIMES if all(size % x for size in sizes)), _PRIMES[0])


class _Length:
    """Stands for a length in a shape. Anything but giving it to torch ends the pass."""

    def __init__(self, value: int, watch: "LengthWatch") -> None:
        self.value = value
        self.watch = watch

    def __index__(self) -> int:
        """torch asks as it parses arguments, and so do `range` and a list's subscript."""
        self.watch.note_index(sys._getframe(1))
        return self.value

    def refuse(self, *args: Any) -> None:
        self.watch.observation.refuse(sys._getframe(1), _DEED)


for _name in _READING:
    setattr(_Length, f"__{_name}__", _Length.refuse)


class LengthWatch(TorchFunctionMode):
    def __init__(self, observation: Observation, length: int) -> None:
        super().__init__()
        self.observation = observation
        self._length = length
        self._indexed_at: set[tuple[FrameType, int]] = set()  # Until torch turns out to have asked.

    def note_index(self, frame: FrameType) -> None:
        self._indexed_at.add((frame, frame.f_lasti))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for frame, _ in self._indexed_at:
            self.observation.refuse(frame, _DEED)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        caller = sys._getframe(1)
        self._indexed_at.discard((caller, caller.f_lasti))
        given: list[Any] = []
        args, kwargs = _with_values((args, kwargs or {}), given)
        result = function(*args, **kwargs)
        is_unlike_int = _differs_from_an_int(function, result)
        if is_unlike_int and self.observation.called_by_foreign_code(caller):
            self.observation.refuse(caller, _DEED)
        has_length = any(type(x) is _Length or self._has_length(x) for x in given)
        if not (has_length and self.observation.called_by_foreign_code(caller)):
            return result
        is_property = function.__name__ == "__get__"
        name = (function.__self__ if is_property else function).__name__
        if isinstance(result, Size):
            return tuple(map(self._hidden, result))
        if name == "size":
            return self._hidden(result)
        keeps_length = result is not None and all(map(self._has_length, tree_leaves(result)))
        if not (keeps_length or name in _ATTENDING or name in _DESCRIBING):
            self.observation.refuse(caller, _DEED)
        return result

    def _has_length(self, value: Any) -> bool:
        return isinstance(value, Tensor) and any(map(self._is_length, value.shape))

    def _is_length(self, size: int) -> bool:
        return size > 0 and size % self._length == 0

    def _hidden(self, size: int) -> int | _Length:
        return _Length(size, self) if self._is_length(size) else size


def _differs_from_an_int(function: Any, result: Any) -> bool:
    """In a graph the cache's length is a tensor, with no negative power and no sum of truths."""
    if not isinstance(result, Tensor) or result.ndim or result.is_floating_point():
        return False
    return "pow" in function.__name__ or ("add" in function.__name__ and result.dtype == torch.bool)


def _with_values(value: Any, leaves: list[Any]) -> Any:
    """Give torch the integers behind any lengths in its arguments, and list those arguments."""
    if type(value) in (tuple, list):
        return type(value)([_with_values(item, leaves) for item in value])
    if type(value) is dict:
        return {key: _with_values(item, leaves) for key, item in value.items()}
    if type(value) is slice:
        return slice(*_with_values((value.start, value.stop, value.step), leaves))
    leaves.append(value)
    return value.value if type(value) is _Length else value
