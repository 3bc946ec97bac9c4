"""Watches the code that is not stock's during trial passes, to show that a graph may skip it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

from torch import Tensor, nn

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.reach import CHECKPOINTS, STOCK_LIBRARIES, TRUSTED, OutOfSight, Reach
from hfaccel.guards import home_of_code

_LAUNCHERS = {"triton", "ctypes"}
# Their frames count as their caller's.
_HELPERS = {*sys.stdlib_module_names, *_LAUNCHERS, "numpy", "packaging", "pydantic"}
_HELPERS_AND_TORCH = _HELPERS | {"torch"}
# Called wherever a tensor happens to die.
_FINALISERS = {"WeakKeyDictionary.__init__.<locals>.remove", "finalize.__call__"}
_MODULE_CALL = nn.Module._call_impl.__code__
_TENSOR_HASH = Tensor.__hash__.__code__
_REMEDY = "so a graph could compute something else; keep state and lengths in tensors"


class _Refusal(BaseException):
    """Ends a trial pass before the code has run. It is no Exception, which that code may catch."""


class Observation:
    """Some trial passes of one model. Each leaves Python's state as it was.

    A pass also changes objects that it has made itself. So a change counts as state only if
    another pass has met the same object, and there have to be two.
    """

    def __init__(self, modules: list[nn.Module], known_code: set[CodeType]) -> None:
        """What `known_code` does, short of calling a module, is not examined."""
        self.ran_foreign_code = False
        self.ran_scripts = False  # Code of the user's own ran, not just a checkpoint's.
        self._modules = modules
        self._known_code = known_code
        self._passes: list[tuple[Reach, set[Any]]] = []  # Each with what it changed.
        self._refusal: str | None = None

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Watch a pass. Raises Uncapturable if its code has, or may have, state."""
        reach = Reach(self._modules)

        def on_call(frame: FrameType, event: str, argument: Any) -> None:
            self._enter(frame, reach)

        earlier = sys.gettrace()
        sys.settrace(on_call)
        try:
            yield
        except (_Refusal, Exception):
            if not self._refusal:
                raise
        finally:
            sys.settrace(earlier)
            self._passes.append((reach, reach.snapshot.changed_keys()))
            reach.snapshot.restore()
        if refusal := self._refusal or self._find_state():
            raise Uncapturable(f"{refusal}, {_REMEDY}")

    def has_changed(self) -> bool:
        """Whether what the code can read has changed since the latest pass."""
        return self._passes[-1][0].snapshot.has_changed()

    def refuse(self, frame: FrameType, deed: str) -> NoReturn:
        culprit = _caller_of(frame, _HELPERS | STOCK_LIBRARIES)
        self._refusal = self._refusal or f"{culprit.f_code.co_qualname} {deed}"
        raise _Refusal

    def called_by_foreign_code(self, frame: FrameType) -> bool:
        """Whether such code, at this frame or above it, has called one of torch's functions."""
        caller = _caller_of(frame, _HELPERS_AND_TORCH)
        return _package(caller) not in TRUSTED and not self._is_beneath_known_code(caller)

    def _enter(self, frame: FrameType, reach: Reach) -> None:
        is_hash = frame.f_code is _TENSOR_HASH and not frame.f_locals["self"].ndim
        if is_hash and self.called_by_foreign_code(frame):  # In a graph, a length is such a tensor.
            self.refuse(frame, "looks a tensor up by its identity")
        package = _package(frame)
        if package in STOCK_LIBRARIES or frame.f_code.co_qualname in _FINALISERS:
            return
        owner = _caller_of(frame, _HELPERS)
        if _package(owner) in STOCK_LIBRARIES or self._is_beneath_known_code(owner):
            return
        if package in _LAUNCHERS:
            self.refuse(frame, f"calls {package}")
        if _package(owner) in TRUSTED:  # A quantiser.
            return
        self.ran_foreign_code = True
        self.ran_scripts |= _package(owner) != CHECKPOINTS
        try:
            reach.enter(frame)
        except OutOfSight as unseen:
            self.refuse(frame, str(unseen))

    def _is_beneath_known_code(self, frame: FrameType | None) -> bool:
        while frame and frame.f_code is not _MODULE_CALL:
            is_kernel = frame.f_globals.get("__name__", "").startswith("hfaccel.kernels")
            if is_kernel or frame.f_code in self._known_code:
                return True
            frame = frame.f_back
        return False

    def _find_state(self) -> str | None:
        *earlier, (reach, changed) = self._passes
        for other, changed_there in earlier:
            if changed & other.snapshot.keys() or changed_there & reach.snapshot.keys():
                return "the model's code keeps state in Python"
        if earlier and (new := reach.codes - earlier[0][0].codes):
            return f"{min(code.co_qualname for code in new)} runs only at some lengths"
        return None


def _caller_of(frame: FrameType, packages: set[str]) -> FrameType:
    """Return the nearest frame, from this one up, that is of none of the packages."""
    while frame.f_back and _package(frame) in packages:
        frame = frame.f_back
    return frame


def _package(frame: FrameType) -> str:
    name = home_of_code(frame.f_code, frame.f_globals)
    return "collections" if name.startswith("namedtuple_") else name.partition(".")[0]
