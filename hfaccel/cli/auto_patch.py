"""Patches every supported model of a process, for `hfaccel run`.

Nothing is imported before the script asks for it. The script may first set variables that are
read on import, such as HF_HOME and CUDA_VISIBLE_DEVICES.
"""

import functools
import multiprocessing
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import hfaccel


@functools.cache
def patch_models_as_they_generate() -> None:
    """Patch each model at its first `generate()`, however it was loaded, built or copied."""
    hooks: dict[str, Callable[[Any], None]] = {
        "transformers.generation.utils": _patch_text_models,
        "transformers.models.auto.configuration_auto": _register_models_on_demand,
        "hfaccel.models.llamagen.modeling": _patch_image_models,
    }
    for name in hooks.keys() & sys.modules.keys():
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(hooks))
    # A spawned process starts afresh, but unpickles a copy of this dict.
    vars(multiprocessing.current_process())["_config"]["hfaccel"] = _Inherited()


class _Inherited:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return patch_models_as_they_generate, ()


class _AfterImport:
    """Calls each hook on its module, once that has been imported."""

    def __init__(self, hooks: dict[str, Callable[[Any], None]]) -> None:
        self.hooks = hooks

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self.hooks else None
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.hooks[name](module))
        return spec


def _register_models_on_demand(module: Any) -> None:
    def registering(function: Any) -> Any:
        @functools.wraps(function)
        def register_then_call(*args: Any, **kwargs: Any) -> Any:
            register()
            return function(*args, **kwargs)

        return classmethod(register_then_call)

    register = functools.cache(lambda: hfaccel.register_models())
    for name in ("from_pretrained", "for_model"):
        setattr(module.AutoConfig, name, registering(getattr(module.AutoConfig, name).__func__))


def _patch_text_models(module: Any) -> None:
    stock = module.GenerationMixin.generate

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        from hfaccel.patches.subclasses import reported_generate

        if _patch_once(self):  # This call has already gone past the patched class's `generate`.
            return reported_generate(stock, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    module.GenerationMixin.generate = generate


def _patch_image_models(module: Any) -> None:
    stock = module.LlamaGenForImageGeneration.generate

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        _patch_once(self)
        return stock(self, *args, **kwargs)

    module.LlamaGenForImageGeneration.generate = generate


_MET: weakref.WeakSet[Any] = weakref.WeakSet()


def _patch_once(model: Any) -> bool:
    """Patch a model that is new to us, and say if it was. The script's own choice stands."""
    from transformers import PreTrainedModel

    from hfaccel.patches.state import PATCH_STATES

    if not isinstance(model, PreTrainedModel) or model in _MET:
        return False
    _MET.add(model)
    return model not in PATCH_STATES and hfaccel.patch(model) in PATCH_STATES
