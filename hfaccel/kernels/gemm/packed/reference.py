"""Products with packed weights in PyTorch, rounded where their own libraries round."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.eight_bit import FP8, FP8_MAX
from hfaccel.kernels.gemm.packed.weight import FP4_SIZES, InputRounding, PackedWeight

INT8_HALF_RANGE = 127.5


def packed_reference(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if weight.activations:
        x = round_activations_reference(x, weight)
    matrix = weight.format.dequantize_reference(weight).to(x.dtype)
    return F.linear(x, matrix, None if bias is None else bias.to(x.dtype))


def round_activations_reference(x: Tensor, weight: PackedWeight | InputRounding) -> Tensor:
    assert weight.activations
    if weight.activations.kind == "fp4":
        return _round_to_nvfp4(x, weight.activations.group_size, weight.input_scale)
    codes, scales = quantize_activations_reference(x, weight)
    return (codes.to(scales.dtype) * scales).flatten(1).to(x.dtype)


def _round_to_nvfp4(x: Tensor, group_size: int, divisor: Any) -> Tensor:
    groups = x.unflatten(1, (-1, group_size))
    scales = divisor.view(1) * (groups.abs().amax(2, keepdim=True) / x.new_full((), FP4_SIZES[-1]))
    scales = scales.clamp(max=FP8_MAX).to(FP8).to(scales.dtype)
    scales = scales.masked_fill(scales == 0, torch.finfo(FP8).eps) / divisor.view(1)
    quotients = (groups / scales).clamp(-FP4_SIZES[-1], FP4_SIZES[-1])
    sizes = quotients.abs()
    spacings = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0)).to(scales.dtype)
    return ((quotients / spacings).round() * spacings * scales).flatten(1).to(x.dtype)


def quantize_activations_reference(
    x: Tensor, weight: PackedWeight | InputRounding
) -> tuple[Tensor, Tensor]:
    """Quantize the weight's input. Returns [tokens, groups, group size] codes, and their scales."""
    assert weight.activations
    kind, group_size, rounds = weight.activations
    groups = (x if rounds else x.float()).unflatten(1, (-1, group_size or x.shape[1]))
    scales = weight.input_scale
    if scales is None:
        # A card multiplies by the reciprocal of a Python number, which rounds differently.
        largest = groups.new_full((), FP8_MAX if kind == "fp8" else INT8_HALF_RANGE)
        scales = groups.abs().amax(2, keepdim=True) / largest
        scales = scales.masked_fill(scales == 0, torch.finfo(scales.dtype).eps)
    if kind == "fp8":
        return (groups / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales
    return (groups / scales).clamp(-128, 127).round().to(torch.int8), scales
