"""Removes the offloading that compressed-tensors sets up whenever it unpacks a model.

It wraps every layer's `forward` and parameters, even if they all stay on one device.
"""

import threading
from types import MethodType
from typing import Any

import torch
from torch import nn

from hfaccel.forks import free_in_child
from hfaccel.guards import home_of
from hfaccel.inspection import package_of

_LOCK = free_in_child(threading.Lock())


def drop_idle_offloading(model: nn.Module) -> None:
    """Give the modules their own forwards and parameters back, if no tensor has to move."""
    with _LOCK:
        if _is_offloaded(next((x for x in model.modules() if x._parameters), model)):
            _drop_if_idle(model)


def _drop_if_idle(model: nn.Module) -> None:
    modules: list[Any] = list(filter(_is_offloaded, model.modules()))
    caches = [module._parameters for module in modules]
    places = [place for x in caches for place in (x.onload_device, x.offload_device)]
    if "disk" in places or len(set(map(torch.device, places))) > 1:
        return
    # Someone else's forward may have been put around the library's.
    if any(home_of(x.forward) != "compressed_tensors.offload.module" for x in modules):
        return
    for module in modules:
        # The library's own removal deletes this, which another thread may be about to call.
        forward = module._original_forward_func
        module._parameters = module._parameters.offloaded_values
        module._buffers = module._buffers.offloaded_values
        if forward is type(module).forward:
            del module.forward
        else:
            module.forward = MethodType(forward, module)


def _is_offloaded(module: nn.Module) -> bool:
    return package_of(type(module._parameters)) == "compressed_tensors"
