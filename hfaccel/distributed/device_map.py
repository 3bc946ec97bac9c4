"""Where a module runs, and where its weights wait if accelerate has offloaded them."""

from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.errors import Unsupported
from hfaccel.inspection import accelerate_hooks, only_moves_tensors


def device_of(module: nn.Module) -> torch.device:
    """Return the device on which the module's first weight is used."""
    owner = next(x for x in module.modules() if x._parameters)
    weight = next(x for x in owner._parameters.values() if x is not None)
    if not weight.is_meta:
        return weight.device
    return _execution_device(_offload_hook(owner))


def resident_device(module: nn.Module, default: torch.device) -> torch.device:
    """Return the device that holds the module's own weight, or `default` if none does."""
    weight = module._parameters.get("weight")
    return default if weight is None or weight.is_meta else weight.device


def stays_on(module: nn.Module, device: torch.device) -> bool:
    """Whether accelerate's hooks, if the module has any, move nothing from or to the device."""
    return all(
        only_moves_tensors(hook) and not hook.offload and _execution_device(hook) == device
        for hook in accelerate_hooks(module)
    )


def stored_weight(module: Any) -> Tensor:
    weight = module.weight
    return _offload_hook(module).weights_map["weight"] if weight.is_meta else weight


def _execution_device(hook: Any) -> torch.device:
    return torch.empty(0, device=hook.execution_device).device


def _offload_hook(module: nn.Module) -> Any:
    for hook in accelerate_hooks(module):
        if only_moves_tensors(hook) and hook.offload:
            return hook
    raise Unsupported(f"a {type(module).__name__} module's weights are on the meta device")
