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
    return torch.empty(0, device=_offload_hook(owner).execution_device).device


def stored_weight(module: Any) -> Tensor:
    weight = module.weight
    return _offload_hook(module).weights_map["weight"] if weight.is_meta else weight


def _offload_hook(module: nn.Module) -> Any:
    for hook in accelerate_hooks(module):
        if only_moves_tensors(hook) and hook.offload:
            return hook
    raise Unsupported(f"a {type(module).__name__} module's weights are on the meta device")
