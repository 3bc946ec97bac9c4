"""Copies of a model's modules that share its weights' memory, and that the user never sees."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_CONTAINERS = (dict, OrderedDict, list, set)


def snapshot(module: Any) -> Any:
    """Copy the modules as they are now. Of later changes, only writes to weights reach the copy."""
    copy = _shallow_copy(module)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else snapshot(child)
    for tensors in (copy._parameters, copy._buffers):
        if type(tensors) in _CONTAINERS:
            tensors.update({name: _alias(tensor) for name, tensor in tensors.items()})
    return copy


@contextmanager
def without_hooks(copies: Iterable[nn.Module]) -> Iterator[None]:
    """Make calling these copies run their forward alone, without even global hooks."""
    copies = list(copies)
    for copy in copies:
        vars(copy)["_call_impl"] = copy.forward
    try:
        yield
    finally:
        for copy in copies:  # A cycle would keep the weights until garbage is collected.
            del vars(copy)["_call_impl"]


def _shallow_copy(module: Any) -> Any:
    copy = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(copy)[name] = value.copy() if type(value) in _CONTAINERS else value
    return copy


def _alias(tensor: Any) -> Any:
    """Return another tensor on the same memory, which stays there if `tensor.data` is replaced."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    alias = tensor.detach()
    vars(alias).update(vars(tensor))
    return alias
