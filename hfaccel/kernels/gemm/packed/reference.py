"""Products with packed weights in PyTorch, rounded where their own libraries round."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.eight_bit import FP8, FP8_MAX
from hfaccel.kernels.gemm.packed.weight import InputRounding, PackedWeight

INT8_HALF_RANGE = 127.5


def packed_reference(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if weight.activations:
        x = round_activations_reference(x, weight)
    matrix = weight.format.dequantize_reference(weight).to(x.dtype)
    return F.linear(x, matrix, None if bias is None else bias.to(x.dtype))


def round_activations_reference(x: Tensor, weight: PackedWeight | InputRounding) -> Tensor:
    codes, scales = quantize_activations_reference(x, weight)
    return (codes.to(scales.dtype) * scales).flatten(1).to(x.dtype)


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
