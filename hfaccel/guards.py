"""Notices when code that hfaccel stands in for has been replaced.

A `Guard` starts from methods that stock would call and hfaccel does not. It follows the global
names in their code, to the functions that they call in turn, and remembers what each name is bound
to. So it can tell whether all of that is still the libraries' own, and later, cheaply, whether any
of it has been rebound.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping
from operator import attrgetter, call, is_, itemgetter
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from transformers.utils.generic import GeneralInterface, ModelOutput

from hfaccel.equivalents import HUB_KERNELS, is_liger_forward, is_liger_rope

Methods = tuple[tuple[type, tuple[str, ...]], ...]  # Classes, each with some method names.

_FOLLOWED_PACKAGES = (
    *("transformers", "peft", "hfaccel.models", "defuser"),
    *(f"torch.nn.modules.{name}" for name in ("linear", "sparse", "activation", "dropout")),
    *(f"torch.nn.modules.{name}" for name in ("normalization", "conv")),
)
_STOCK_PACKAGES = {"transformers", "peft", "hfaccel", "torch", "kernels", "numpy", "packaging"}
_STOCK_PACKAGES |= {"huggingface_hub"}  # It wraps the methods of transformers' configs.
_STOCK_PACKAGES |= {"defuser"}  # GPTQModel's experts run its code.
_STOCK_PACKAGES |= sys.stdlib_module_names - {"unittest"}
_TORCH_NAMESPACES = (torch, torch.nn, torch.nn.functional)
# These bind other libraries' kernels to global names, as they are meant to.
_NOT_FOLLOWED = ("lazy_import_flash_attention",)
# PEFT's layers use these to free memory and to ask which devices exist.
_HARMLESS_HOMES = ("accelerate.utils.memory", "accelerate.utils.imports")
# GPTQModel adds these to every model and cache, for old checkpoints' code. No pass depends on them.
_GPTQ_ADDITIONS = ("__getattr__", "get_max_length", "get_usable_length", "to_legacy_cache")
_MAX_GUARDS = 256
_FIRST_BODIES = weakref.WeakKeyDictionary[FunctionType, CodeType]()  # Of guarded functions.
_CODE_OF = attrgetter("__code__")


class _Scope(NamedTuple):
    """The guarded names of one namespace, beside a live view of it."""

    namespace: Mapping[str, Any]
    bound: dict[str, Any]
    unbound: set[str]


class Guard:
    def __init__(self, methods: Methods, implementations: tuple[str, ...]) -> None:
        """`implementations` are the keys that will be looked up in transformers' registries."""
        self.replaced: str | None = None  # The first name that is not bound to stock's code.
        self.homes: set[str] = set()  # The modules that define what such names are bound to.
        self.code: set[CodeType] = set()  # All that is guarded.
        self._implementations = implementations
        self._scopes: dict[int, _Scope] = {}
        self._visited: dict[int, Any] = {}
        self._bodies: dict[FunctionType, CodeType] = {}  # A reloader swaps these in place.
        for cls, names in methods:
            self._add_methods(cls, names)
        # Laid out so that `is_current`, which may run at every step, loops in C.
        scopes = self._scopes.values()
        self._namespaces = [x.namespace for x in scopes if x.bound]
        self._getters = [itemgetter(*x.bound) for x in scopes if x.bound]
        self._values = [itemgetter(*x.bound)(x.bound) for x in scopes if x.bound]
        self._absence_checks = [x.namespace.keys().isdisjoint for x in scopes if x.unbound]
        self._absent = [tuple(x.unbound) for x in scopes if x.unbound]

    def is_current(self) -> bool:
        """Whether every name is still bound as it was when the guard was made."""
        try:
            is_same = [*map(call, self._getters, self._namespaces)] == self._values
        except (KeyError, RuntimeError, ValueError):  # It is gone, or is an array now.
            return False
        is_same = is_same and all(map(is_, map(_CODE_OF, self._bodies), self._bodies.values()))
        return is_same and all(map(call, self._absence_checks, self._absent))

    def _add_methods(self, cls: type, names: tuple[str, ...]) -> None:
        for base in cls.__mro__[:-1]:
            for name in names:
                self._add_binding(base, name, f"{base.__name__}.{name}")

    def _add_binding(self, owner: Any, name: str, label: str) -> None:
        """Guard one name of a class or of a dict."""
        namespace = vars(owner) if isinstance(owner, type) else owner
        scope = self._scopes.setdefault(id(owner), _Scope(namespace, {}, set()))
        if name not in namespace:
            scope.unbound.add(name)
        elif name not in scope.bound:
            value = scope.bound[name] = namespace[name]
            if _is_equivalent(value, owner, name):
                return
            if _is_misplaced(value, owner, name):
                self._note_replaced(value, label)
            elif name not in _NOT_FOLLOWED:
                self._visit(value, label)

    def _visit(self, value: Any, label: str) -> None:
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, GeneralInterface):
            self._add_methods(type(value), ("get_interface", "get", "__getitem__", "__iter__"))
            for mapping in (value._local_mapping, value._global_mapping):
                for key in self._implementations:
                    self._add_binding(mapping, key, f"the {key} implementation")
            return
        if isinstance(value, FunctionType):
            self._bodies[value] = value.__code__
        if callable(value) and is_foreign(value) and not _is_harmless(value):
            return self._note_replaced(value, label)
        if isinstance(value, FunctionType):
            self._follow(value)
        elif isinstance(value, torch.nn.Module):
            self._add_binding(vars(value), "forward", label)
        for function in _inner_functions(value):
            self._visit(function, label)

    def _note_replaced(self, value: Any, label: str) -> None:
        self.replaced = self.replaced or label
        self.homes.add(home_of(value))

    def _follow(self, function: FunctionType) -> None:
        """Guard this function's body, and the global functions that it names."""
        codes = list(_nested_code(function.__code__))
        scope = function.__globals__
        self.code.update(codes)
        if not home_of(function).startswith(_FOLLOWED_PACKAGES):
            return
        _FIRST_BODIES.setdefault(function, function.__code__)
        names = sorted({name for code in codes for name in code.co_names})
        for name in names:
            value = scope.get(name)
            if isinstance(value, ModuleType) and value in _TORCH_NAMESPACES:
                self._add_torch_functions(names)
            elif callable(value) or isinstance(value, GeneralInterface):
                self._add_binding(scope, name, name)
            if isinstance(value, type) and issubclass(value, ModelOutput):
                self._add_methods(value, ("__init__",))
            elif type(value).__module__.startswith(_FOLLOWED_PACKAGES):  # A global helper object.
                self._add_methods(type(value), tuple(x for x in names if hasattr(type(value), x)))

    def _add_torch_functions(self, names: list[str]) -> None:
        for module in _TORCH_NAMESPACES:
            for name in names:
                if callable(vars(module).get(name)):
                    self._add_binding(vars(module), name, f"{module.__name__}.{name}")


