"""The public functions. Patching swaps instances' classes for subclasses, and no more."""

import sys
import warnings
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hfaccel.patches.call import ATTACHMENTS, Attachment
from hfaccel.patches.families import family_of
from hfaccel.patches.outcome import Report, Unsupported
from hfaccel.patches.subclasses import (
    base_model_members,
    image_model_members,
    model_members,
    restore_class,
    swap_class,
)

Model = TypeVar("Model")


def patch(model: Model, *, strict: bool = False) -> Model:
    """Make `model.generate()` fast, in place, and return `model`.

    What hfaccel cannot do exactly runs on stock transformers, with one warning per reason.
    With `strict`, it raises NotImplementedError instead.
    """
    inner = _unwrapped(model)
    try:
        family, _ = family_of(inner)
    except Unsupported as unsupported:
        if strict:
            raise
        warnings.warn(f"hfaccel: {unsupported}; it stays on stock transformers", stacklevel=2)
        return model
    if family.task == "ForImageGeneration":
        user_class = swap_class(inner, image_model_members)
    else:
        user_class = swap_class(inner, model_members)
        swap_class(inner.model, base_model_members)
    ATTACHMENTS.setdefault(inner, Attachment(user_class, strict)).strict = strict
    return model


def unpatch(model: Model) -> Model:
    """Make `model` stock again, and return it."""
    inner = _unwrapped(model)
    ATTACHMENTS.pop(inner, None)
    restore_class(inner)
    restore_class(inner.base_model)
    return model


def report(model: object) -> Report:
    """Say how this thread's latest `model.generate()` ran."""
    inner = _unwrapped(model)
    if attachment := ATTACHMENTS.get(inner):
        latest = getattr(attachment.latest, "report", None)
        return latest or Report(False, "no generate() call has run in this thread")
    try:
        family_of(inner)
    except Unsupported as unsupported:
        return Report(False, str(unsupported))
    return Report(False, "the model is not patched")


def release(model: object) -> None:
    """Give back the memory of the model's CUDA graphs. It stays patched."""
    if attachment := ATTACHMENTS.get(_unwrapped(model)):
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
