"""The encoder's side of a decode step, in tensors of fixed shape and address.

A *padded* step has spare columns after the encoder's, and sees no tensor of another length. So it
serves sources of many lengths. A model that cannot take that gets a step for each exact shape.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.cross_kv import CrossKV
from hfaccel.kernels.runtime import ceil_div, next_power_of_two

MIN_SOURCE_MULTIPLE = 64


class Hidden:
    """Stands for a tensor that a padded step is not shown. Any use of it fails."""


def is_source(name: str, value: Any) -> bool:
    """Whether this argument of an encoder-decoder's step describes the encoder's input."""
    is_own = name.startswith("decoder_") or not isinstance(value, Tensor)
    return name == "encoder_outputs" or not is_own


def source_capacity(length: int) -> int:
    """Choose the columns for a source. One is always spare, so that every mask has a zero."""
    multiple = max(next_power_of_two(length + 1) // 4, MIN_SOURCE_MULTIPLE)
    return ceil_div(length + 1, multiple) * multiple


class SourceInputs:
    def __init__(
        self, cross: CrossKV, inputs: dict[str, Any], device: torch.device, is_padded: bool
    ) -> None:
        """Raises Uncapturable."""
        self.cross = cross
        self.is_padded = is_padded
        self.is_new = True  # Loaded since the step's conditions were last checked.
        self._length = length = cross.length
        self._capacity = capacity = source_capacity(length) if is_padded else length
        cross.reserve(length, capacity)
        like = cross.buffers[0]
        self.bias = like.new_zeros(1, 1, 1, capacity)
        self.bias[..., length:] = -torch.inf
        # Only the shapes of the encoder's own states are shown. Its keys and values say the rest.
        self.blank = torch.zeros(8, dtype=torch.uint8, device=device)
        self._given = inputs
        leaves, self._spec = tree_flatten(dict(sorted(inputs.items())))
        self._layouts = list(map(_layout, leaves))
        self._leaves = [self._stand_in(leaf, device) for leaf in leaves]
        self._copy(leaves)

    def arguments(self) -> dict[str, Any]:
        def shown(leaf: Any) -> Any:
            if not isinstance(leaf, _Blank):
                return leaf
            return self.blank.view(leaf.dtype)[0].expand(leaf.shape)

        return tree_unflatten(list(map(shown, self._leaves)), self._spec)

    def tensors(self) -> list[Tensor]:
        copies = (x for x in self._leaves if isinstance(x, Tensor))
        return [self.bias, self.blank, *copies, *self.cross.buffers]

    def signature(self) -> tuple[Any, ...]:
        """Describe all but the layouts of `tensors`."""
        others = (Tensor if isinstance(x, Tensor) else x for x in self._leaves)
        return (str(self._spec), self.is_padded, self.cross.repeats, *others)

    def move_to(self, tensors: list[Tensor]) -> None:
        """Go on in other `tensors`, which hold what its own do."""
        remaining = iter(tensors)
        self.bias = next(remaining)
        self.blank = next(remaining)
        self._leaves = [next(remaining) if isinstance(x, Tensor) else x for x in self._leaves]
        self.cross.move_to(list(remaining))

    def load(self, inputs: dict[str, Any], may_have_changed: bool) -> bool:
        """Follow a step's inputs and the cache. False if they no longer fit."""
        if self.cross.length != self._length:
            return False
        if not self.cross.reserve(self._length, self._capacity):
            return False
        is_same = inputs.keys() == self._given.keys()
        is_same = is_same and all(value is self._given[name] for name, value in inputs.items())
        if is_same and not may_have_changed:
            return True
        leaves, spec = tree_flatten(dict(sorted(inputs.items())))
        if spec != self._spec or list(map(_layout, leaves)) != self._layouts:
            return False
        self._given = inputs
        self._copy(leaves)
        return True

    def _stand_in(self, leaf: Any, device: torch.device) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        shape = list(leaf.shape)
        if is_by_column := leaf.ndim in (2, 3) and shape[1] == self._length:
            shape[1] = self._capacity
        if self.is_padded and not is_by_column:
            return Hidden
        if leaf.ndim > 2:
            return _Blank(tuple(shape), leaf.dtype)
        return torch.zeros(shape, dtype=leaf.dtype, device=device)

    def _copy(self, leaves: list[Any]) -> None:
        for own, given in zip(self._leaves, leaves, strict=True):
            if isinstance(own, Tensor):
                own[tuple(map(slice, given.shape))] = given
        self.is_new = True


def check_not_empty(inputs: dict[str, Any]) -> None:
    """A row that attends to nothing gets another result from each kernel."""
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.any(1).all():
        raise Uncapturable("a row's `attention_mask` has only zeros; leave that row out")


class _Blank(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def _layout(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
