"""The subclasses that a patched model and its base model become. They hold no state."""

import abc
import copyreg
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.guards import is_foreign
from hfaccel.inspection import USER_CLASS, unpatched
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.call.fused.passes import run_pass
from hfaccel.patches.call.fused.restart import restart_members
from hfaccel.patches.compat.versions import CACHE_KEYWORD, changed_internals, with_deprecations
from hfaccel.patches.model.in_flight import in_flight, state_of
from hfaccel.patches.model.overrides import overridden, overrides
from hfaccel.patches.model.report import Report
from hfaccel.patches.model.state import PATCH_STATES, PatchState
from hfaccel.patches.modes.batching.entry import init_manager
from hfaccel.patches.modes.decoding import run_decoding
from hfaccel.patches.modes.images import generate_codes
from hfaccel.quantization.idle_offloading import drop_idle_offloading
from hfaccel.quantization.staying_packed import staying_packed

_OTHER_MODE = "the decoding method is not one of transformers' built-in ones"
_OTHER_GENERATE = "`generate` has been replaced, and called none of transformers' decoding methods"


def swap_class(module: Any, members_for: Callable[[Any], dict[str, Any]]) -> None:
    """Give the module its patched subclass, unless it has one."""
    if not hasattr(type(module), USER_CLASS):
        module.__class__ = _subclass(module.__class__, members_for)


def model_members(user_class: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = None if torch.compiler.is_compiling() else state_of(self)
        generic = state and getattr(state.latest.thread, "generic", None)
        if generic and generic.serves(self, args, kwargs):
            return generic(kwargs)
        if state and _is_stock_managers_pass(kwargs):  # It runs outside any generate().
            with staying_packed(self):
                return overridden(user_class, "__call__", self)(*args, **kwargs)
        forward = _forward_in(kwargs)
        ours = forward is not None and forward.model is self and forward.outer.skipped
        # After a change that it accepts, the model may have a hook of its own to call.
        if not (
            forward and ours and forward.accepts(args, kwargs, False) and forward.outer.skipped
        ):
            return overridden(user_class, "__call__", self)(*args, **kwargs)
        cache = kwargs[CACHE_KEYWORD]
        if args:  # From transformers' processor for `guidance_scale`.
            (kwargs["input_ids"],) = args
        if not (forward.uses_own_prefill and cache.get_seq_length() < forward.prompt_columns):
            return run_pass(forward, self, kwargs)
        call_model = overridden(user_class, "__call__", self)
        logits = forward.own_prefill(call_model, kwargs.pop(CACHE_KEYWORD), kwargs)
        return CausalLMOutputWithPast(logits=logits, **{CACHE_KEYWORD: cache})

    @overrides(user_class)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return reported_generate(overridden(user_class, "generate", self), self, *args, **kwargs)

    @overrides(user_class)
    def init_continuous_batching(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = state_of(self)
        method = overridden(user_class, "init_continuous_batching", self)
        if state is None:
            return method(*args, **kwargs)
        if not inspect.ismethod(method) or is_foreign(method):
            state.decline("`init_continuous_batching` has been replaced")
            return method(*args, **kwargs)
        drop_idle_offloading(self)
        return init_manager(state, method.__func__, self, *args, **kwargs)

    names = ("_sample", "_beam_search", "_assisted_decoding")
    methods = {
        name: _decoding_method(user_class, name) for name in names if hasattr(user_class, name)
    }
    methods["init_continuous_batching"] = init_continuous_batching
    return {
        "__call__": __call__,
        "generate": with_deprecations(generate, user_class.generate),
        **methods,
        **restart_members(user_class),
    }


def reported_generate(generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the model's `generate`, and leave a report even if it reaches no decoding method."""
    with in_flight(model) as state:
        if state is None:
            return generate(*args, **kwargs)
        return _generate(state, generate, model, *args, **kwargs)


def _generate(state: PatchState, generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    state.latest.report = None
    if reason := changed_internals():
        state.decline(reason)
    elif kwargs.get("custom_generate"):
        state.decline(_OTHER_MODE)
    drop_idle_offloading(model)
    try:
        with staying_packed(model):
            output = generate(*args, **kwargs)
    except BaseException as error:
        if state.latest.report is None:
            state.latest.report = Report(False, f"generate() raised {type(error).__name__}")
        raise
    # Stock's own has then loaded a mode from the Hub.
    if state.latest.report is None and model in PATCH_STATES:
        state.decline(_OTHER_GENERATE if is_foreign(generate) else _OTHER_MODE)
    state.warn_if_slow()
    return output


def base_model_members(user_class: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward = _forward_in(kwargs)
        is_ours = forward is not None and forward.model.model is self
        if forward and is_ours and forward.accepts(args, kwargs, is_beneath_wrappers=True):
            return run_pass(forward, self, kwargs)
        return overridden(user_class, "__call__", self)(*args, **kwargs)

    return {"__call__": __call__}


def image_model_members(user_class: Any) -> dict[str, Any]:
    def _sample_codes(self: Any, *args: Any) -> Any:
        method = overridden(user_class, "_sample_codes", self)
        with in_flight(self) as state:
            return generate_codes(state, method, self, *args) if state else method(*args)

    return {"_sample_codes": _sample_codes}


def _is_stock_managers_pass(kwargs: dict[str, Any]) -> bool:
    home = type(kwargs.get("cache")).__module__
    return home.startswith("transformers.generation.continuous_batching")


def _forward_in(kwargs: dict[str, Any]) -> PaddedForward | None:
    cache = kwargs.get(CACHE_KEYWORD)
    return cache.forward if isinstance(cache, PagedCache) else None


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


def _decoding_method(user_class: Any, name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A model's own code may have a method of this name, for something else.
        if "generation_config" not in kwargs:
            return overridden(user_class, name, self)(*args, **kwargs)
        state = state_of(self)
        stock_method = getattr(user_class, name)  # generate() takes it from the class.
        if state is None or changed_internals():
            return stock_method(self, *args, **kwargs)
        if not inspect.isfunction(stock_method):
            state.decline(f"{user_class.__name__}.{name} has been replaced")
            return stock_method(self, *args, **kwargs)
        with staying_packed(self, kwargs.get("assistant_model")):
            return run_decoding(state, stock_method, self, *args, **kwargs)

    method.__name__ = name
    return overrides(user_class)(method)
