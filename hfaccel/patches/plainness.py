"""Whether skipping a module's own call would skip anything of the user's."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from hfaccel.patches.outcome import Unsupported

# generate() steps that hfaccel's loop and forward stand in for.
_REPLACED_METHODS = (
    "forward",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_sample",
)
_HARMLESS_WRAPPERS = ("accelerate/utils/operations.py", "torch/_dynamo/")


def alteration(module: nn.Module) -> str | None:
    """What has been added to the module's call, if anything."""
    if _has_hooks(module):
        return "a hook"
    own = module.__dict__.get("forward")
    if own is not None and getattr(own, "__func__", None) is not type(module).forward:
        return "a replaced forward"
    return None


def check_outer_call(model: nn.Module, stock: type, user_class: type) -> torch.dtype | None:
    """Check the model's own call. Returns the dtype that a wrapper autocasts it to."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Unsupported("a global module hook is registered")
    if _has_hooks(model):
        raise Unsupported("the model has a hook")
    for name in _REPLACED_METHODS:
        method = getattr(stock, name)
        own = method if name == "forward" else model.__dict__.get(name, method)
        if getattr(user_class, name) is not method or getattr(own, "__func__", own) is not method:
            raise Unsupported(f"the model has its own {name}")

    # accelerate's mixed precision and torch.compile both wrap the instance's forward.
    dtype, link = None, model.forward
    while (link := getattr(link, "__func__", link)) is not stock.forward:  # type: ignore[attr-defined]
        code = link if inspect.isfunction(link) else type(link).__call__
        file = getattr(getattr(code, "__code__", None), "co_filename", "").replace("\\", "/")
        if file.endswith("torch/amp/autocast_mode.py"):
            autocast = inspect.getclosurevars(link).nonlocals["autocast_instance"]
            dtype = autocast.fast_dtype if autocast._enabled else None
        elif not any(wrapper in file for wrapper in _HARMLESS_WRAPPERS):
            raise Unsupported("the model has a replaced forward")
        link = getattr(link, "__wrapped__", None)
    return dtype


def _has_hooks(module: nn.Module) -> bool:
    if module._forward_pre_hooks:
        return True
    return bool(module._forward_hooks) and not all(map(_is_inert, module._forward_hooks.values()))


def _is_inert(hook: Any) -> bool:
    """transformers' hooks that collect outputs on request, or prepare for a backward pass."""
    source = getattr(hook, "__module__", None) or ""
    if source == "transformers.utils.output_capturing":
        return True
    library = source.partition(".")[0] in ("transformers", "peft", "trl")
    return library and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
