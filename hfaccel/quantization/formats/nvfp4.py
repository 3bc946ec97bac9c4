"""NVFP4, as compressed-tensors stores it: e2m1 codes and an FP8 scale for each 16.

The tensors are [outputs, inputs / 2] codes, with a byte's low nibble first, [outputs, groups]
scales, and one number that divides them all. A code times its group's scale is exact in half
precision, so to the kernels this is a weight with one group, whose scale is that last number's.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.eight_bit import FP8, dequantize_8bit, dequantize_8bit_reference
from hfaccel.kernels.gemm.packed.codes import fp4_values, load_run, scaled
from hfaccel.kernels.gemm.packed.ptx import pair_of
from hfaccel.kernels.gemm.packed.weight import (
    ActivationScheme,
    PackedFormat,
    PackedWeight,
    Packing,
    unpack_fp4_reference,
)
from hfaccel.kernels.runtime import jit, tl

GROUP_SIZE = 16


def weight_of(
    codes: Tensor,
    scales: Tensor,
    divisor: Tensor,
    activations: ActivationScheme | None = None,
    input_scale: Tensor | None = None,
) -> PackedWeight | None:
    """Describe such a weight, if the tensors fit."""
    if (codes.dtype, scales.dtype, codes.ndim, divisor.numel()) != (torch.uint8, FP8, 2, 1):
        return None
    shape = (len(codes), 2 * codes.shape[1])
    if scales.shape != (shape[0], shape[1] / GROUP_SIZE):
        return None
    tensors = (codes, scales.view(torch.uint8), divisor)
    return PackedWeight(FORMAT, Packing(4, 0, 0), shape, tensors, activations, input_scale)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    codes, scales, divisor = weight.tensors
    groups = unpack_fp4_reference(codes).unflatten(1, (-1, GROUP_SIZE))
    return (groups * (dequantize_8bit_reference(scales) / divisor)[..., None]).flatten(1)


@jit()
def _load(
    tensors: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    scale_pairs = tensors[1].to(tl.pointer_type(tl.uint16))  # A run has two groups.
    loaded = ()
    for row in tl.static_range(ROWS):
        scales = tl.load(scale_pairs + (n + row) * (K // 32) + (k >> 5))
        loaded += ((load_run(tensors[0], n + row, k, K, 4), scales),)
    return loaded


@jit()
def _unpack(
    loaded: tl.tuple,
    tensors: tl.tuple,
    n: tl.tensor,
    N: tl.tensor,
    ROW: tl.constexpr,
    PART: tl.constexpr,
    PACKING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    scale = dequantize_8bit((loaded[ROW][1] >> (PART // 2 * 8)).to(tl.uint8), tl.float32)
    return scaled(fp4_values(loaded[ROW][0][PART], DTYPE), pair_of(scale, DTYPE), DTYPE)


@jit()
def _load_output_scales(tensors: tl.tuple, n: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return 1.0 / tl.load(tensors[2] + n * 0).to(tl.float32)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack, _load_output_scales)
