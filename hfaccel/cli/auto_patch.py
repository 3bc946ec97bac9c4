"""Patches every supported model of a process and counts its calls, for `hfaccel run`.

Nothing is imported before the program asks for it. The program may first set variables that are
read on import, such as HF_HOME and CUDA_VISIBLE_DEVICES.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from wrapt import register_post_import_hook

import hfaccel
from hfaccel.cli import print_error
from hfaccel.cli.tally import Tally, outcome_of

Method = Callable[..., Any]

# The methods that start generating: by module, a class and its methods' names.
_ENTRY_POINTS = {
    "transformers.generation.utils": ("GenerationMixin", ["generate"]),
    "transformers.generation.continuous_batching.continuous_api": (
        "ContinuousMixin",
        ["generate_batch", "init_continuous_batching"],
    ),
    "transformers.models.whisper.generation_whisper": ("WhisperGenerationMixin", ["generate"]),
    "hfaccel.models.llamagen.modeling": ("LlamaGenForImageGeneration", ["generate"]),
}
_METHOD_NAMES = {name for _, names in _ENTRY_POINTS.values() for name in names}
_AUTO_CONFIG_MODULE = "transformers.models.auto.configuration_auto"


class AutoPatch:
    """Patches each model when it first generates, however it was loaded, built or copied."""

    def __init__(self, options: dict[str, Any], tally: Tally) -> None:
        self.options = options
        self.tally = tally
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()  # Models, and patched classes.
        self._thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        """Install a copy in the process that unpickles this."""
        return _install_in_worker, (self.options, self.tally)

    def install(self) -> None:
        # A hook runs once: right after its module is imported, or now if it has been.
        for name in _ENTRY_POINTS:
            register_post_import_hook(self._wrap_entry_points, name)
        register_post_import_hook(_register_models_on_demand, _AUTO_CONFIG_MODULE)
        register_post_import_hook(self._wrap_plain_calls, "transformers.modeling_utils")
        register_post_import_hook(self._wrap_patch, "hfaccel.api")
        register_post_import_hook(self._wrap_unpatch, "hfaccel.api")
        self.tally.follow_forks()
        start = BaseProcess.start

        @functools.wraps(start)
        def start_with_hfaccel(process: Any) -> None:
            process.hfaccel = self  # A spawned process begins afresh, but unpickles its object.
            try:
                start(process)
            finally:
                del process.hfaccel

        BaseProcess.start = start_with_hfaccel  # type: ignore[method-assign, assignment]

    def _wrap_entry_points(self, module: Any) -> None:
        class_name, names = _ENTRY_POINTS[module.__name__]
        owner = getattr(module, class_name)
        for name in names:
            setattr(owner, name, self._patching(getattr(owner, name), name))

    def _wrap_plain_calls(self, modeling: Any) -> None:
        """Patch a model at its first plain call, with `forward`. Without it, time such calls."""
        stock = modeling.PreTrainedModel.__call__

        @functools.wraps(stock)
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_plain_call(model):
                return stock(model, *args, **kwargs)
            if self.options.get("forward") and self._patch_once(model):
                return type(model).__call__(model, *args, **kwargs)
            start = time.perf_counter()
            self._thread.is_in_call = True
            try:
                return stock(model, *args, **kwargs)
            finally:
                self._thread.is_in_call = False
                if "forward" not in self.options:
                    self.tally.add_plain_time(time.perf_counter() - start)

        modeling.PreTrainedModel.__call__ = call

    def _is_plain_call(self, model: Any) -> bool:
        """Whether this thread's call of the model is one that `forward=True` would take."""
        import torch

        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        from hfaccel.patches.call.serving import is_serving

        is_inside = getattr(self._thread, "is_in_call", False)
        return not (is_inside or is_serving()) and hasattr(model, "generate")

    def _counting_plain_calls(self, method: Method) -> Method:
        from hfaccel.patches.model.state import PATCH_STATES

        counted = self._counting(method)

        @functools.wraps(method)
        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            state = PATCH_STATES.get(model) if self._is_plain_call(model) else None
            return (counted if state and state.options.forward else method)(model, *args, **kwargs)

        return call

    def _wrap_patch(self, api: Any) -> None:
        """Count at the patched classes too, since their methods need not call stock's."""
        from hfaccel.inspection import USER_CLASS
        from hfaccel.patches.compat.wrappers import unwrap_model

        patch = api.patch

        @functools.wraps(patch)
        def patch_and_count(model: Any, **options: Any) -> Any:
            patched = patch(model, **options)
            inner = unwrap_model(model)
            self._met.add(inner)
            if USER_CLASS in vars(cls := type(inner)) and cls not in self._met:
                self._met.add(cls)
                for name in _METHOD_NAMES & vars(cls).keys():
                    setattr(cls, name, self._counting(getattr(cls, name)))
                cls.__call__ = self._counting_plain_calls(cls.__call__)
            return patched

        api.patch = patch_and_count

    def _wrap_unpatch(self, api: Any) -> None:
        from hfaccel.patches.compat.wrappers import unwrap_model

        unpatch = api.unpatch

        @functools.wraps(unpatch)
        def unpatch_for_good(model: Any) -> Any:
            unpatched = unpatch(model)
            self._met.add(unwrap_model(model))
            return unpatched

        api.unpatch = unpatch_for_good

    def _patching(self, stock: Method, name: str) -> Method:
        @functools.wraps(stock)
        def patch_then_call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            from hfaccel.patches.members import reported_generate

            is_overridden = getattr(type(model), name, None) is not method
            # If it is patched only now, this call has gone past the patched class's method.
            if self._patch_once(model) and name in vars(type(model)):
                if not is_overridden:
                    return getattr(type(model), name)(model, *args, **kwargs)
                if name == "generate":
                    return reported_generate(stock, model, *args, **kwargs)
            return stock(model, *args, **kwargs)

        method = self._counting(patch_then_call)
        return method

    def _counting(self, method: Method) -> Method:
        @functools.wraps(method)
        def call_then_count(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_in_call", False):  # Such as an assistant's drafts.
                return method(model, *args, **kwargs)
            self._thread.is_in_call = True
            try:
                output = method(model, *args, **kwargs)
            finally:
                self._thread.is_in_call = False
            if model in self._met:
                self.tally.add(outcome_of(hfaccel.report(model)))
            return output

        return call_then_count

    def _patch_once(self, model: Any) -> bool:
        """Patch a model that is new to us, and say if it was. The program's own choice stands."""
        from transformers import PreTrainedModel

        from hfaccel.patches.model.state import PATCH_STATES

        if not isinstance(model, PreTrainedModel) or model in self._met:
            return False
        is_new = model not in PATCH_STATES
        if is_new:
            try:
                hfaccel.patch(model, **self.options)
            except (ValueError, OSError) as error:  # The flags do not suit this model.
                print_error(error)  # Not through SystemExit, which a thread would swallow.
                self.tally.is_wanted = False
                raise SystemExit(1) from None
        self._met.add(model)
        return is_new and model in PATCH_STATES


def _install_in_worker(options: dict[str, Any], tally: Tally) -> None:
    AutoPatch(options, tally).install()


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
