"""A record of all that a model's modules hold, which tells quickly whether any of it has changed.

It covers attributes, classes' too, hooks, configs and where each tensor lies, but not tensors'
values. It keeps none of them alive. To be quick it reads a level at a time, in loops that run in C.
"""

import enum
import gc
import weakref
from collections import deque
from collections.abc import Callable, Collection
from itertools import chain, compress
from numbers import Number
from operator import attrgetter, call, itemgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hfaccel.executors.fused.families import wrapper_of
from hfaccel.inspection import package_of

Picker = Callable[[Any], tuple[Any, ...]]

MAX_LEVELS = 64
MAX_ITEMS = 1 << 21  # In one level.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_READ = {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_UNREAD = vars(nn.Module()).keys() - _READ  # torch's bookkeeping, which no forward pass reads.
_VALUES = (type(None), Number, str, bytes, type, enum.Enum, range, torch.dtype, torch.device)
_LISTS = (list, tuple, set, frozenset, deque)
# These libraries hang objects on modules and weights that say how to compute with them.
_OPENED_PACKAGES = {"accelerate", "bitsandbytes", "compressed_tensors", "gptqmodel", "torchao"}
_IDENTITY = object.__hash__  # As `id`, which runs any audit hooks, such as filelock's.
_TENSOR_FACTS: tuple[Any, ...] = (
    Tensor.data_ptr,  # Which tells the device too.
    Tensor.size,
    Tensor.stride,
    Tensor.storage_offset,
    attrgetter("dtype"),
)


class Contents(NamedTuple):
    """What a model holds, in an order that stays while it matches its snapshot."""

    objects: list[Any]  # Modules, configs and the like.
    containers: list[Any]  # Their dicts and lists.
    tensors: list[Tensor]


class _Places(NamedTuple):
    """Where each kind lies among one level's items."""

    values: list[int]
    others: list[int]  # Known by their identity.
    opened: list[int]  # Their attributes are items of the next level, as are containers' items.
    empties: list[int]  # Most containers are empty, and are then quickest to check.
    dicts: list[int]
    lists: list[int]
    tensors: list[int]


class _Level(NamedTuple):
    pickers: list[Picker]  # Of each kind in `_Places`.
    attributes: list[Picker]  # Of each opened object.
    is_closed: list[bool]  # Whether a new attribute of that object counts as a change.


