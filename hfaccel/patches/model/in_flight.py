"""The calls that are running, from under which `unpatch` in another thread must pull nothing."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hfaccel.forks import free_in_child, repair_in_child
from hfaccel.inspection import USER_CLASS, unpatched
from hfaccel.patches.model.state import PATCH_STATES, PatchState

PATCHING_LOCK = free_in_child(threading.RLock())


class _Calls:
    def __init__(self) -> None:
        # By thread, the models that it is calling, each with the state that its call began with.
        self.by_thread: dict[int, dict[nn.Module, PatchState]] = {}
        # Unpatched, but their classes have to stay for another thread's call.
        self.leaving = weakref.WeakSet[nn.Module]()

    def forget_other_threads(self) -> None:
        own = threading.get_ident()
        self.by_thread = {thread: x for thread, x in self.by_thread.items() if thread == own}


_CALLS = _Calls()
repair_in_child(_CALLS, _Calls.forget_other_threads)


def state_of(model: Any) -> PatchState | None:
    """Return the state of this thread's call, or else the model's. None if it is not patched."""
    return _CALLS.by_thread.get(threading.get_ident(), {}).get(model) or PATCH_STATES.get(model)


def is_calling(model: Any) -> bool:
    """Whether this thread is inside a call of the model."""
    return model in _CALLS.by_thread.get(threading.get_ident(), ())


@contextmanager
def in_flight(model: Any) -> Iterator[PatchState | None]:
    """Keep the model patched for this thread until its call ends."""
    thread = threading.get_ident()
    with PATCHING_LOCK:
        state = state_of(model)
        is_outermost = state is not None and not is_calling(model)
        if state and is_outermost:
            _CALLS.by_thread.setdefault(thread, {})[model] = state
    try:
        yield state
    finally:
        if is_outermost:
            with PATCHING_LOCK:
                _forget(thread, model)
                _restore_classes()


def stay_patched(model: nn.Module) -> None:
    """Call off what is left of an earlier `unpatch_model`. The caller holds the lock."""
    _CALLS.leaving.discard(model)


def unpatch_model(model: nn.Module) -> None:
    """Leave new calls, and this thread's, to stock. Other threads' calls end as they began."""
    with PATCHING_LOCK:
        for module in model.modules():
            PATCH_STATES.pop(module, None)
            _forget(threading.get_ident(), module)
        _CALLS.leaving.add(model)
        _restore_classes()


def _forget(thread: int, model: nn.Module) -> None:
    calls = _CALLS.by_thread.get(thread, {})
    calls.pop(model, None)
    if not calls:
        _CALLS.by_thread.pop(thread, None)


def _restore_classes() -> None:
    """Beneath another library's subclass ours stays, and passes calls on."""
    for model in list(_CALLS.leaving):
        patched = [module for module in model.modules() if hasattr(type(module), USER_CLASS)]
        if not any(module in calls for calls in _CALLS.by_thread.values() for module in patched):
            _CALLS.leaving.remove(model)
            for module in patched:
                module.__class__ = unpatched(type(module))
