"""Finds what a step's Python code remembers or does. A graph would skip all of that."""

import dis
import functools
import logging
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from hfaccel.guards import is_stock_module

_CONTAINERS = (dict, list, set, deque)
_BUILT_IN_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_buffers", "_parameters"}
_OUTSIDE_LIBRARIES = ("triton", "ctypes", "random", "logging", "queue", "threading", "numpy")
_OUTSIDE_BUILTINS = {
    *("print", "write", "next", "put", "data_ptr", "numpy", "tolist", "random"),
    *("time", "time_ns", "perf_counter", "monotonic", "sleep"),
}
_PURE_LIBRARIES = ("accelerate", "einops")
# A checkpoint's code and the quantisers' read nothing of a callback's.
_NOT_SCRIPTS = (
    "transformers_modules",
    *("bitsandbytes", "compressed_tensors", "gptqmodel", "torchao"),
)
_DEPTH = 3  # How far into the user's objects a change is looked for.


class Snapshot:
    """Shallow copies of containers, to compare with or to put back."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}

    def add_objects(self, objects: Iterable[Any], depth: int = 0) -> None:
        """Add modules or caches: their attributes, and the containers among those."""
        for holder in objects:
            attributes = vars(holder)
            self._add_container(attributes)
            for name in attributes.keys() - _BUILT_IN_ATTRIBUTES:
                if depth or isinstance(attributes[name], _CONTAINERS):
                    self.add(attributes[name], depth)

    def add(self, value: Any, depth: int) -> None:
        """Add a container or an object, and what it holds down to `depth`."""
        if isinstance(value, Tensor | nn.Module | ModuleType | type | Cache | logging.Logger):
            return
        container = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", None)
        if container is not None and self._add_container(container) and depth:
            for item in _items(container):
                self.add(item, depth - 1)

    def has_changed(self) -> bool:
        return any(_differ(container, copy) for container, copy in self._copies.values())

    def restore(self) -> None:
        for container, copy in self._copies.values():
            if _differ(container, copy):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)

    def _add_container(self, container: Any) -> bool:
        is_new = id(container) not in self._copies
        if is_new:
            self._copies[id(container)] = (container, container.copy())
        return is_new


class Observation:
    """What the code that is not stock's did during one forward pass."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.effect: str | None = None
        self.ran_scripts = False  # Code of the user's own ran, not just a checkpoint's.
        self._snapshot, self._seen = Snapshot(), set[CodeType]()
        self._snapshot.add_objects(modules, _DEPTH)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            self.effect = "a profiler is running, so the model's own code cannot be observed"
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
        if self._snapshot.has_changed():
            self.effect = self.effect or "the model's code keeps state of its own between steps"

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument.__name__ in _OUTSIDE_BUILTINS and _is_foreign(frame):
                self._note(frame, f"calls {argument.__name__}()")
        elif event == "call" and frame.f_code not in self._seen:
            package, caller = _package(frame), frame.f_back
            if package in _OUTSIDE_LIBRARIES:
                if caller and _is_foreign(caller):
                    self._note(caller, f"calls {package}")
            elif _is_foreign(frame):
                self._enter(frame)
            else:
                self._seen.add(frame.f_code)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        self.ran_scripts |= _package(frame) not in _NOT_SCRIPTS
        if _assigns_outer_names(code):
            self._note(frame, "changes state outside itself")
        reachable = [frame.f_globals.get(name) for name in code.co_names]
        reachable += [frame.f_locals.get(name) for name in (*code.co_freevars, "self")]
        owner = frame.f_locals.get("self")
        reachable += [vars(type(owner)).get(name) for name in code.co_names]
        for value in reachable:
            self._snapshot.add(value, _DEPTH)

    def _note(self, frame: FrameType, deed: str) -> None:
        self.effect = self.effect or f"{frame.f_code.co_qualname} {deed} in every step"


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_foreign(frame: FrameType) -> bool:
    """Whether it is the user's code. What a library does within itself is not."""
    package = _package(frame)
    is_library = package in _PURE_LIBRARIES or package in _OUTSIDE_LIBRARIES
    is_library |= package.startswith("namedtuple_")  # Python's own constructor for one.
    return bool(package) and not (is_stock_module(package) or is_library)


@functools.lru_cache(maxsize=1024)
def _assigns_outer_names(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    for before, instruction in zip(instructions, instructions[1:], strict=False):
        name = instruction.opname
        if name == "STORE_GLOBAL" or (
            name == "STORE_DEREF" and instruction.argval in code.co_freevars
        ):
            return True
        # An attribute of a class or of a Python module, which a snapshot leaves out.
        if name == "STORE_ATTR" and before.argval != "self" and before.opname != "LOAD_ATTR":
            return True
    return False


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _differ(container: Any, copy: Any) -> bool:
    if isinstance(container, set):
        return container != copy
    if len(container) != len(copy):
        return True
    if all(map(operator.is_, _items(container), _items(copy))):
        return False
    if not isinstance(container, dict):
        return True
    return any(container.get(key, container) is not value for key, value in copy.items())
