"""Finds all that some Python code can get at, by the names in that code.

Code keeps no state if everything within its reach is of a kind whose changes a `Snapshot` shows,
and none has changed. Any other kind, such as an array, an iterator or a clock, is `OutOfSight`.
"""

import builtins
import dis
import enum
import functools
import inspect
import logging
import re
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hfaccel.executors.generic.python_state import BUILT_IN_ATTRIBUTES, CONTAINERS, Snapshot

# These keep a step's state only in modules' attributes and in the cache.
STOCK_LIBRARIES = {
    *("torch", "transformers", "peft", "kernels", "huggingface_hub", "accelerate", "einops"),
    "hfaccel",
}
# So do the quantisers, but they may launch kernels of their own.
TRUSTED = STOCK_LIBRARIES | {"bitsandbytes", "compressed_tensors", "gptqmodel", "torchao"}
CHECKPOINTS = "transformers_modules"  # The package of a checkpoint's own code.
# Their compiled functions and classes act on nothing but their arguments.
_PURE_MODULES = {
    *("builtins", "math", "_operator", "operator", "itertools", "collections", "_collections"),
    *("functools", "_functools", "types", "typing", "_abc"),
}
_IMPURE_BUILTINS = ("print", "input", "eval", "exec", "globals", "id", "__import__", "breakpoint")
# Attributes that lead out of the dispatcher's sight, to the generator, or to a length.
_IMPURE_NAMES = {
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "_version", "save"),
    *("manual_seed", "manual_seed_all", "seed", "set_seed", "get_rng_state", "set_rng_state"),
    *("get_mask_sizes", "cumulative_length", "__globals__", "__closure__", "cell_contents"),
    *("_python_dispatch", "_disable_current_modes", "_DisableTorchDispatch", "no_dispatch"),
}
_ANY_ATTRIBUTE = "__dict__"  # Among the names, it stands for all of an instance's attributes.
_IS_COMPILED = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, slice, range),
    *(enum.Enum, re.Pattern, np.generic, np.dtype, types.UnionType, property),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType),
    inspect.Signature,
    logging.Logger,  # A call of it is seen.
)


class OutOfSight(Exception):
    """The code can get at something whose state cannot be compared. The message says what."""


class _Plain:
    """An instance of a class that is no larger holds nothing outside its `__dict__`."""


class _Names(NamedTuple):
    """What a code object refers to."""

    attributes: frozenset[str]  # With its string constants, which `getattr` may be given.
    global_names: frozenset[str]
    imports: frozenset[str]
    rebinds_cells: bool


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))

    def named_by(*opnames: str) -> frozenset[str]:
        return frozenset(x.argval for x in instructions if x.opname in opnames)

    attributes = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    if "vars" in attributes or _computes_a_name(instructions):
        attributes.add(_ANY_ATTRIBUTE)
    return _Names(
        frozenset(attributes),
        named_by("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"),
        named_by("IMPORT_NAME"),
        not named_by("STORE_DEREF", "DELETE_DEREF").isdisjoint(code.co_freevars),
    )


def _computes_a_name(instructions: list[dis.Instruction]) -> bool:
    """Whether some `getattr` has another form than `getattr(a.b.c, "name")`."""
    for index, instruction in enumerate(instructions):
        if (instruction.opname, instruction.argval) == ("LOAD_GLOBAL", "getattr"):
            name = next((x for x in instructions[index + 2 :] if x.opname != "LOAD_ATTR"), None)
            if name is None or name.opname != "LOAD_CONST":
                return True
    return False


