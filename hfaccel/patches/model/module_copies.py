"""Copies of a model's modules that share its weights' memory, and that the user never sees."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from hfaccel.inspection import unpatched

_CONTAINERS = (dict, OrderedDict, list, set)


def copy_modules(module: Any) -> Any:
    """Copy the modules as they are now. Of later changes, only writes to weights reach the copy."""
    copy = _shallow_copy(module)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else copy_modules(child)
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


def call_after_embedding(module: Any, embeds: Tensor, kwargs: dict[str, Any]) -> Any:
    """Finish a call of stock's `module` that has got as far as its embedding's output.

    The modules around the embedding have been entered, so hooks that they have got since stay out.
    """
    return call_around(module, module.get_input_embeddings(), lambda ids: embeds, kwargs)


def call_around(
    module: Any,
    inner: Any,
    forward: Callable[..., Any],
    kwargs: dict[str, Any],
    adjust: Callable[[Any], None] = lambda copy: None,
) -> Any:
    """Call stock's `module` with another forward for `inner`, and no hooks on the way there."""
    copies = copy_path(module, inner)
    vars(copies[-1])["forward"] = forward
    adjust(copies[0])
    with without_hooks(copies):
        return copies[0](**kwargs)


def copy_path(module: Any, inner: Any) -> list[Any]:
    """Copy the modules from `module` down to `inner`, as stock ones. They share all the others."""
    path = next(name for name, x in module.named_modules() if x is inner)
    copies = [_shallow_copy(module)]
    for name in path.split("."):
        children = copies[-1]._modules
        children[name] = _shallow_copy(children[name])
        copies.append(children[name])
    for copy in copies:
        copy.__class__ = unpatched(type(copy))
        vars(copy).pop("forward", None)  # A wrapper would call the original.
    return copies


def _shallow_copy(module: Any) -> Any:
    copy = object.__new__(type(module))
    for name, value in vars(module).items():
        if type(value) is MethodType and value.__self__ is module:  # A kernel from the Hub, say.
            value = MethodType(value.__func__, copy)
        vars(copy)[name] = value.copy() if type(value) in _CONTAINERS else value
    return copy


def _alias(tensor: Any) -> Any:
    """Return another tensor on the same memory, which stays there if `tensor.data` is replaced."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    alias = tensor.detach()
    vars(alias).update(vars(tensor))
    return alias
