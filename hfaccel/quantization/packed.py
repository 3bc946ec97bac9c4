"""Finds the format of a linear layer that another library has quantised."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.guards import home_of
from hfaccel.inspection import instance_forward
from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedWeight
from hfaccel.quantization.formats import awq, bnb, compressed, finegrained_fp8, gptq

# By package and class.
_READERS: dict[tuple[str, str], Callable[[Any], PackedWeight | None]] = {
    ("bitsandbytes", "Linear4bit"): bnb.read,
    ("transformers", "FP8Linear"): finegrained_fp8.read,
    **{("gptqmodel", name): gptq.read for name in gptq.CLASSES},
    **{("gptqmodel", name): awq.read for name in awq.CLASSES},
}


def read_packed(module: Any) -> PackedWeight | None:
    """Return the layer's weight, if its `forward` is its library's and the kernels can read it."""
    cls, own_forward = type(module), instance_forward(module)
    package = cls.__module__.partition(".")[0]
    read: Callable[[Any], PackedWeight | None] | None
    if cls is nn.Linear:
        read = compressed.read if compressed.is_quantized_forward(own_forward) else None
    elif own_forward is None and home_of(cls.forward).startswith(f"{package}."):
        read = _READERS.get((package, cls.__name__))
    else:
        read = None
    held = (x for kind in (module._parameters, module._buffers) for x in kind.values())
    if read is None or not all(x is None or _is_in_memory(x) for x in held):
        return None
    weight, bias = read(module), module.bias
    if weight is None or not weight.is_readable:
        return None
    if bias is not None and (bias.shape, bias.device) != (weight.shape[:1], weight.device):
        return None
    return weight if bias is None or bias.is_contiguous() else None


def _is_in_memory(tensor: Tensor) -> bool:
    """Whether it is neither offloaded nor a wrapper, such as a shard."""
    return not tensor.is_meta and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def prefers_own_forward(module: nn.Module, weight: PackedWeight, dtype: torch.dtype) -> bool:
    """Whether no kernel multiplies in `dtype` there, and the layer runs without being unpacked."""
    has_kernel = runtime.triton_runs_on(weight.device) and (weight.dtype or dtype) in HALF_DTYPES
    return not has_kernel and type(module) is not nn.Linear