_GUARDS: dict[tuple[Methods, tuple[str, ...]], Guard] = {}


def guard_for(methods: Methods, implementations: tuple[str, ...] = ()) -> Guard:
    """Return a guard of the code as it is now. Making one takes milliseconds, so they are kept."""
    guard = _GUARDS.get((methods, implementations))
    if guard is None or not guard.is_current():
        if len(_GUARDS) >= _MAX_GUARDS:
            _GUARDS.clear()
        guard = _GUARDS[methods, implementations] = Guard(methods, implementations)
    return guard


def instance_override(instance: Any, names: tuple[str, ...]) -> str | None:
    """Name a method that the instance has in place of its class's."""
    own = getattr(instance, "__dict__", {})
    for name in own.keys() & names:
        if not is_own_method(instance, name, own[name]):
            return name
    return None


def is_own_method(instance: Any, name: str, method: Any) -> bool:
    """Whether `method` is what the instance's class gives it under this name."""
    is_bound = getattr(method, "__self__", None) is instance
    return is_bound and getattr(method, "__func__", method) is getattr(type(instance), name, None)


def is_foreign(function: Any) -> bool:
    """Whether a script, or a library such as Liger, defines it rather than stock's libraries."""
    return not is_stock_module(home_of(function))


def is_stock_module(name: str) -> bool:
    return name.partition(".")[0] in _STOCK_PACKAGES


