"""The objects that other libraries put around a model."""

import sys
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from hfaccel.errors import Unsupported

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_HOLD_A_MODULE = ("FullyShardedDataParallel", "DeepSpeedEngine", "InferenceEngine")


def unwrap_model(model: object) -> Any:
    """Return the model inside a pipeline, PEFT, torch.compile, DDP, FSDP and DeepSpeed."""
    pipelines = sys.modules.get("transformers.pipelines.base")  # Importing it takes seconds.
    inner: Any = model
    if pipelines and isinstance(inner, pipelines.Pipeline):
        inner = inner.model
    while isinstance(inner, nn.Module) and not isinstance(inner, PreTrainedModel):
        peft = sys.modules.get("peft")
        if type(inner).__name__ in _HOLD_A_MODULE or isinstance(inner, _DATA_PARALLEL):
            inner = inner.module
        elif peft and isinstance(inner, peft.PeftModel | peft.PeftMixedModel):
            inner = inner.base_model
        elif peft and isinstance(inner, peft.tuners.tuners_utils.BaseTuner):
            inner = inner.model
        else:
            inner = inner._modules.get("_orig_mod")
    if not isinstance(inner, PreTrainedModel):
        raise TypeError(
            f"hfaccel needs a transformers model or pipeline, not {type(model).__name__}"
        )
    return inner


def check_resident(model: Any) -> None:
    """Decline FSDP and ZeRO-3, which gather a module's weights only around its own call."""
    if dist.is_available() and dist.is_initialized():
        if any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules()):
            raise Unsupported("FSDP gathers the weights on demand")
        if hasattr(next(model.parameters()), "ds_id"):
            raise Unsupported("ZeRO-3 gathers the weights on demand")
