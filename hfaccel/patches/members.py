"""The methods that a patched model overrides. This is where every call enters hfaccel."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hfaccel.executors.fused.families import wrapper_of
from hfaccel.guards import is_foreign
from hfaccel.patches.call.fused.restart import restart_members
from hfaccel.patches.call.fused.towers import feed_in_parts
from hfaccel.patches.call.serving import server_of
from hfaccel.patches.compat.versions import changed_internals, with_deprecations
from hfaccel.patches.model.in_flight import in_flight, state_of
from hfaccel.patches.model.module_copies import copy_path
from hfaccel.patches.model.overrides import overridden, overrides
from hfaccel.patches.model.report import joined, report_of_error
from hfaccel.patches.model.state import PATCH_STATES, PatchState
from hfaccel.patches.modes.batching.entry import init_manager
from hfaccel.patches.modes.decoding import run_decoding
from hfaccel.patches.modes.forward.entry import plain_call
from hfaccel.patches.modes.images import generate_codes
from hfaccel.patches.modes.windows import encoding_once, is_in_windows
from hfaccel.quantization.idle_offloading import drop_idle_offloading
from hfaccel.quantization.staying_packed import staying_packed

_PREPARE_FEATURES = "_prepare_multimodal_encoder_kwargs_for_generation"
_OTHER_MODE = "the decoding method is not one of transformers' built-in ones"
_OTHER_GENERATE = "`generate` has been replaced, and called none of transformers' decoding methods"


def model_members(user_class: Any) -> dict[str, Any]:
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

    def prepare_features(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Newer releases run the towers before any decoding method."""
        method = overridden(user_class, _PREPARE_FEATURES, self)
        state = state_of(self)
        is_fused = state and state.options.executor != "generic" and wrapper_of(self)
        if not (is_fused and inspect.ismethod(method)) or is_foreign(method):
            return method(*args, **kwargs)
        copy, base_copy = copy_path(self, self.model)
        feed_in_parts(self, base_copy)
        return method.__func__(copy, *args, **kwargs)

    names = ("_sample", "_beam_search", "_assisted_decoding")
    methods = {
        name: _decoding_method(user_class, name) for name in names if hasattr(user_class, name)
    }
    if hasattr(user_class, _PREPARE_FEATURES):
        prepare_features.__name__ = _PREPARE_FEATURES
        methods[_PREPARE_FEATURES] = overrides(user_class)(prepare_features)
    methods["init_continuous_batching"] = init_continuous_batching
    return {
        **base_model_members(user_class),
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
        with staying_packed(model), encoding_once(model, [*args, *kwargs.values()]):
            output = generate(*args, **kwargs)
    except BaseException as error:
        if state.latest.report is None:
            state.latest.report = report_of_error(error)
        raise
    # Stock's own has then loaded a mode from the Hub.
    if state.latest.report is None and model in PATCH_STATES:
        state.decline(_OTHER_GENERATE if is_foreign(generate) else _OTHER_MODE)
    state.warn_if_slow()
    return output


def base_model_members(user_class: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_call = overridden(user_class, "__call__", self)
        if server := server_of(kwargs):
            return server.forward_pass(self, stock_call, args, kwargs)
        if _is_stock_managers_pass(self, kwargs):  # It runs outside any generate().
            with in_flight(self), staying_packed(self):
                return stock_call(*args, **kwargs)
        return plain_call(self, stock_call, args, kwargs)

    return {"__call__": __call__}


def image_model_members(user_class: Any) -> dict[str, Any]:
    def _sample_codes(self: Any, *args: Any) -> Any:
        method = overridden(user_class, "_sample_codes", self)
        with in_flight(self) as state:
            return generate_codes(state, method, self, *args) if state else method(*args)

    return {"_sample_codes": _sample_codes}


def _is_stock_managers_pass(model: Any, kwargs: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or not state_of(model):
        return False
    home = type(kwargs.get("cache")).__module__
    return home.startswith("transformers.generation.continuous_batching")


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
        earlier = state.latest.report if is_in_windows(self) else None
        with staying_packed(self, kwargs.get("assistant_model")):
            output = run_decoding(state, stock_method, self, *args, **kwargs)
        if earlier and state.latest.report:
            state.latest.report = joined(earlier, state.latest.report)
        return output

    method.__name__ = name
    return overrides(user_class)(method)