def home_of(function: Any) -> str:
    """Name the module that defines a function. Unlike `__module__`, wrappers do not copy it."""
    if hasattr(type(function), "__globals__") or inspect.ismethod(function):
        code = getattr(function, "__code__", None)
        is_reloaded = type(function) is FunctionType and _FIRST_BODIES.get(function, code) != code
        return "" if is_reloaded else home_of_code(code, getattr(function, "__globals__", {}))
    return (function if isinstance(function, type) else type(function)).__module__


def home_of_code(code: CodeType | None, scope: dict[str, Any]) -> str:
    """Name the module whose globals these are, unless the code was put in from another file."""
    name = scope.get("__name__", "")
    if code is None or not name.startswith(("transformers.", "peft.", "torch.nn.")):
        return name
    is_generated = code.co_qualname.startswith("__create_fn__")  # By dataclasses.
    is_own = _stem(code.co_filename) == _stem(scope.get("__file__", ""))
    return name if is_own or is_generated else ""


@functools.cache
def _stem(file: str) -> str:
    return PurePath(file).stem


def _is_equivalent(value: Any, owner: Any, name: str) -> bool:
    if isinstance(owner, type):
        return name == "forward" and is_liger_forward(owner, value)
    return is_liger_rope(owner.get("__name__", ""), name, value)


def _is_harmless(function: Any) -> bool:
    home = home_of(function)
    is_gptqs = home == "gptqmodel.utils.hf" and function.__name__ in _GPTQ_ADDITIONS
    return is_gptqs or home in _HARMLESS_HOMES


def _is_misplaced(value: Any, owner: Any, name: str) -> bool:
    """Whether one of stock's own functions has been put in the place of another."""
    if inspect.isroutine(value) and not isinstance(value, staticmethod | classmethod):
        value = inspect.unwrap(value)
    if isinstance(owner, type):
        defined_in = value.__code__.co_qualname if isinstance(value, FunctionType) else ""
        is_method = "." in defined_in and "<locals>" not in defined_in
        return is_method and defined_in.rpartition(".")[0] not in (
            x.__qualname__ for x in owner.__mro__
        )
    if not (inspect.isfunction(value) or inspect.isbuiltin(value)):
        return False
    home = value.__module__ or ""
    if inspect.isbuiltin(value) and owner.get("__name__", "").startswith("transformers.models."):
        return value.__name__ != name
    if home.startswith("transformers.models.") and owner.get("__name__", home) != home:
        return True  # Each model's file has its own copy of every helper.
    return value.__name__ != name and hasattr(sys.modules.get(home), name)


def _inner_functions(value: Any) -> list[Any]:
    """List the functions that a descriptor, a partial or a decorator's wrapper passes calls to."""
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, torch.nn.Module):  # The `kernels` package makes functions into modules.
        return [type(value).forward]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__]
    if isinstance(value, type) or not callable(value):
        return []
    inner = [value.__wrapped__] if "__wrapped__" in getattr(value, "__dict__", ()) else []
    if isinstance(value, FunctionType) and value.__closure__:
        enclosed = dict(inspect.getclosurevars(value).nonlocals)
        if home_of(value) == HUB_KERNELS:
            enclosed.pop("implementation", None)  # An installed package's version of the function.
        inner += [x for x in enclosed.values() if isinstance(x, FunctionType | GeneralInterface)]
    return inner


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
