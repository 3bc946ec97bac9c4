"""The subclasses that a patched model and its base model become. They hold no state."""

import functools
from collections.abc import Callable
from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast, MoeModelOutputWithPast

from hfaccel.inspection import USER_CLASS, unpatched
from hfaccel.patches.call import forward_beneath_wrappers, run_decoding
from hfaccel.patches.compat.versions import CACHE_KEYWORD, changed_internals
from hfaccel.patches.images import sample_codes
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.state import PATCH_STATES

_OTHER_MODE = "the decoding method is not one of transformers' built-in ones"


def swap_class(module: Any, members_for: Callable[[Any], dict[str, Any]]) -> type:
    """Returns the class that the module had before any patch."""
    if not hasattr(type(module), USER_CLASS):
        module.__class__ = _subclass(module.__class__, members_for)
    return getattr(module, USER_CLASS)


def restore_class(module: Any) -> None:
    """If a library has put a class on top of ours, ours stays, but passes everything on."""
    module.__class__ = unpatched(type(module))


def model_members(user_class: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        runner = _runner_in(kwargs)
        if runner is None or runner.model is not self or not runner.outer.skipped:
            return user_class.__call__(self, *args, **kwargs)
        cache = kwargs.pop(CACHE_KEYWORD)
        logits = runner.forward(cache, *args, **kwargs)
        return CausalLMOutputWithPast(logits=logits, **{CACHE_KEYWORD: cache})

    @functools.wraps(user_class.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return reported_generate(user_class.generate, self, *args, **kwargs)

    names = ("_sample", "_beam_search", "_assisted_decoding")
    methods = {
        name: _decoding_method(user_class, name) for name in names if hasattr(user_class, name)
    }
    return {"__call__": __call__, "generate": generate, **methods}


def reported_generate(generate: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`generate`, with a report even if it reaches none of the decoding methods above."""
    state = PATCH_STATES.get(model)
    if state is None:
        return generate(model, *args, **kwargs)
    state.latest.report = None
    if reason := changed_internals():
        state.decline(reason)
    elif kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged":
        state.decline(_OTHER_MODE)
    output = generate(model, *args, **kwargs)
    if state.latest.report is None:  # A mode that transformers loads from the Hub.
        state.decline(_OTHER_MODE)
    return output


def base_model_members(user_class: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        runner = _runner_in(kwargs)
        ours = runner is not None and runner.model.model is self
        if ours and (hidden := forward_beneath_wrappers(runner, args, kwargs)) is not None:
            cache = {CACHE_KEYWORD: kwargs[CACHE_KEYWORD]}
            # It has every field that any family's outer forward reads.
            return MoeModelOutputWithPast(last_hidden_state=hidden, **cache)
        return user_class.__call__(self, *args, **kwargs)

    return {"__call__": __call__}


def image_model_members(user_class: Any) -> dict[str, Any]:
    def _sample_codes(self: Any, *args: Any) -> Any:
        if state := PATCH_STATES.get(self):
            return sample_codes(state, user_class._sample_codes, self, *args)
        return user_class._sample_codes(self, *args)

    return {"_sample_codes": _sample_codes}


def _runner_in(kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get(CACHE_KEYWORD)
    return cache.runner if isinstance(cache, PagedCache) else None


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
    return type(user_class)(user_class.__name__, (user_class,), members)


def _decoding_method(user_class: Any, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(user_class, name))  # generate() reads the signature.
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        state, stock_method = PATCH_STATES.get(self), getattr(user_class, name)
        if state is None or changed_internals():
            return stock_method(self, *args, **kwargs)
        return run_decoding(state, stock_method, self, *args, **kwargs)

    return method
