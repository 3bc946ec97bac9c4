"""A decode step's inputs in tensors of fixed shape and address, which a graph can read."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.dense_kv import Counters, capacity_for
from hfaccel.executors.generic.source_inputs import SourceInputs, is_source
from hfaccel.kernels.runtime import upload

MAX_STEPS_ON = 1024  # Their counters are uploaded at once.
_PLAIN = (bool, int, float, str)
# Of a cache and its layers.
_VARYING = (
    *("self_attention_cache", "cross_attention_cache"),
    *("layers", "keys", "values", "cumulative_length"),
)


class StepNames(NamedTuple):
    """What a model's forward calls the decoder's inputs."""

    ids: str
    embeds: str
    mask: str
    positions: str


def step_names(model: Any) -> StepNames:
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    names = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
    return StepNames._make(prefix + name for name in names)


def _writable_copy(state: Tensor) -> Tensor:
    """Return a copy that passes can write to, in inference mode or outside it."""
    with torch.inference_mode(False), torch.no_grad():
        return state.clone()


class StepInputs:
    def __init__(
        self,
        cache: DenseCache,
        inputs: dict[str, Any],
        device: torch.device,
        names: StepNames,
        takes_mask: bool,
        pads_source: bool,
    ) -> None:
        """Raises Uncapturable. For `pads_source`, see `source_inputs`."""
        self._cache = cache
        self._names = names
        self.source: SourceInputs | None = None
        all_inputs = inputs
        inputs, source = self._split(inputs)
        if cache.cross:
            self.source = SourceInputs(cache.cross, source, device, pads_source)
        self._first = inputs
        self.length = 0  # The columns that the step will leave.
        # For `step_on`: the later steps' counters, on the host and on the device.
        self._later: Iterator[tuple[np.ndarray, Tensor]] | None = None
        self.layers = cache.filled_layers()
        for kv in self.layers:
            kv.reserve(1)
        self._buffers = [kv.buffers for kv in self.layers]
        for holder, key in cache.states():
            if holder[key].is_inference() and not torch.is_inference_mode_enabled():
                holder[key] = _writable_copy(holder[key])  # A trace puts even constants back.
        self._states = [(holder, key, holder[key]) for holder, key in cache.states()]
        self._layer_classes = [type(layer) for layer in cache.own.layers]

        # Layers with equal windows move together, and share their counters, so also their mask.
        windows = list(dict.fromkeys(kv.window for kv in self.layers))
        self._groups = [windows.index(kv.window) for kv in self.layers]
        self.host_counters = torch.zeros(max(len(windows), 1), 4, dtype=torch.long, device="cpu")
        self.counters = self.host_counters.to(device, copy=True)

        self.arguments = {
            name: torch.empty_like(x, device=device) if isinstance(x, Tensor) else x
            for name, x in inputs.items()
        }
        self.given_mask: Tensor | None = None  # The latest step's.
        self._mask: Tensor | None = None
        self._width = self._choose_width()
        mask = inputs.get(names.mask)
        if self.layers and (mask is not None or takes_mask):
            dtype = mask.dtype if isinstance(mask, Tensor) else torch.long
            shape = (len(inputs[names.ids]), self._width)
            self._mask = self.arguments[names.mask] = torch.zeros(shape, dtype=dtype, device=device)
        self.arguments = dict(sorted(self.arguments.items()))  # For the signature.
        if not self.load(all_inputs):
            raise Uncapturable("the attention mask and the cache's layers disagree in length")

    def layer_counters(self) -> list[Counters]:
        by_group = [Counters(*row) for row in self.counters]
        return [by_group[group] for group in self._groups]

    def traced_arguments(self, trial_length: int | None = None) -> dict[str, Any]:
        """Return all the arguments. A trial has a mask of its length, with a spare last column."""
        arguments = self.arguments | (self.source.arguments() if self.source else {})
        if self._mask is not None and trial_length:
            mask = arguments[self._names.mask] = self._mask.new_ones(len(self._mask), trial_length)
            mask[:, -1] = 0
        return arguments

    def states(self) -> list[Tensor]:
        return [state for _, _, state in self._states]

    def tensors(self) -> list[Tensor]:
        """List all that a graph reads or writes of the inputs and the cache."""
        arguments = [x for x in self.arguments.values() if isinstance(x, Tensor)]
        buffers = [buffer for buffers in self._buffers for buffer in buffers]
        source = self.source.tensors() if self.source else []
        return [self.counters, *arguments, *buffers, *self.states(), *source]

    def signature(self) -> Hashable | None:
        """Describe all that the model could tell apart, but for values. None if that is unknown."""
        cache = self._cache.cache
        try:
            arguments = [_described(x) for x in self.arguments.items() if x[1] is not cache]
            holders = [
                (
                    type(x),
                    *(_described(item) for item in vars(x).items() if item[0] not in _VARYING),
                )
                for x in self._cache.holders()
            ]
            source = _described(self.source.signature() if self.source else None)
        except TypeError:
            return None
        layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in self.tensors()]
        filled = {kv.layer for kv in self.layers}
        are_filled = (x in filled for x in self._cache.own.layers)
        return (*arguments, *holders, *layouts, *are_filled, source)

    def move_to(self, tensors: list[Tensor]) -> None:
        """Go on in the `tensors` of earlier inputs that had the same signature."""
        torch._foreach_copy_(tensors, self.tensors())
        remaining = iter(tensors)
        self.counters = next(remaining)
        for name, value in self.arguments.items():
            self.arguments[name] = next(remaining) if isinstance(value, Tensor) else value
        if self._mask is not None:
            self._mask = self.arguments[self._names.mask]
        for kv in self.layers:
            kv.move_to((next(remaining), next(remaining)))
        self._buffers = [kv.buffers for kv in self.layers]
        self._states = [(holder, key, next(remaining)) for holder, key, _ in self._states]
        for holder, key, state in self._states:
            holder[key] = state
        if self.source:
            self.source.move_to(list(remaining))

    def detach(self) -> None:
        """Give the cache copies, so that other inputs may use these tensors."""
        for kv in self.layers:
            kv.compact()
        for holder, key, state in self._states:
            if holder[key] is state:
                holder[key] = _writable_copy(state)
        if self.source:
            self.source.cross.compact()

    def owns(self, tensor: Tensor) -> bool:
        """Whether `tensor` lies in the mask or in the KV buffers."""
        own = [self._mask, *(buffer for buffers in self._buffers for buffer in buffers)]
        return any(x is not None and x.untyped_storage() is tensor.untyped_storage() for x in own)

    def holds(self, tensor: Tensor) -> bool:
        """Whether `tensor` lies in the inputs or in the cache."""
        return any(x.untyped_storage() is tensor.untyped_storage() for x in self.tensors())

    def load(self, inputs: dict[str, Any], ran_user_code: bool = False) -> bool:
        """Copy a step's inputs in. False if they or the cache no longer fit."""
        inputs, source = self._split(inputs)
        if inputs.keys() != self._first.keys() or not self._follow_cache():
            return False
        if self.source and not self.source.load(source, ran_user_code):
            return False
        length = self._load_counters()
        if length is None:
            return False
        self.length = length
        self._later = None
        for name, value in inputs.items():
            own = self.arguments[name]
            if own is self._mask and own is not None:
                continue
            if isinstance(own, Tensor):
                if not isinstance(value, Tensor) or (value.shape, value.dtype) != (
                    own.shape,
                    own.dtype,
                ):
                    return False
                own.copy_(value)
            elif value is not own and not (type(value) in _PLAIN and value == own):
                return False
        self.given_mask = inputs.get(self._names.mask)
        return self._mask is None or self._load_mask(self._mask, self.given_mask, length)

    def step_on(self, tokens: Tensor) -> bool:
        """Make the inputs those of the next step, as stock's own preparation would.

        Nothing may have touched the cache since the last step. False if it needs `load`.
        """
        if self._later is None:
            self._later = self._later_counters()
        counters = next(self._later, None)
        if counters is None:
            return False
        self.host_counters.numpy()[:] = counters[0]
        self.counters.copy_(counters[1])
        self.arguments[self._names.ids].copy_(tokens)
        if (positions := self.arguments.get(self._names.positions)) is not None:
            positions.add_(1)
        if self._mask is not None:
            self._mask.select(1, self.length).fill_(1)
        self.length += 1
        return True

    def _later_counters(self) -> Iterator[tuple[np.ndarray, Tensor]]:
        own = (name for name, x in self.arguments.items() if isinstance(x, Tensor))
        if not self.layers or not set(own) <= set(self._names):
            return iter(())
        room = min(kv.capacity - kv.end for kv in self.layers)
        count = min(room, self._width - self.length, MAX_STEPS_ON)
        by_group = dict(zip(self._groups, self.layers, strict=True))
        table = np.stack([kv.later_counters(count) for kv in by_group.values()], 1)
        on_device = upload(table, self.counters.device)
        return ((table[step], on_device[step]) for step in range(count))

    def _split(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the decoder's own arguments, and those that describe any encoder's input."""
        if self._cache.cross is None:
            return inputs, {}
        source = {name: x for name, x in inputs.items() if is_source(name, x)}
        return {name: x for name, x in inputs.items() if name not in source}, source

    def _choose_width(self) -> int:
        """Return the mask's columns, which is how long the sequences may grow."""
        if full := [kv.capacity for kv in self.layers if not kv.window]:
            return full[0]
        length = max((kv.counters().length for kv in self.layers), default=0)
        shown = max((min(kv.window or 0, kv.capacity) for kv in self.layers), default=0)
        return max(capacity_for(length + 1, 1, self._cache.max_columns), shown)

    def _follow_cache(self) -> bool:
        """Bring what was reordered or cropped back into the tensors that the graph reads."""
        layers = self._cache.own.layers
        if (
            self._cache.filled_layers() != self.layers
            or list(map(type, layers)) != self._layer_classes
        ):
            return False
        for kv, buffers in zip(self.layers, self._buffers, strict=True):
            kv.reserve(1)
            if kv.buffers is not buffers:
                return False
        for holder, key, state in self._states:
            if (current := holder[key]) is not state:
                if current is None or (current.shape, current.dtype) != (state.shape, state.dtype):
                    return False
                holder[key] = state.copy_(current)
        return True

    def _load_counters(self) -> int | None:
        """Return the columns that the step will leave, or None if the layers do not allow it."""
        by_group: dict[int, Counters] = {}
        for kv, group in zip(self.layers, self._groups, strict=True):
            counters = kv.counters()
            offset = max(counters.length - kv.window + 1, 0) if kv.window else 0
            if by_group.setdefault(group, counters) != counters or counters.offset != offset:
                return None
        lengths = {counters.length + 1 for counters in by_group.values()}
        if not lengths:
            return 0
        if len(lengths) > 1 or max(lengths) > self._width:
            return None
        values = np.array(list(by_group.values()), np.int64)
        self.host_counters.numpy()[:] = values
        source = torch.from_numpy(values)
        self.counters.copy_(
            source.pin_memory() if self.counters.is_cuda else source, non_blocking=True
        )
        return max(lengths)

    @staticmethod
    def _load_mask(own: Tensor, mask: Any, length: int) -> bool:
        if mask is not None and getattr(mask, "shape", None) != (len(own), length):
            return False
        own[:, :length] = 1 if mask is None else mask
        return True


def _described(value: Any) -> Hashable:
    """Raises TypeError for an object that may hide something."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, Tensor):
        return Tensor
    if value is None or isinstance(value, (*_PLAIN, type, torch.dtype, torch.device)):
        return value
    raise TypeError(type(value))
