"""Undoes a conversion that stopped half way, without keeping the old weights alive.

Each old weight frees room for the next. So memory runs out late only if something else, such as an
optimizer or a state dict, holds on to the old weights, and then they can be put back.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hfaccel.quantization.dtensor import is_dtensor


@contextmanager
def restored_on_error(model: nn.Module, keys: list[str]) -> Iterator[None]:
    """Guard code that replaces these weights, or the modules that hold them."""
    names = defaultdict(list)
    for path, _, name in (key.rpartition(".") for key in keys):
        names[path].append(name)
    saved = {path: _SavedModule(model.get_submodule(path), own) for path, own in names.items()}
    try:
        yield
    except BaseException as error:
        parameters = [module.parameters() for module in saved.values()]
        if None in parameters:
            error.add_note("hfaccel: some weights are quantised already; load the model again")
            raise
        for (path, module), own in zip(saved.items(), parameters, strict=True):
            model.set_submodule(path, module.restore(own))
        raise


class _WeakWeight:
    """Finds a parameter again while it, or another tensor on its memory, exists."""

    def __init__(self, weight: nn.Parameter) -> None:
        self._weight = weakref.ref(weight)
        self._storage = None if is_dtensor(weight) else weakref.ref(weight.untyped_storage())
        self._view = (weight.storage_offset(), weight.shape, weight.stride())
        self._dtype = weight.dtype
        self._requires_grad = weight.requires_grad

    def find(self) -> nn.Parameter | None:
        weight = self._weight()
        storage = self._storage() if self._storage else None
        if weight is not None or storage is None:
            return weight
        tensor = torch.empty(0, dtype=self._dtype, device=storage.device)
        return nn.Parameter(tensor.set_(storage, *self._view), self._requires_grad)


class _SavedModule:
    """A module's attributes, with weak references to it and to the weights of these names."""

    def __init__(self, module: Any, names: list[str]) -> None:
        self._module = weakref.ref(module)
        self._class = type(module)
        self._weights = {name: _WeakWeight(module._parameters[name]) for name in names}
        self._attributes = vars(module) | {"_parameters": module._parameters | self._weights}

    def parameters(self) -> dict[str, Any] | None:
        """Return the old parameters, or None if one has been freed."""
        found = {name: weight.find() for name, weight in self._weights.items()}
        is_lost = any(weight is None for weight in found.values())
        return None if is_lost else self._attributes["_parameters"] | found

    def restore(self, parameters: dict[str, Any] | None) -> nn.Module:
        module = self._module() or object.__new__(self._class)
        module.__dict__ = self._attributes | {"_parameters": parameters}
        return module
