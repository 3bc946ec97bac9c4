"""MXFP4, as gpt-oss's checkpoints store their experts: e2m1 codes and a power of two for each 32.

The tensors are [outputs, groups, 16] codes, with a byte's low nibble first, and [outputs, groups]
exponents. Gate's and up's rows alternate, so each is an "interleaved" view of every second row.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.gemm.packed.codes import fp4_values, load_run, scaled
from hfaccel.kernels.gemm.packed.ptx import pair_of
from hfaccel.kernels.gemm.packed.weight import (
    FP4_SIZES,
    PackedFormat,
    PackedStack,
    PackedWeight,
    Packing,
    unpack_fp4_reference,
)
from hfaccel.kernels.runtime import jit, tl

GROUP_SIZE = 32
_BIAS = 127


def stack_of(blocks: Tensor, exponents: Tensor, first_row: int | None = None) -> PackedStack:
    """Describe experts' matrices, or every second row of them from `first_row` on."""
    if first_row is not None:
        blocks = blocks[:, first_row::2]
        exponents = exponents[:, first_row::2]
    packing = Packing(4, GROUP_SIZE, row_stride=2 * blocks.stride(1))
    if first_row is not None:
        packing = packing._replace(kind="interleaved")
    shape = (blocks.shape[1], blocks.shape[2] * GROUP_SIZE)
    return PackedStack(PackedWeight(FORMAT, packing, shape, (blocks, exponents)))


def encode(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [outputs, inputs] to the nearest codes. What came from MXFP4 keeps its values."""
    groups = matrix.float().unflatten(1, (-1, GROUP_SIZE))
    # The least power of two that takes the largest value to at most 6, which is 0.75 * 2^3.
    fraction, exponent = groups.abs().amax(2, keepdim=True).frexp()
    exponent = (exponent - 3 + (fraction > 0.75)).clamp(1 - _BIAS, _BIAS)
    sizes = groups.new_tensor(FP4_SIZES)
    codes = torch.bucketize(
        groups.abs().ldexp(-exponent).contiguous(), (sizes[1:] + sizes[:-1]) / 2
    )
    codes = codes.to(torch.uint8) | groups.signbit().to(torch.uint8) << 3
    return codes[..., ::2] | codes[..., 1::2] << 4, (exponent[..., 0] + _BIAS).to(torch.uint8)


def decode(codes: Tensor, exponents: Tensor) -> Tensor:
    """Return one matrix in fp32."""
    values = unpack_fp4_reference(codes).view(*exponents.shape, GROUP_SIZE)
    return values.ldexp(exponents[..., None].int() - _BIAS).flatten(1)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    return decode(*weight.tensors)


@jit()
def scale_pair(exponent: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return pair_of((exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True), DTYPE)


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
        loaded += ((load_run(tensors[0], n + row, k, PACKING.row_stride, 4), exponent),)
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
    values = fp4_values(loaded[ROW][0][PART], DTYPE)
    return scaled(values, scale_pair(loaded[ROW][1], DTYPE), DTYPE)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack)
