"""The members of the user's class that a patched subclass overrides, as they are now.

Any of them may be replaced at any time, and not only by a function: a mock does not bind `self`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch


def overridden(user_class: Any, name: str, instance: Any) -> Callable[..., Any]:
    """Return what `instance.name` would be without the patch."""
    if torch.compiler.is_compiling():  # Dynamo cannot trace the lookup below.
        return functools.partial(getattr(user_class, name), instance)
    for base in user_class.__mro__:
        if name in vars(base):
            member = vars(base)[name]
            bind = getattr(type(member), "__get__", None)
            return member if bind is None else bind(member, instance, type(instance))
    raise AttributeError(f"{user_class.__name__!r} object has no attribute {name!r}")


def overrides(user_class: Any) -> Callable[[Any], Any]:
    """Give a method the name, documentation and signature of the one that it overrides."""

    def decorate(method: Any) -> Any:
        name = method.__name__
        if inspect.isfunction(member := getattr(user_class, name, None)):
            functools.update_wrapper(method, member, ("__module__", "__qualname__", "__doc__"), ())
        # generate() reads signatures, and the subclass outlives any mock that is in place now.
        method.__wrapped__ = _Current(user_class, name)
        return method

    return decorate


class _Current:
    """Stands for a class's attribute, which it looks up at every use."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner = owner
        self._name = name

    @property
    def __wrapped__(self) -> Any:
        return getattr(self._owner, self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)