class Reach:
    """What the frames that have been entered can get at. `snapshot` has it as it was found."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.snapshot = Snapshot()
        self.snapshot.add_objects(modules)
        self.codes: set[types.CodeType] = set()
        self._names: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._instances: list[dict[str, Any]] = []  # Their attributes.
        self._namespaces: list[Any] = []  # Classes, and Python modules' dicts.
        for module in modules:  # `modules()` and `get_submodule` find them without a name.
            self._add(module)

    def enter(self, frame: types.FrameType) -> None:
        """Add what a frame can get at, before it has run. Raises OutOfSight."""
        code = frame.f_code
        if code not in self.codes:
            self.codes.add(code)
            self._add_code(_names_in(code), frame.f_globals)
        count = code.co_argcount + code.co_kwonlyargcount
        count += bool(code.co_flags & inspect.CO_VARARGS) + bool(
            code.co_flags & inspect.CO_VARKEYWORDS
        )
        given = frame.f_locals
        for name in (*code.co_varnames[:count], *code.co_freevars):
            if name != ".0":  # A comprehension's iterator, over something that has been added.
                self._add(given.get(name))

    def _add_code(self, names: _Names, scope: dict[str, Any]) -> None:
        if names.rebinds_cells:
            raise OutOfSight("keeps state in a closure")
        if impure := _IMPURE_NAMES & names.attributes:
            raise OutOfSight(f"uses {min(impure)}()")
        new = names.attributes - self._names
        self._names |= new
        for attributes in list(self._instances):
            self._add_named(attributes, new)
        for owner in list(self._namespaces):
            self._add_bindings(owner, new)
        self._add_bindings(scope, names.global_names)
        self._add_all(vars(builtins).get(name) for name in names.global_names - scope.keys())
        self._add_all(sys.modules.get(name) for name in names.imports)

    def _add(self, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, Tensor):  # Not kept: a step's temporaries would pile up.
            return self._add_instance(vars(value))
        if issubclass(cls, _CONSTANTS) or cls is object or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.ModuleType):
            self._add_namespace(vars(value))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            self._add_compiled(value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._add_all((value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, functools.partial):
            self._add_all((value.func, value.args, value.keywords))
        else:
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        cls = type(value)
        if isinstance(value, (*CONTAINERS, tuple, frozenset)):
            if isinstance(value, CONTAINERS) and not isinstance(value, ModelOutput):
                self.snapshot.add_container(value)
            self._add_all([*value, *value.values()] if isinstance(value, dict) else list(value))
        elif not _is_transparent(value):
            home = getattr(value, "__wrapped__", cls).__module__
            if _package(home) in TRUSTED or home == "typing" or _is_numpys(cls.__module__, value):
                return
            if isinstance(value, Iterator):
                raise OutOfSight("keeps state in an iterator, which next() advances")
            raise OutOfSight(f"may keep state in a {cls.__module__}.{cls.__name__}")
        self._add(cls)
        if hasattr(value, "__dict__"):
            is_cache = any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)
            self._add_instance(vars(value), may_change=is_cache)

    def _add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            package = _package(base.__module__)
            is_pure = package in TRUSTED | _PURE_MODULES or _is_numpys(base.__module__, base)
            if not base.__flags__ & _IS_COMPILED:
                self._add_namespace(base)
            elif not (is_pure or issubclass(base, _CONSTANTS)):
                raise OutOfSight(f"uses {base.__module__}.{base.__name__}")

    def _add_compiled(self, function: Any) -> None:
        owner = function.__self__
        if not (owner is None or isinstance(owner, types.ModuleType)):
            return self._add(owner)
        package = _package(function.__module__)
        is_pure = package in _PURE_MODULES and function.__name__ not in _IMPURE_BUILTINS
        is_pure |= function is warnings.warn or _is_numpys(function.__module__, function)
        if not (is_pure or package in TRUSTED):
            raise OutOfSight(f"may call {function.__name__}()")

    def _add_instance(self, attributes: dict[str, Any], may_change: bool = False) -> None:
        if id(attributes) not in self._seen:
            self._seen[id(attributes)] = attributes
            self._instances.append(attributes)
            if not may_change:
                self.snapshot.add_container(attributes)
            self._add_named(attributes, self._names)

    def _add_named(self, attributes: dict[str, Any], names: set[str] | frozenset[str]) -> None:
        every = _ANY_ATTRIBUTE in names
        named = attributes.keys() - BUILT_IN_ATTRIBUTES if every else attributes.keys() & names
        self._add_all(attributes[name] for name in named)
        for tensors in (attributes.get("_parameters", {}), attributes.get("_buffers", {})):
            self._add_all(tensors[name] for name in tensors.keys() & names)

    def _add_namespace(self, owner: Any) -> None:
        if not any(owner is other for other in self._namespaces):
            self._namespaces.append(owner)
            self._add_bindings(owner, self._names)

    def _add_bindings(self, owner: Any, names: Iterable[str]) -> None:
        namespace = vars(owner) if isinstance(owner, type) else owner
        for name in list(names):
            self.snapshot.add_binding(owner, name)
            self._add(namespace.get(name))

    def _add_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self._add(value)


def _is_transparent(value: Any) -> bool:
    """Whether its `__dict__` holds all its state. A function's closure is added when it runs."""
    if isinstance(value, types.FunctionType | types.SimpleNamespace):
        return True
    return hasattr(value, "__dict__") and type(value).__basicsize__ <= _Plain.__basicsize__


def _is_numpys(home: str | None, value: Any) -> bool:
    """Whether it is one of numpy's functions. Outside `numpy.random` they keep no state."""
    return callable(value) and _package(home) == "numpy" and ".random" not in (home or "")


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]
