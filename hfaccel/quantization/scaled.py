"""FP8 and int8 with a scale per output channel, as torchao's tensors.

transformers saves, loads and runs those without hfaccel.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TorchAoConfig

from hfaccel.kernels.eight_bit import FP8, FP8_MAX
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from hfaccel.kernels.operands import AllReduce
from hfaccel.kernels.runtime import ceil_div
from hfaccel.quantization.formats.stored import FLOATS, Stored

FORMATS = ("fp8", "int8")
_CLASSES = {  # With the types of their codes.
    "Float8Tensor": (FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    "Int8Tensor": (torch.int8,),
}


def scaled_tensor(weight: Tensor, name: str, largest_across: AllReduce | None = None) -> Tensor:
    """Quantise a matrix or a stack of them. A shard's rows may go on in other ranks."""
    from torchao.quantization import Float8Tensor, Int8Tensor

    low, high = weight.aminmax(dim=-1, keepdim=True)
    largest = torch.maximum(-low, high).float()
    if largest_across:
        largest_across(largest)
    scales = torch.where(largest > 0, largest / (FP8_MAX if name == "fp8" else 127), 1)
    codes = torch.empty(weight.shape, dtype=FP8 if name == "fp8" else torch.int8, device=low.device)
    # A few rows at a time, since the quotient is fp32.
    pieces = (x.flatten(0, -2).split(1024) for x in (weight, scales, codes))
    for rows, scale, target in zip(*pieces, strict=True):
        target.copy_(rows / scale if name == "fp8" else (rows / scale).round_())
    block = [1] * (weight.ndim - 1) + [weight.shape[-1]]
    if name == "fp8":
        return Float8Tensor(codes, scales, block, dtype=weight.dtype)
    zeros = torch.zeros_like(scales, dtype=torch.int8)
    return Int8Tensor(codes, scales, block, weight.dtype, zero_point=zeros)


def scaled_config(name: str, skipped: list[str]) -> Any:
    from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig

    kind = Float8WeightOnlyConfig() if name == "fp8" else Int8WeightOnlyConfig(version=2)
    return TorchAoConfig(kind, modules_to_not_convert=skipped)


def is_torchao(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def stored_by_torchao(module: Any) -> list[Stored]:
    """List the tensors inside a linear layer's weight, if that is of `scaled_tensor`'s classes."""
    weight: Any = module._parameters.get("weight") if type(module._parameters) is dict else None
    if not (is_torchao(weight) and type(weight).__name__ in _CLASSES):
        return []
    if type(module) is not nn.Linear:
        return []
    shape = (module.out_features, module.in_features)
    blocks = math.prod(map(ceil_div, shape, weight.block_size))
    return [
        Stored("_weight_qdata", weight.qdata, shape, _CLASSES[type(weight).__name__]),
        Stored("_weight_scale", weight.scale, blocks, FLOATS),
    ]


def read_channel_scaled(tensor: Any) -> ChannelScaledWeight | None:
    """Return the codes and scales of a torchao tensor, if it is of `scaled_tensor`'s kind.

    An int8 tensor's zero points do not count: torchao's own GEMM ignores them.
    """
    if not is_torchao(tensor) or type(tensor).__name__ not in _CLASSES:
        return None
    codes = tensor.qdata
    scales = tensor.scale
    if tensor.act_quant_kwargs is not None or getattr(tensor, "act_pre_scale", None) is not None:
        return None
    if scales.shape != (*codes.shape[:-1], 1) or scales.dtype != torch.float32:
        return None
    if codes.dtype not in (FP8, torch.int8) or not (
        codes.is_contiguous() and scales.is_contiguous()
    ):
        return None
    return ChannelScaledWeight(codes.view(torch.uint8) if codes.dtype == FP8 else codes, scales)
