"""One cache layer's keys and values, in buffers with room to grow."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hfaccel.errors import Uncapturable
from hfaccel.guards import is_foreign
from hfaccel.kernels.runtime import ceil_div, next_power_of_two

MIN_SPARE_COLUMNS = 128
SPARE_TOKENS = 1024
SLIDING_SLACK = 256  # Columns that a window moves along its buffer before it is copied back.
KV_NAMES = ("keys", "values")
_APPENDS, _SLIDES = (
    object() if is_foreign(cls.update) else cls.update
    for cls in (DynamicLayer, DynamicSlidingWindowLayer)
)


@torch.library.custom_op("hfaccel::window", mutates_args=())
def window(buffer: Tensor, start: Tensor, size: int) -> Tensor:
    """Copy `size` columns from `start`. It is one operation so that attention can skip the copy."""
    return buffer.index_select(2, start + torch.arange(size, device=buffer.device))


class Counters(NamedTuple):
    """What changes from step to step in a layer. A graph reads these from a tensor."""

    length: Any  # Columns so far, dropped ones included.
    offset: Any  # Columns that a window has dropped.
    start: Any  # Where the others begin in the buffers.
    end: Any


def has_plain_kv(layer: Any) -> bool:
    """Whether the layer's `update` only appends, or appends and slides."""
    update = getattr(type(layer), "update", None)
    if "update" in vars(layer):
        return False
    if update is _SLIDES:
        return layer.sliding_window > 1 and not layer.record_past
    return update is _APPENDS


