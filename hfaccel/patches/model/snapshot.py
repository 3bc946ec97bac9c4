"""A record of all that a model's modules hold, which tells quickly whether any of it has changed.

It covers attributes, hooks, configs and where each tensor lies, but not tensors' values. It keeps
none of them alive. To be quick it reads the model a level at a time, in loops that run in C.
"""

import enum
import gc
import weakref
from collections import deque
from collections.abc import Collection
from itertools import chain, islice
from numbers import Number
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hfaccel.inspection import package_of

MAX_LEVELS = 64
MAX_ITEMS = 1 << 21  # In one level.
_HOOKS = {"_forward_hooks", "_forward_pre_hooks"}
# torch's own bookkeeping, which no forward pass reads.
_UNREAD = frozenset(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    *_HOOKS,
}
_VALUES = (type(None), Number, str, bytes, type, enum.Enum, range, torch.dtype, torch.device)
_LISTS = (list, tuple, set, frozenset, deque)
# These libraries hang objects on modules and weights that say how to compute with them.
_OPENED_PACKAGES = {"accelerate", "bitsandbytes", "compressed_tensors", "gptqmodel", "torchao"}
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


class _Facts(NamedTuple):
    """What has to stay equal in one level."""

    values: tuple[Any, ...]
    ids: list[int]
    types: list[type]
    are_empty: bool
    sizes: list[int]  # Of the opened objects, the dicts and the lists.
    keys: list[Any]
    layouts: list[list[Any]]  # Of the tensors.


class Snapshot:
    def __init__(self, model: nn.Module, stateful: Collection[nn.Module] = ()) -> None:
        """Of the `stateful` modules, which change themselves, it covers only the hooks."""
        self.may_be_kept = True  # It has seen everything, and keeps nothing of the model's alive.
        self._levels: list[tuple[_Places, _Facts]] = []
        self._references: list[Any] = []
        self._dead: list[Any] = []  # Another object may have taken a dead one's identity.
        seen: set[int] = set()
        items: list[Any] = [model]
        is_read = [True]
        while items and len(self._levels) < MAX_LEVELS and len(items) <= MAX_ITEMS:
            places = self._sort(items, is_read, seen)
            owners = [items[index] for index in places.opened]
            facts, items = _read(items, places, Contents([], [], []))
            names = iter(facts.keys)
            is_read = []
            for owner, size in zip(owners, facts.sizes, strict=False):
                is_stateful = any(owner is module for module in stateful)
                own = islice(names, size)
                is_read += (x in _HOOKS if is_stateful else x not in _UNREAD for x in own)
            self.may_be_kept &= all(isinstance(key, _VALUES) for key in names)
            is_read += [True] * (len(items) - len(is_read))
            self._levels.append((places, facts))
        self.may_be_kept &= not items

    def read(self, model: nn.Module) -> Contents | None:
        """Return what the model holds. None if it has changed."""
        contents = Contents([], [], [])
        items = [model]
        try:
            for places, earlier in self._levels:
                facts, items = _read(items, places, contents)
                if facts != earlier:
                    return None
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # Another kind.
            return None
        return None if self._dead else contents

    def _sort(self, items: list[Any], is_read: list[bool], seen: set[int]) -> _Places:
        places = _Places._make([] for _ in _Places._fields)
        for index, item in enumerate(items):
            if index >= len(is_read) or not is_read[index]:
                continue
            if isinstance(item, (dict, *_LISTS)) and not item:
                places.empties.append(index)
            elif isinstance(item, dict):
                places.dicts.append(index)
            elif isinstance(item, _VALUES):
                places.values.append(index)
            elif isinstance(item, _LISTS):
                places.lists.append(index)
            elif type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided:
                places.tensors.append(index)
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


def _read(items: list[Any], places: _Places, contents: Contents) -> tuple[_Facts, list[Any]]:
    """Return the facts about one level, and the next level's items."""
    values, others, opened, empties, dicts, lists, tensors = (_pick(items, x) for x in places)
    types = [*map(type, chain(values, others, empties, dicts, lists, tensors))]
    dicts = (*map(vars, opened), *dicts)
    containers = dicts + lists
    with torch._C.DisableTorchFunction():
        layouts = [[*map(fact, tensors)] for fact in _TENSOR_FACTS]
    keys = [*chain.from_iterable(dicts)]
    sizes = [*map(len, containers)]
    facts = _Facts(values, [*map(id, others)], types, not any(empties), sizes, keys, layouts)
    contents.objects.extend(opened)
    contents.containers.extend(containers + empties)
    contents.tensors.extend(tensors)
    return facts, [*chain.from_iterable(map(dict.values, dicts)), *chain.from_iterable(lists)]


def _pick(items: list[Any], indices: list[int]) -> tuple[Any, ...]:
    return itemgetter(*indices)(items) if len(indices) > 1 else tuple(items[x] for x in indices)


def _has_address(tensor: Tensor) -> bool:
    try:
        with torch._C.DisableTorchFunction():
            return all(fact(tensor) is not None for fact in _TENSOR_FACTS)
    except RuntimeError:
        return False
