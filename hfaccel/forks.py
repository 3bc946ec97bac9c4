"""Repairs what a forked child inherits. It has its parent's objects, but only one thread."""

import functools
import operator
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

Kept = TypeVar("Kept")

_REPAIRS: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def repair_in_child(kept: Kept, repair: Callable[[Kept], None]) -> None:
    """Call `repair(kept)` in every forked child, for as long as `kept` lives. Oldest first."""
    _REPAIRS[kept] = repair


def free_in_child(lock: Kept) -> Kept:
    """Return the lock, which a child will find free whichever thread held it."""
    repair_in_child(lock, operator.methodcaller("_at_fork_reinit"))  # As `logging` does.
    return lock


def delay_forks(lock: Kept) -> Kept:
    """Return the lock, for which every fork will wait. It has to last as long as the process.

    It is for work that holds a mutex inside torch, which a child could not free.
    """
    held: Any = lock
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=held.acquire, after_in_parent=held.release, after_in_child=held.release
        )
    return lock


class cached_property(functools.cached_property[Kept]):
    """Without the lock that Python 3.11's has for all instances, which a child could find held."""

    def __init__(self, function: Callable[[Any], Kept]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


def _repair_all() -> None:
    for kept, repair in list(_REPAIRS.items()):
        repair(kept)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_repair_all)
