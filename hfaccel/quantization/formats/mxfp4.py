"""MXFP4, as gpt-oss's checkpoints store their experts: e2m1 codes and a power of two for each 32.

The tensors are [outputs, groups, 16] codes, with a byte's low nibble first, and [outputs, groups]
exponents. Gate's and up's rows alternate, so each is an "interleaved" view of every second row.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.gemm.packed.codes import load_run, scaled
from hfaccel.kernels.gemm.packed.ptx import mask_and_set, pair_of, permute
from hfaccel.kernels.gemm.packed.weight import (
    PackedFormat,
    PackedStack,
    PackedWeight,
    Packing,
    unpack_reference,
)
from hfaccel.kernels.runtime import jit, tl

GROUP_SIZE = 32
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's highest bit is its sign.
_BIAS = 127


def stack_of(blocks: Tensor, exponents: Tensor, first_row: int | None = None) -> PackedStack:
    """Describe experts' matrices, or every second row of them from `first_row` on."""
    if first_row is not None:
        blocks, exponents = blocks[:, first_row::2], exponents[:, first_row::2]
    packing = Packing(4, GROUP_SIZE, kind="" if first_row is None else "interleaved")
    shape = (blocks.shape[1], blocks.shape[2] * GROUP_SIZE)
    return PackedStack(PackedWeight(FORMAT, packing, shape, (blocks, exponents)))


def encode(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [outputs, inputs] to the nearest codes. What came from MXFP4 keeps its values."""
    groups = matrix.float().unflatten(1, (-1, GROUP_SIZE))
    # The least power of two that takes the largest value to at most 6, which is 0.75 * 2^3.
    fraction, exponent = groups.abs().amax(2, keepdim=True).frexp()
    exponent = (exponent - 3 + (fraction > 0.75)).clamp(1 - _BIAS, _BIAS)
    sizes = groups.new_tensor(_SIZES)
    codes = torch.bucketize(
        groups.abs().ldexp(-exponent).contiguous(), (sizes[1:] + sizes[:-1]) / 2
    )
    codes = codes.to(torch.uint8) | groups.signbit().to(torch.uint8) << 3
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponent[..., 0] + _BIAS).to(torch.uint8)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    blocks, exponents = weight.tensors
    sizes = torch.tensor(_SIZES, device=blocks.device)
    values = torch.cat([sizes, -sizes])[unpack_reference(blocks, 4).int()]
    return values.ldexp(exponents[..., None].int() - _BIAS).flatten(1)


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
        stored_row = 2 * (n + row) if PACKING.kind == "interleaved" else n + row
        exponent = tl.load(tensors[1] + stored_row * (K // 32) + (k >> 5))
        loaded += ((load_run(tensors[0], stored_row, k, K, 4), exponent),)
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
    is_fp16: tl.constexpr = tl.float16 == DTYPE
    word, pairs = loaded[ROW][0][PART], ()
    low, high = word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F
    for index in tl.static_range(4):
        codes = permute(low, high, 0x8480 + 0x0101 * index)  # A byte's sign gives the zeros.
        # The sign goes to the top, and the other bits astride DTYPE's exponent and mantissa.
        if is_fp16:
            pairs += (mask_and_set(codes << 9, 0x0E000E00, codes << 12 & -0x7FFF8000),)
        else:  # The copies at bits 6 and 12 do not overlap, so one product makes both.
            pairs += (codes * 0x1040 & -0x7E3F7E40,)
    values = scaled(pairs, 0x74007400 if is_fp16 else 0x7E807E80, DTYPE)  # 2^14 or 2^126
    scale = (loaded[ROW][1].to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scaled(values, pair_of(scale, DTYPE), DTYPE)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack)
