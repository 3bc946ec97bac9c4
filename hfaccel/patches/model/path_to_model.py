"""Finds whether callbacks could reach the model, by any means that their code and data offer.

A write through a numpy view, a kernel or another thread cannot be noticed afterwards, and a new
hook would see rows that were never computed. So hfaccel works ahead of the user's callbacks, or
leaves work out, only if all that they refer to is known to be harmless.
"""

import builtins
import dis
import functools
import gc
import io
import queue
import weakref
from collections.abc import Iterable
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from hfaccel.guards import home_of, is_foreign
from hfaccel.inspection import package_of
from hfaccel.patches.model.snapshot import Contents

_PLAIN_DATA = frozenset({type(None), bool, int, float, str, bytes})
# Changes to the call's cache are noticed.
_HARMLESS = (
    *(torch.dtype, torch.device, torch.Size, torch.Generator, io.TextIOBase),
    *(transformers.PreTrainedTokenizerBase, transformers.Cache),
)
# Their objects do only what their contents allow, and their functions what their arguments do.
_DATA_PACKAGES = {"builtins", "abc", "collections", "_collections", "functools", "itertools"}
_DATA_PACKAGES |= {"numpy", "operator", "re", "transformers", "types", "typing"}
_FUNCTION_PACKAGES = _DATA_PACKAGES | {"json", "math", "_operator", "time", "torch"}
# Names that find objects, reach raw memory, or wait for someone else.
_ESCAPES = {"eval", "exec", "getattr", "setattr", "globals", "vars", "__import__", "__globals__"}
_ESCAPES |= {"ctypes", "ctypeslib", "__array_interface__", "__cuda_array_interface__"}
_ESCAPES |= {"input", "open", "read", "readline", "sleep", "distributed", "modules"}
_NOT_USED_IN_A_CALL = {"__init__", "__annotations__", "_abc_impl"}
_QUEUE_WAITS = {"get", "get_nowait", "join", "next"}


class _Code(NamedTuple):
    """What a function's code does, with that of the functions that it defines."""

    names: set[str]  # Of globals and attributes.
    loaded_globals: set[str]
    stored_attributes: set[str]
    escapes: list[str]


def path_to_model(callbacks: list[Any], contents: Contents, weights: list[Tensor]) -> str | None:
    """Name the first thing through which the callbacks might reach the model. None if nothing."""
    if not callbacks:
        return None
    parts = (
        x for x in (*contents.objects, *contents.containers) if not isinstance(x, tuple | frozenset)
    )
    return _Search(weights, set(map(id, parts))).run(callbacks)


def finds_other_modules(layers: Iterable[nn.Module], model: nn.Module) -> bool:
    """Whether a module of the user's in these layers plainly refers to other parts of the model."""
    own = [x for layer in layers for x in layer.modules() if is_foreign(type(x))]
    inside = {id(x) for module in own for x in (*module.modules(), *module.parameters())}
    others = {id(x) for x in (*model.modules(), *model.parameters())} - inside
    roots = [x for cls in set(map(type, own)) for x in _foreign_members(cls)]
    roots += map(vars, own)
    return _SearchFor([], others).run(roots) is not None


def _foreign_members(cls: type) -> list[Any]:
    bases = filter(is_foreign, cls.__mro__)
    return [
        x for base in bases for name, x in vars(base).items() if name not in _NOT_USED_IN_A_CALL
    ]


class _MayReach(Exception):
    """Its message names the means."""


