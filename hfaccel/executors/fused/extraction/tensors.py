"""Checks that a kernel can read a tensor in place."""

from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.distributed.device_map import stored_weight
from hfaccel.errors import OFFLOADED, Unsupported
from hfaccel.executors.fused.extraction.context import Context
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from hfaccel.quantization.dtensor import local
from hfaccel.quantization.scaled import read_channel_scaled

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN = (nn.Parameter, Tensor)


def parameter(module: nn.Module, name: str) -> Any:
    """Look up a parameter, several times as fast as `getattr`, which adds up at every call."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)


def extract_matrix(context: Context, weight: Tensor) -> Tensor | ChannelScaledWeight | None:
    """Return a weight matrix as kernels take it, or None if none can read it in place."""
    weight = local(weight)
    if weight.device != context.device or weight.layout != torch.strided:
        return None
    if type(weight) in _PLAIN:
        return context.record(_check_dtype(context, weight)) if weight.is_contiguous() else None
    if scaled := read_channel_scaled(weight):
        context.record(scaled.codes)
        context.record(scaled.scales)
    return scaled


def extract_small_weight(context: Context, module: Any, any_dtype: bool = False) -> Tensor:
    """Return a norm's or an adapter's weight, copied for the call if it lies elsewhere."""
    weight = parameter(module, "weight")
    if weight.device != context.device:
        weight = stored_weight(module).to(context.device)
        context.weights_are_known = False
        context.prevent_graphs(OFFLOADED)
    return extract_tensor(context, weight, any_dtype)


def extract_small_tensor(context: Context, tensor: Tensor) -> Tensor:
    """Return a parameter or buffer that kernels read in any precision, such as a head's decay."""
    return extract_tensor(context, local(tensor), any_dtype=True)


def extract_tensor(context: Context, tensor: Tensor, any_dtype: bool = False) -> Tensor:
    if type(tensor) not in _PLAIN:
        raise Unsupported(f"a weight is a {type(tensor).__name__}")
    if tensor.device != context.device:
        raise Unsupported("one module's weights are on several devices")
    if not tensor.is_contiguous():
        raise Unsupported("a weight is not contiguous")
    if not (any_dtype and tensor.dtype in DTYPES):
        _check_dtype(context, tensor)
    return context.record(tensor)


def _check_dtype(context: Context, tensor: Tensor) -> Tensor:
    if tensor.dtype != context.dtype:
        raise Unsupported(f"the weights mix {context.dtype} and {tensor.dtype}")
    return tensor
