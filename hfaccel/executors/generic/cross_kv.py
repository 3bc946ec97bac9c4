"""The keys and values that a decoder has computed from the encoder's output.

They never change during a call, and the beams or samples of one input have the same. So the cache's
layers hold them once for each input, until the model's own code needs a copy for each row.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hfaccel.errors import Uncapturable

_KV_NAMES = ("keys", "values")


@torch.library.custom_op("hfaccel::spread", mutates_args=())
def spread(buffer: Tensor, repeats: int, bias: Tensor) -> Tensor:
    """Copy each input's states to its rows. It is one operation, so that attention can skip it.

    Attention then has to add `bias` [1, 1, 1, columns], which hides the buffer's spare columns.
    """
    return buffer.repeat_interleave(repeats, 0)


SPREAD = torch.ops.hfaccel.spread.default


class CrossKV:
    """The cross-attention half of an `EncoderDecoderCache`."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.repeats = 1  # Neighbouring rows that have the same input.
        self.buffers: list[Tensor] = []  # Each [inputs, heads, capacity, head_dim].
        self._num_inputs = 0  # Known only if rows share them.
        self._shown: list[Tensor] = []  # The views that the layers were given.

    @property
    def length(self) -> int:
        """The encoder's columns. Raises Uncapturable unless all layers agree."""
        lengths = {x.shape[2] for x in self._held()}
        if len(lengths) != 1:
            raise Uncapturable("the model does not keep its cross-attention in the cache")
        return lengths.pop()

    def share(self, repeats: int) -> None:
        """Let each row that the layers hold stand for so many."""
        self.repeats = repeats
        self._num_inputs = max(map(len, self._held()), default=0)

    def show_every_row(self) -> None:
        """Give the layers what they would hold on stock."""
        for layer, name in self._places() if self.repeats > 1 else ():
            if len(states := getattr(layer, name)) == self._num_inputs:
                setattr(layer, name, states.repeat_interleave(self.repeats, 0))

    def reserve(self, length: int, capacity: int) -> bool:
        """Bring the layers' states into the buffers. False if they need other ones."""
        held = self._held()
        is_in_place = len(held) == len(self._shown) and all(map(operator.is_, held, self._shown))
        if is_in_place and self.buffers[0].shape[2] == capacity:
            return True
        del held
        earlier = self.buffers
        buffers = []
        for index, (layer, name) in enumerate(self._places()):  # Each original is freed in turn.
            states = getattr(layer, name)
            states = states if len(states) == self._num_inputs else states[:: self.repeats]
            shape = (*states.shape[:2], capacity, states.shape[3])
            fits = index < len(earlier) and _facts(earlier[index]) == (shape, states.dtype)
            buffer = earlier[index] if fits else states.new_zeros(shape)
            setattr(layer, name, buffer.narrow(2, 0, length).copy_(states))
            buffers.append(buffer)
        self.buffers = buffers
        self._shown = self._held()
        return len(buffers) == len(earlier) and all(map(operator.is_, buffers, earlier))

    def move_to(self, buffers: list[Tensor]) -> None:
        """Go on in other buffers, which hold what its own do."""
        length = self.length
        self.buffers = buffers
        self._shown = [buffer.narrow(2, 0, length) for buffer in buffers]
        for (layer, name), states in zip(self._places(), self._shown, strict=True):
            setattr(layer, name, states)

    def compact(self) -> None:
        """Leave the layers tensors of their own, with every row."""
        self.show_every_row()
        for (layer, name), buffer in zip(self._places(), self.buffers, strict=False):
            states = getattr(layer, name)
            if states.untyped_storage() is buffer.untyped_storage():
                setattr(layer, name, states.clone(memory_format=torch.contiguous_format))
        self.forget()

    def forget(self) -> None:
        """Leave the buffers to the layers alone."""
        self.buffers = []
        self._shown = []

    @contextmanager
    def fixed_shapes(self, bias: Tensor, is_padded: bool) -> Iterator[None]:
        """Show a traced step the whole buffers, with a copy for each row as it reads them."""
        layers = self.cache.layers
        buffers = iter(self.buffers)

        def show(buffer: Tensor) -> Tensor:
            return spread(buffer, self.repeats, bias) if is_padded or self.repeats > 1 else buffer

        self.cache.layers = [
            _TracedLayer(x, next(buffers), next(buffers), show) if _is_filled(x) else x
            for x in layers
        ]
        try:
            yield
        finally:
            self.cache.layers = layers

    def _places(self) -> list[tuple[Any, str]]:
        return [(x, name) for x in self.cache.layers if _is_filled(x) for name in _KV_NAMES]

    def _held(self) -> list[Tensor]:
        return [getattr(layer, name) for layer, name in self._places()]


class _TracedLayer:
    """A layer that can only be read. A copy lives no longer than the attention that reads it."""

    def __init__(
        self, layer: Any, keys: Tensor, values: Tensor, show: Callable[[Tensor], Tensor]
    ) -> None:
        self.is_sliding = layer.is_sliding
        self.is_initialized = True
        self._keys = keys
        self._values = values
        self._show = show

    @property
    def keys(self) -> Tensor:
        return self._show(self._keys)

    @property
    def values(self) -> Tensor:
        return self._show(self._values)

    def get_seq_length(self) -> int:
        return self._keys.shape[2]


def _is_filled(layer: Any) -> bool:
    return getattr(getattr(layer, "keys", None), "ndim", 0) == 4


def _facts(buffer: Tensor) -> tuple[Any, ...]:
    return tuple(buffer.shape), buffer.dtype