class _Search:
    max_objects = 4096  # A callback that refers to more is not worth the search.

    def __init__(self, weights: list[Tensor], part_ids: set[int]) -> None:
        self._weights = weights
        self._part_ids = part_ids  # Of the model's own objects.
        self._names: set[str] = set()  # All that the user's code uses.
        self._stored: set[str] = set()
        self._modules: list[ModuleType] = []
        self._has_queue = False

    def run(self, roots: list[Any]) -> str | None:
        """Follow references, the nearest first. Returns the means of reaching the model, if any."""
        seen: dict[int, Any] = {}
        try:
            while found := {
                id(x): x for x in roots if type(x) not in _PLAIN_DATA and id(x) not in seen
            }:
                seen |= found
                if len(seen) > self.max_objects:
                    self._refuse("more objects than hfaccel searches")
                    break
                roots = [x for thing in found.values() for x in self._references(thing)]
                # Any of the code may use any of the modules.
                roots += [x for module in self._modules for x in self._members(module)]
            if self._has_queue and self._names & _QUEUE_WAITS:
                self._refuse("a queue")
        except _MayReach as means:
            return str(means)
        return None

    def _references(self, thing: Any) -> list[Any]:
        """List what can be reached through `thing`. Raises if that is the model, or unknown."""
        cls = type(thing)
        if id(thing) in self._part_ids:
            raise _MayReach(f"a `{cls.__name__}`")
        if cls is FunctionType:
            return self._function_references(thing)
        if cls is BuiltinFunctionType:
            return _builtin_references(thing)
        if cls is ModuleType:
            self._modules.append(thing)
            return []
        if issubclass(cls, type):
            return _class_references(thing)
        if cls in (Tensor, np.ndarray):
            if self._may_hold_a_weight(thing):
                raise _MayReach("a weight's memory")
            return []
        if cls is queue.SimpleQueue or (cls is queue.Queue and thing.maxsize <= 0):
            self._has_queue = True  # Putting never waits.
            return []
        return [] if issubclass(cls, _HARMLESS) else [cls, *gc.get_referents(thing)]

    def _function_references(self, function: FunctionType) -> list[Any]:
        held = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if home_of(function).partition(".")[0] in _FUNCTION_PACKAGES:
            if _is_escape(function.__name__):
                raise _MayReach(f"`{function.__name__}`")
            return held
        code = _read_code(function.__code__)
        if code.escapes:
            self._refuse(code.escapes[0])
        self._names |= code.names
        self._stored |= code.stored_attributes
        scope = function.__globals__
        used = (scope.get(name, vars(builtins).get(name)) for name in code.loaded_globals)
        return [*held, vars(function), *used]

    def _refuse(self, means: str) -> None:
        raise _MayReach(means)

    def _members(self, module: ModuleType) -> list[Any]:
        namespace = vars(module)
        if any(callable(namespace.get(name)) for name in self._stored):
            self._refuse(f"`{module.__name__}`")
        return [namespace[name] for name in self._names if name in namespace]

    def _may_hold_a_weight(self, array: Any) -> bool:
        if isinstance(array, np.ndarray):
            if array.dtype.hasobject or (array.base is not None and not array.flags.forc):
                return True
            start = array.ctypes.data
            end = start + array.nbytes
        elif array.layout == torch.strided:
            start = array.untyped_storage().data_ptr()
            end = start + array.untyped_storage().nbytes()
        else:
            return True
        starts, ends = self._weight_bounds
        return bool(((starts < end) & (start < ends)).any())

    @functools.cached_property
    def _weight_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([weight.data_ptr() for weight in self._weights], np.int64)
        return starts, starts + np.array([weight.nbytes for weight in self._weights], np.int64)


class _SearchFor(_Search):
    """Looks only for certain objects, and passes over what it cannot look into."""

    max_objects = 1 << 15

    def _references(self, thing: Any) -> list[Any]:
        if id(thing) in self._part_ids:
            raise _MayReach(f"a `{type(thing).__name__}`")
        if type(thing) is weakref.ref:
            return [thing()]
        if type(thing) is ModuleType:  # Through libraries, everything leads to everything.
            return []
        with suppress(_MayReach):
            return super()._references(thing)
        return []

    def _refuse(self, means: str) -> None:
        pass


def _builtin_references(function: Any) -> list[Any]:
    owner = function.__self__
    if owner is not None and not isinstance(owner, ModuleType):
        return [owner]
    if package_of(function) not in _FUNCTION_PACKAGES or _is_escape(function.__name__):
        raise _MayReach(f"`{function.__name__}`")
    return []


def _class_references(cls: type) -> list[Any]:
    if cls is Tensor or issubclass(cls, _HARMLESS):
        return []
    if issubclass(cls, (nn.Module, transformers.PreTrainedConfig, ModuleType)):
        raise _MayReach(f"a `{cls.__name__}`")
    references: list[Any] = []
    for base in cls.__mro__:
        if package_of(base) in _DATA_PACKAGES:
            # Its own code is harmless, but the user may have put in some of theirs.
            methods = (x for x in vars(base).values() if type(x) is FunctionType)
            references += filter(is_foreign, methods)
            continue
        members = [x for name, x in vars(base).items() if name not in _NOT_USED_IN_A_CALL]
        is_compiled = any(type(x) in (MethodDescriptorType, WrapperDescriptorType) for x in members)
        if is_compiled or package_of(base) == "torch":
            raise _MayReach(f"a `{cls.__name__}`")
        references += members
    return references


def _is_escape(name: str) -> bool:
    return name in _ESCAPES or name.startswith("register_")


@functools.lru_cache(maxsize=1024)
def _read_code(code: CodeType) -> _Code:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names = set(code.co_names)
    loaded = {x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    stored = {x.argval for x in instructions if x.opname == "STORE_ATTR"}
    escapes = [f"`{name}`" for name in code.co_names if _is_escape(name)]
    if any(x.opname == "IMPORT_NAME" for x in instructions):
        escapes.append("`import`")
    if _has_while_loop(instructions):
        escapes.append("a `while` loop")  # It may be waiting for another thread.
    for inner in (_read_code(x) for x in code.co_consts if isinstance(x, CodeType)):
        names |= inner.names
        loaded |= inner.loaded_globals
        stored |= inner.stored_attributes
        escapes += inner.escapes
    return _Code(names, loaded, stored, escapes)


def _has_while_loop(instructions: list[dis.Instruction]) -> bool:
    for jump in instructions:
        if "JUMP_BACKWARD" in jump.opname and "NO_INTERRUPT" not in jump.opname:
            target = next(x for x in instructions if x.offset >= jump.argval)
            if target.opname != "FOR_ITER":
                return True
    return False
