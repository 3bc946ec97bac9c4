"""What stands between `model(...)` and transformers' own forward.

Wrappers that are known to add only autocast, or what hfaccel does itself, are skipped. Any other
wrapper or hook is really called, and hfaccel takes over beneath it, at the base model.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from hfaccel.distributed.device_map import device_of
from hfaccel.equivalents import is_liger_forward
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.families import family_of, wrapper_of
from hfaccel.guards import is_foreign
from hfaccel.inspection import (
    USER_CLASS,
    accelerate_hooks,
    has_global_hooks,
    has_hooks,
    instance_forward,
    only_moves_tensors,
)

_TRANSPARENT_FILES = (
    "accelerate/utils/operations.py",
    "torch/_dynamo/",
    "transformers/distributed/pipeline_parallel.py",
)


class OuterCall(NamedTuple):
    skipped: bool  # The model's own call adds nothing that hfaccel does not do itself.
    autocast: torch.dtype | None = None  # What a skipped wrapper would have switched on.


def autocast_on(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def is_transformed() -> bool:
    """Whether something records or differentiates this thread's operations, and must see them."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def check_global_hooks() -> None:
    if has_global_hooks():
        raise Unsupported("a global module hook is registered")


def read_outer_call(model: Any) -> OuterCall:
    outer = _read_outer_call(model)
    if wrapper_of(model) and not outer.skipped:
        raise Unsupported("the model has a hook, or a wrapper around its forward")
    return outer


def _read_outer_call(model: Any) -> OuterCall:
    check_global_hooks()
    _, stock = family_of(model)
    is_replaced = is_foreign(stock.forward) and not is_liger_forward(stock, stock.forward)
    if type(model).forward is not stock.forward or is_replaced:
        raise Unsupported("the model's class has its own forward")
    if hasattr(model, USER_CLASS) and not (wrapper_of(model) or hasattr(model.model, USER_CLASS)):
        raise Unsupported("the base model was exchanged after patching; patch again")
    if not all(map(only_moves_tensors, accelerate_hooks(model))):
        raise Unsupported("an accelerate hook moves the whole model when it is called")
    if has_hooks(model):
        return OuterCall(skipped=False)

    dtype = None
    link = instance_forward(model) or stock.forward
    while (link := getattr(link, "__func__", link)) is not stock.forward:
        if is_liger_forward(stock, link):
            break
        code = getattr(link if inspect.isfunction(link) else type(link).__call__, "__code__", None)
        file, name = (code.co_filename.replace("\\", "/"), code.co_name) if code else ("", "")
        if file.endswith("trl/trainer/utils.py") and name == "_fused_forward":
            link = inspect.getclosurevars(link).nonlocals.get("original_forward")
            continue
        if file.endswith("torch/amp/autocast_mode.py"):
            autocast = inspect.getclosurevars(link).nonlocals["autocast_instance"]
            if not autocast._enabled or autocast.device != device_of(model).type:
                return OuterCall(skipped=False)
            dtype = autocast.fast_dtype
        elif not any(known in file for known in _TRANSPARENT_FILES):
            return OuterCall(skipped=False)
        link = getattr(link, "__wrapped__", None)
    return OuterCall(True, dtype)
