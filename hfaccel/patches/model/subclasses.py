"""The subclasses that a patched model and its base model become. They hold no state."""

import abc
import copyreg
import functools
import operator
from collections.abc import Callable
from typing import Any

from hfaccel.inspection import USER_CLASS, unpatched


def swap_class(module: Any, members_for: Callable[[Any], dict[str, Any]]) -> None:
    """Give the module its patched subclass, unless it has one."""
    if not hasattr(type(module), USER_CLASS):
        module.__class__ = _subclass(module.__class__, members_for)


@functools.cache
def _subclass(user_class: Any, members_for: Callable[[Any], dict[str, Any]]) -> type:
    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """Copies and pickles are stock models, which load without hfaccel."""
        return object.__new__, (user_class,), self.__getstate__()

    # transformers saves the class's name, and takes a foreign module for custom code.
    members = members_for(user_class) | {
        "__module__": user_class.__module__,
        "__qualname__": user_class.__qualname__,
        "__doc__": user_class.__doc__,
        "__reduce_ex__": __reduce_ex__,
        USER_CLASS: user_class,
    }
    base: Any = type(user_class)
    return _metaclass(base)(user_class.__name__, (user_class,), members)


@functools.cache
def _metaclass(base: type) -> Any:
    """Make a metaclass whose classes are pickled as the user's classes that they stand for."""

    def reduce_class(cls: type) -> Any:
        if unpatched(cls) is cls:  # A library's subclass of ours.
            return cls.__qualname__
        return operator.getitem, ((unpatched(cls),), 0)

    # ABCMeta, so that a library can still mix an abstract class in.
    metaclass = type("PatchedClass", (abc.ABCMeta if base is type else base,), {})
    copyreg.pickle(metaclass, reduce_class)
    return metaclass
