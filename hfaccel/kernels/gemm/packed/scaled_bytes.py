"""FP8 or int8 codes in a plain matrix, with a scale for the tensor, each output or each block.

Several libraries store this. The tensors are the codes, as in `eight_bit`, and [blocks, groups]
scales.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.eight_bit import FP8, dequantize_8bit_reference
from hfaccel.kernels.gemm.packed.codes import fp8_bits, group_of, load_run, scaled, signed_bytes
from hfaccel.kernels.gemm.packed.ptx import pair_of
from hfaccel.kernels.gemm.packed.weight import (
    ActivationScheme,
    PackedFormat,
    PackedWeight,
    Packing,
    spread_reference,
)
from hfaccel.kernels.runtime import ceil_div, jit, tl

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def scaled_bytes(
    codes: Tensor,
    scales: Tensor,
    block: tuple[int, int],
    activations: ActivationScheme | None = None,
    input_scale: Tensor | None = None,
) -> PackedWeight | None:
    """Describe such a weight, if the tensors fit. `block` is its outputs and inputs; 0 for all."""
    if codes.ndim != 2 or codes.dtype not in (FP8, torch.uint8, torch.int8):
        return None
    out_features, in_features = codes.shape
    shape = [ceil_div(size, step or size) for size, step in zip(codes.shape, block, strict=True)]
    is_one = scales.numel() == 1 and shape == [1, 1]
    if scales.dtype not in SCALE_DTYPES or not (is_one or list(scales.shape) == shape):
        return None
    kind = "int8" if codes.dtype == torch.int8 else "fp8"
    if activations and (activations.kind != kind or in_features % (activations.group_size or 1)):
        return None
    tensors = (codes.view(torch.uint8) if codes.dtype == FP8 else codes, scales.view(shape))
    packing = Packing(8, block[1], block[0], kind)
    return PackedWeight(
        FORMAT, packing, (out_features, in_features), tensors, activations, input_scale
    )


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    codes, scales = weight.tensors
    return dequantize_8bit_reference(codes).to(scales.dtype) * spread_reference(scales, weight)


@jit()
def load_scales(
    tensors: tl.tuple, n: tl.tensor, k: tl.tensor, K: tl.constexpr, PACKING: tl.constexpr
) -> tl.tensor:
    """Load from a [blocks, groups] matrix of scales."""
    index = group_of(n, PACKING.block_size)
    if PACKING.group_size != 0:
        groups: tl.constexpr = (K + PACKING.group_size - 1) // PACKING.group_size
        index = index * groups + group_of(k, PACKING.group_size)
    return tl.load(tensors[1] + index)


@jit()
def _load_output_scales(tensors: tl.tuple, n: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    return load_scales(tensors, n, 0, 0, PACKING).to(tl.float32)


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
    loaded = ()
    for row in tl.static_range(ROWS):
        words = load_run(tensors[0], n + row, k, K, 8)
        if PACKING.group_size != 0:
            words += (load_scales(tensors, n + row, k, K, PACKING),)
        loaded += (words,)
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
    if PACKING.kind == "int8":
        pairs = signed_bytes(loaded[ROW], PART, DTYPE)
    else:
        factor: tl.constexpr = 0x5C005C00 if tl.float16 == DTYPE else 0x7B807B80
        pairs = scaled(fp8_bits(loaded[ROW], PART, 0, DTYPE), factor, DTYPE)
    if PACKING.group_size != 0:
        pairs = scaled(pairs, pair_of(loaded[ROW][8], DTYPE), DTYPE)
    return pairs


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack, _load_output_scales)
