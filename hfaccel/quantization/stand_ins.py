"""Temporary replacements in a model, which the threads that need them share."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from hfaccel.forks import free_in_child

_LOCK = free_in_child(threading.RLock())


class StandIns:
    """Installs replacements for a model's first user, and removes them after its last."""

    def __init__(self, install: Callable[[nn.Module, ExitStack], None]) -> None:
        """`install` leaves the means to undo its work on the stack."""
        self._install = install
        self._undo: dict[nn.Module, ExitStack] = {}
        self._users: dict[nn.Module, int] = {}

    def acquire(self, model: nn.Module) -> None:
        with _LOCK:
            if model not in self._users:
                with ExitStack() as undo:
                    self._install(model, undo)
                    self._undo[model] = undo.pop_all()
            self._users[model] = self._users.get(model, 0) + 1

    def release(self, model: nn.Module) -> None:
        with _LOCK:
            self._users[model] -= 1
            if not self._users[model]:
                del self._users[model]
                self._undo.pop(model).close()


def replace_item(undo: ExitStack, holder: dict[Any, Any], key: Any, value: Any) -> None:
    """Set an item until `undo` closes. If someone else sets it meanwhile, theirs stays."""
    original = holder.get(key)

    def restore() -> None:
        if holder.get(key) is not value:
            return
        if original is None:
            del holder[key]
        else:
            holder[key] = original

    undo.callback(restore)
    holder[key] = value