class Snapshot:
    def __init__(self, model: nn.Module, stateful: Collection[nn.Module] = ()) -> None:
        """Of the `stateful` modules, which change themselves, it covers only the hooks."""
        self.may_be_kept = True  # It has seen everything, and keeps nothing of the model's alive.
        self._levels: list[tuple[_Level, tuple[Any, ...]]] = []  # Each with what has to stay equal.
        self._references: list[Any] = []
        self._dead: list[Any] = []  # Another object may have taken a dead one's identity.
        unread = _UNREAD | {"rope_deltas"} if has_rope_deltas(model) else _UNREAD
        seen: set[int] = set()
        classes: set[type] = set()
        items: list[Any] = [model]
        while items and len(self._levels) < MAX_LEVELS and len(items) <= MAX_ITEMS:
            places = self._sort(items, seen)
            owners = [items[index] for index in places.opened]
            classes.update(map(type, owners))
            attributes = [vars(owner).copy() for owner in owners]  # Other threads may change them.
            is_closed = [all(owner is not module for module in stateful) for owner in owners]
            pairs = zip(attributes, is_closed, strict=True)
            names = (
                [x for x in own if x not in unread] if closed else _HOOKS for own, closed in pairs
            )
            level = _Level([*map(_picker, places)], [*map(_picker, names)], is_closed)
            facts, items = _read(items, level, Contents([], [], []), attributes)
            self.may_be_kept &= all(isinstance(key, _VALUES) for key in facts[0])
            self._levels.append((level, facts))
        self.may_be_kept &= not items
        self._classes = [*map(weakref.ref, {base for cls in classes for base in cls.__mro__})]
        self._class_facts = self._read_classes()

    def read(self, model: nn.Module) -> Contents | None:
        """Return what the model holds. None if it has changed."""
        contents = Contents([], [], [])
        items = [model]
        try:
            for level, earlier in self._levels:
                facts, items = _read(items, level, contents)
                if facts != earlier:
                    return None
            if self._read_classes() != self._class_facts:
                return None
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # Another kind.
            return None
        return None if self._dead else contents

    def expire(self) -> None:
        """Match no model any more, even if the change is undone."""
        self._dead.append(None)

    def _read_classes(self) -> list[int]:
        """A class's property takes the place of its instances' attribute."""
        namespaces = map(vars, map(call, self._classes))
        return [*map(_IDENTITY, chain.from_iterable(map(methodcaller("values"), namespaces)))]

    def _sort(self, items: list[Any], seen: set[int]) -> _Places:
        places = _Places._make([] for _ in _Places._fields)
        for index, item in enumerate(items):
            if isinstance(item, (dict, *_LISTS)):
                kind = places.dicts if isinstance(item, dict) else places.lists
                (kind if item else places.empties).append(index)
            elif type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided:
                places.tensors.append(index)
            elif isinstance(item, _VALUES):
                places.values.append(index)
            else:
                self._add_object(item, index, places, seen)
        return places

    def _add_object(self, item: Any, index: int, places: _Places, seen: set[int]) -> None:
        places.others.append(index)
        if id(item) in seen:
            return
        seen.add(id(item))
        is_opened = isinstance(item, nn.Module | PreTrainedConfig | Tensor)
        if is_opened or (package_of(type(item)) in _OPENED_PACKAGES and hasattr(item, "__dict__")):
            places.opened.append(index)
        if isinstance(item, Tensor):  # torch refuses to swap one that has a weak reference.
            if _has_address(item):
                places.tensors.append(index)
            else:
                self.may_be_kept = False
            return
        try:
            self._references.append(weakref.ref(item, self._dead.append))
        except TypeError:
            self._references.append(item)
            self.may_be_kept &= not gc.is_tracked(item)


def has_rope_deltas(model: Any) -> bool:
    """Qwen-VL leaves each call's there. A pass that is given positions does not read them."""
    return wrapper_of(model) is not None and hasattr(model.model, "rope_deltas")


def _read(
    items: list[Any], level: _Level, contents: Contents, attributes: list[Any] | None = None
) -> tuple[tuple[Any, ...], list[Any]]:
    """Return the facts about one level, its dicts' keys first, and the next level's items."""
    values, others, opened, empties, dicts, lists, tensors = (x(items) for x in level.pickers)
    attributes = attributes or [*map(vars, opened)]
    with torch._C.DisableTorchFunction():
        layouts = [[*map(fact, tensors)] for fact in _TENSOR_FACTS]
    facts = (
        [*chain.from_iterable(dicts)],
        values,
        [*map(_IDENTITY, others)],
        [*map(type, chain(values, others, empties, dicts, lists, tensors))],
        [*map(len, chain(compress(attributes, level.is_closed), dicts, lists))],
        any(empties),
        layouts,
    )
    contents.objects.extend(opened)
    contents.containers.extend(chain(attributes, empties, dicts, lists))
    contents.tensors.extend(tensors)
    parts = chain(map(call, level.attributes, attributes), map(dict.values, dicts), lists)
    return facts, [*chain.from_iterable(parts)]


def _picker(keys: Any) -> Picker:
    """As `itemgetter`, but it always returns a tuple."""
    return itemgetter(*keys) if len(keys) > 1 else lambda holder: tuple(holder[x] for x in keys)


def _has_address(tensor: Tensor) -> bool:
    try:
        with torch._C.DisableTorchFunction():
            return all(fact(tensor) is not None for fact in _TENSOR_FACTS)
    except RuntimeError:
        return False
