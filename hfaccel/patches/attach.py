"""The public functions. Patching swaps the instance's class for a subclass, and no more."""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.cache.paged_cache import PagedCache
from hfaccel.patches.call import Attachment, run_decoding
from hfaccel.patches.families import family_of
from hfaccel.patches.outcome import Report, Unsupported
from hfaccel.patches.versions import CACHE_KEYWORD

Model = TypeVar("Model")

_ATTACHMENTS: weakref.WeakKeyDictionary[nn.Module, Attachment] = weakref.WeakKeyDictionary()
_OTHER_MODE = "the decoding method is not one of transformers' built-in ones"


def patch(model: Model, *, strict: bool = False) -> Model:
    """Make `model.generate()` fast, in place, and return `model`.

    What hfaccel cannot do exactly runs on stock transformers, with one warning per reason.
    With `strict`, it raises NotImplementedError instead.
    """
    inner = _unwrapped(model)
    try:
        family_of(inner)
    except Unsupported as unsupported:
        if strict:
            raise
        warnings.warn(f"hfaccel: {unsupported}; it stays on stock transformers", stacklevel=2)
        return model
    if "_hfaccel_user_class" not in dir(type(inner)):
        inner.__class__ = _patched_class(type(inner))
    _ATTACHMENTS.setdefault(inner, Attachment(inner._hfaccel_user_class, strict)).strict = strict
    return model


def unpatch(model: Model) -> Model:
    """Make `model` stock again, and return it."""
    inner = _unwrapped(model)
    _ATTACHMENTS.pop(inner, None)
    # If a library has put a class on top of ours, ours stays, but passes everything on.
    inner.__class__ = vars(type(inner)).get("_hfaccel_user_class", type(inner))
    return model


def report(model: object) -> Report:
    """Say how this thread's latest `model.generate()` ran."""
    inner = _unwrapped(model)
    if attachment := _ATTACHMENTS.get(inner):
        latest = getattr(attachment.latest, "report", None)
        return latest or Report(False, "no generate() call has run in this thread")
    try:
        family_of(inner)
    except Unsupported as unsupported:
        return Report(False, str(unsupported))
    return Report(False, "the model is not patched")


def release(model: object) -> None:
    """Give back the memory of the model's CUDA graphs. It stays patched."""
    if attachment := _ATTACHMENTS.get(_unwrapped(model)):
        attachment.graphs.clear()


def _unwrapped(model: object) -> Any:
    """The transformers model inside PEFT's, torch.compile's and DDP's wrappers."""
    inner: Any = model
    while isinstance(inner, nn.Module) and not isinstance(inner, PreTrainedModel):
        peft = sys.modules.get("peft")
        if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
            inner = inner.module
        elif peft and isinstance(inner, peft.PeftModel | peft.PeftMixedModel):
            inner = inner.base_model
        elif peft and isinstance(inner, peft.tuners.tuners_utils.BaseTuner):
            inner = inner.model
        else:
            inner = inner._modules.get("_orig_mod")
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(f"hfaccel needs a transformers model, not {type(model).__name__}")
    return inner


@functools.cache
def _patched_class(user_class: Any) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get(CACHE_KEYWORD)
        if type(cache) is not PagedCache or getattr(cache.runner, "model", None) is not self:
            return user_class.__call__(self, *args, **kwargs)
        del kwargs[CACHE_KEYWORD]
        logits = cache.runner.forward(cache, *args, **kwargs)
        return CausalLMOutputWithPast(logits=logits, **{CACHE_KEYWORD: cache})

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        """Copies and pickles are stock models, which load without hfaccel."""
        return object.__new__, (user_class,), self.__getstate__()

    @functools.wraps(user_class.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        attachment = _ATTACHMENTS.get(self)
        if attachment is None:
            return user_class.generate(self, *args, **kwargs)
        attachment.latest.report = None
        if kwargs.get("custom_generate") or kwargs.get("cache_implementation") == "paged":
            attachment.decline(_OTHER_MODE)
        output = user_class.generate(self, *args, **kwargs)
        if attachment.latest.report is None:  # A mode that transformers loads from the Hub.
            attachment.decline(_OTHER_MODE)
        return output

    # transformers saves the class's name, and takes a foreign module for custom code.
    members = {
        "__module__": user_class.__module__,
        "__qualname__": user_class.__qualname__,
        "__doc__": user_class.__doc__,
        "__call__": __call__,
        "__reduce_ex__": __reduce_ex__,
        "_hfaccel_user_class": user_class,
        "generate": generate,
    }
    for name in ("_sample", "_beam_search", "_assisted_decoding"):
        members[name] = _decoding_method(getattr(user_class, name))
    return type(user_class)(user_class.__name__, (user_class,), members)


def _decoding_method(stock_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock_method)  # generate() reads the signature.
    def method(
        self: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        arguments = (self, input_ids, logits_processor, stopping_criteria, generation_config)
        if attachment := _ATTACHMENTS.get(self):
            return run_decoding(attachment, stock_method, *arguments, kwargs)
        return stock_method(*arguments, **kwargs)

    return method