def capacity_for(num_columns: int, num_rows: int, max_columns: int) -> int:
    """Choose a buffer's size. Each new one costs a capture, so a few rows get much room."""
    wanted = min(
        num_columns + max(num_columns // 4, SPARE_TOKENS // num_rows, MIN_SPARE_COLUMNS),
        max_columns,
    )
    return ceil_div(max(wanted, num_columns), _multiple(wanted)) * _multiple(wanted)


def capacity_within(num_columns: int) -> int:
    """Return the largest size of a buffer that has no more columns than these."""
    return num_columns // _multiple(num_columns) * _multiple(num_columns)


def _multiple(num_columns: int) -> int:
    return min(max(next_power_of_two(max(num_columns, 1)) // 4, 8), 128)


class DenseKV:
    """One layer's keys and values, each in a buffer [rows, heads, capacity, head_dim]."""

    def __init__(self, layer: Any, max_columns: int) -> None:
        self.layer = layer
        self.max_columns = max_columns
        self.window: int | None = layer.sliding_window if type(layer).update is _SLIDES else None
        self.buffers: tuple[Tensor, ...] = ()
        self.start = self.end = 0
        self.was_used = False
        self._usable = 0  # The capacity, once a decode step has found nothing to shrink.
        self._shown: tuple[Tensor | None, ...] = (None, None)  # The views that the layer was given.

    @property
    def capacity(self) -> int:
        return self.buffers[0].shape[2]

    @property
    def is_in_place(self) -> bool:
        """Whether the layer still holds the views that it was given."""
        return self.layer.keys is self._shown[0] and self.layer.values is self._shown[1]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Do what the layer's own `update` does, without copying the past."""
        layer = self.layer
        new = (keys, values)
        # A prompt's states go into buffers only once another pass follows.
        if not (layer.is_initialized and self._continues(new)):
            is_empty = getattr(layer.keys, "ndim", 1) == 1
            self.was_used |= is_empty and keys.ndim == values.ndim == 4
            return type(layer).update(layer, keys, values, *args, **kwargs)
        count = keys.shape[2]
        self.reserve(count)
        start = self.start
        end = self.end
        for buffer, states in zip(self.buffers, new, strict=True):
            buffer.narrow(2, end, count).copy_(states)
        self.advance(count)
        if self.start == start:
            return layer.keys, layer.values
        return tuple(buffer[:, :, start : end + count] for buffer in self.buffers)

    def reserve(self, count: int) -> None:
        """Take over what the layer holds now, with room for `count` more columns."""
        held = (self.layer.keys, self.layer.values)
        is_in_place = self.is_in_place
        if is_in_place and self.end + count <= self._usable:
            return
        num_rows, _, num_held, _ = held[0].shape
        needed = num_held + count
        most = max(self.window + SLIDING_SLACK, needed) if self.window else self.max_columns
        # After a long prompt, a window needs much less.
        has_room = bool(self.buffers) and needed <= self.capacity
        has_room = has_room and not (self.window and self.capacity > 2 * most)
        if has_room and (is_in_place or self._begins_in_place(held)):
            self.end = self.start + num_held
            if self.end + count <= self.capacity:
                self._usable = self.capacity if count == 1 else 0
                return
        if has_room and all(map(_is_alike, held, self.buffers)):
            buffers = self.buffers
            held = tuple(
                x.clone() if x._base is y else x for x, y in zip(held, buffers, strict=True)
            )
        else:
            capacity = capacity_for(needed, num_rows, min(most, self.max_columns))
            buffers = tuple(x.new_zeros(*x.shape[:2], capacity, x.shape[3]) for x in held)
        for buffer, states in zip(buffers, held, strict=True):
            buffer[:, :, :num_held] = states
        self.buffers = buffers
        self._usable = 0
        self._show(0, num_held)

    def advance(self, count: int) -> None:
        """Let the layer see `count` more columns, which have been written."""
        start = self.start
        end = self.end + count
        if self.window:
            self.layer.cumulative_length += count
            start = max(start, end - self.window + 1)
        self.was_used = True
        self._show(start, end)

    def rewind(self, end: int) -> None:
        """Hide the columns from `end` on, which stay in the buffers. No window may have moved."""
        if self.window:
            self.layer.cumulative_length -= self.end - end
        self._show(self.start, end)

    def clear_spare_room(self) -> None:
        for buffer in self.buffers:
            buffer[:, :, self.end :] = 0

    def room(self) -> int:
        """Count the columns that can be added before the buffers or the window have to move."""
        unmoved = self.window - 1 - self.layer.cumulative_length if self.window else self.capacity
        return min(self.capacity - self.end, unmoved)

    def counters(self) -> Counters:
        held = self.end - self.start
        length = self.layer.cumulative_length if self.window else held
        return Counters(length, length - held, self.start, self.end)

    def later_counters(self, num_steps: int) -> np.ndarray:
        """Return the `Counters` of this step and of those that follow: [steps, 4]."""
        steps = np.arange(num_steps)
        lengths = self.counters().length + steps
        ends = self.end + steps
        starts = np.maximum(self.start, ends - (self.window or self.end + num_steps) + 1)
        return np.stack([lengths, lengths - (ends - starts), starts, ends], 1)

    def move_to(self, buffers: tuple[Tensor, ...]) -> None:
        """Go on in other buffers, which hold what its own do."""
        self.buffers = buffers
        self._show(self.start, self.end)

    def compact(self) -> None:
        """Leave the layer tensors of its own, without the spare room."""
        for name, buffer in zip(KV_NAMES, self.buffers, strict=False):
            states = getattr(self.layer, name)
            if states is not None and states.untyped_storage() is buffer.untyped_storage():
                setattr(self.layer, name, states.clone(memory_format=torch.contiguous_format))
        self.buffers = ()
        self._shown = (None, None)
        self._usable = 0

    def growing_in_place(self) -> AbstractContextManager[None]:
        return _overriding(self.layer, {"update": self.update})

    @contextmanager
    def fixed_shapes(self, counters: Counters, trial_length: int | None) -> Iterator[None]:
        """Make the layer act as a static one for a decode step: lengths are tensors.

        With a `trial_length`, it shows so many columns of zeros instead of its own.
        """
        size = trial_length or min(self.window or self.capacity, self.capacity)
        offset = counters.offset if self.window else 0
        if trial_length:
            offset = offset * 0
        num_updates = 0

        def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            nonlocal num_updates
            new = (keys, values)
            if num_updates or keys.shape[2] != 1 or not all(map(_fits, self.buffers, new)):
                raise Uncapturable("a decode step does not add one column to each cache layer")
            num_updates += 1
            if trial_length:
                return tuple(x.new_zeros(*x.shape[:2], size, x.shape[3]) for x in self.buffers)
            for buffer, states in zip(self.buffers, new, strict=True):
                buffer.index_copy_(2, counters.end[None], states.to(buffer.dtype))
            if self.window:
                return tuple(window(buffer, counters.start, size) for buffer in self.buffers)
            return self.buffers

        members = {
            "update": update,
            "is_compileable": True,
            "get_seq_length": lambda: counters.length + num_updates,
            "get_mask_sizes": lambda *_: (size, offset),
            # Code that reads these would freeze a length into the graph. Let it fail instead.
            **dict.fromkeys(("keys", "values", "cumulative_length"), object()),
        }
        with _overriding(self.layer, members):
            yield
        if not num_updates:
            raise Uncapturable("a decode step leaves a cache layer out")

    def _continues(self, new: tuple[Tensor, Tensor]) -> bool:
        held = (self.layer.keys, self.layer.values)
        is_plain = all(map(_fits, held, new)) and not (new[0].requires_grad or new[1].requires_grad)
        return is_plain and (held[0].shape[2], new[0].shape[2]) == (
            held[1].shape[2],
            new[1].shape[2],
        )

    def _begins_in_place(self, held: tuple[Tensor, Tensor]) -> bool:
        """Whether the layer holds a cropped view of what it was given."""
        return all(
            _is_alike(states, buffer)
            and states.stride() == buffer.stride()
            and states.data_ptr() == buffer[:, :, self.start :].data_ptr()
            for states, buffer in zip(held, self.buffers, strict=True)
        )

    def _show(self, start: int, end: int) -> None:
        self.start = start
        self.end = end
        keys, values = self.buffers
        self._shown = (keys.narrow(2, start, end - start), values.narrow(2, start, end - start))
        self.layer.keys, self.layer.values = self._shown


@contextmanager
def _overriding(layer: Any, members: dict[str, Any]) -> Iterator[None]:
    attributes = vars(layer)
    replaced = {name: attributes[name] for name in members if name in attributes}
    attributes.update(members)
    try:
        yield
    finally:
        for name in members:
            attributes.pop(name, None)
        attributes.update(replaced)


def _fits(held: Tensor, new: Tensor) -> bool:
    """Whether appending `new` keeps everything about `held` but its length."""
    if not (type(held) is type(new) is Tensor and held.ndim == new.ndim == 4):
        return False
    promoted = torch.promote_types(held.dtype, new.dtype)
    return _facts(held) == (promoted, *_facts(new)[1:])


def _is_alike(states: Tensor, buffer: Tensor) -> bool:
    return _facts(states) == _facts(buffer)


def _facts(states: Tensor) -> tuple[Any, ...]:
    num_rows, num_heads, _, head_dim = states.shape
    return states.dtype, states.device, num_rows, num_heads, head_dim
