"""Snapshots of Python state, to notice what a step has changed and to put it back."""

import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

CONTAINERS = (dict, list, set, deque)
# torch's own bookkeeping in a module, which a forward pass leaves alone.
BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers", "_parameters"}
_UNBOUND = object()


class Snapshot:
    """Shallow copies of containers, their tensors' `.data`, and names of classes and modules."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._data: dict[int, tuple[Tensor, Tensor]] = {}
        self._bindings: dict[tuple[int, str], tuple[Any, Any]] = {}

    def add_objects(self, objects: Iterable[Any]) -> None:
        """Add modules or caches: their attributes, and the containers among those."""
        for holder in objects:
            attributes = vars(holder)
            self.add_container(attributes)
            for name in attributes.keys() - BUILT_IN_ATTRIBUTES:
                if isinstance(attributes[name], CONTAINERS):
                    self.add_container(attributes[name])

    def add_container(self, container: Any) -> None:
        if id(container) not in self._copies:
            copy = dict(container) if isinstance(container, dict) else list(container)
            self._copies[id(container)] = (container, copy)
            for item in copy.values() if isinstance(copy, dict) else copy:
                if type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided:
                    self._data.setdefault(id(item), (item, item.data))

    def add_binding(self, owner: Any, name: str) -> None:
        """Add one name of a class or of a dict of globals, whether or not it is bound."""
        self._bindings.setdefault((id(owner), name), (owner, _bound(owner, name)))

    def keys(self) -> set[Any]:
        """Identify all that it holds. The keys are unique for as long as the snapshot lives."""
        return {*self._copies, *self._data, *self._bindings}

    def changed_keys(self) -> set[Any]:
        containers = (key for key, pair in self._copies.items() if _differ(*pair))
        tensors = (key for key, (x, old) in self._data.items() if x.data_ptr() != old.data_ptr())
        bindings = self._bindings.items()
        names = (key for key, (x, old) in bindings if _bound(x, key[1]) is not old)
        return {*containers, *tensors, *names}

    def has_changed(self) -> bool:
        return bool(self.changed_keys())

    def restore(self) -> None:
        for key in self.changed_keys():
            if key in self._bindings:
                owner, value = self._bindings[key]
                _rebind(owner, key[1], value)
                continue
            if key in self._data:
                tensor, data = self._data[key]
                tensor.data = data
                continue
            container, copy = self._copies[key]
            container.clear()
            if isinstance(container, dict):
                for name, value in copy.items():
                    container[name] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(copy)


def _bound(owner: Any, name: str) -> Any:
    return (vars(owner) if isinstance(owner, type) else owner).get(name, _UNBOUND)


def _rebind(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _UNBOUND else setattr(owner, name, value)
    elif value is _UNBOUND:
        del owner[name]
    else:
        owner[name] = value


def _differ(container: Any, copy: Any) -> bool:
    if len(container) != len(copy):
        return True
    if isinstance(container, set):
        return not container.issuperset(copy)
    if isinstance(container, dict):
        return any(dict.get(container, key, _UNBOUND) is not x for key, x in copy.items())
    return not all(map(operator.is_, container, copy))
