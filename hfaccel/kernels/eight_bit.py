"""Quantization to FP8 and dequantization of 8-bit codes. uint8 holds the bits of an e4m3 FP8.

FP8 travels as uint8 because Triton has no such type before sm_89, and torch indexes it badly.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.runtime import jit, tl

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def dequantize_8bit_reference(codes: Tensor) -> Tensor:
    if codes.dtype == torch.int8:
        return codes.float()
    # On a CPU this is several times as fast as torch's own conversion.
    halves = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x407F)
    return halves.view(torch.float16).float().mul_(256)


def quantize_fp8_reference(x: Tensor) -> Tensor:
    """Convert to FP8, saturating."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)


@jit()
def dequantize_8bit(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert int8 or FP8 codes to DTYPE, exactly and unscaled. Floats are only cast."""
    if codes.dtype == tl.uint8:
        if tl.target_info.cuda_capability_geq(8, 9):
            values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:  # These bits are an fp16 with a bias that is 8 larger.
            halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x407F
            values = halves.to(tl.float16, bitcast=True) * 256
            if tl.bfloat16 == DTYPE:  # Triton 3.9's direct conversion does not compile for Turing.
                values = values.to(tl.float32)
    elif codes.dtype == tl.int8 and tl.bfloat16 != DTYPE:
        # The card's integer conversion is slower than its memory; adding to 1.5 * 2^23 is not.
        values = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        values = codes
    return values.to(DTYPE)


@jit()
def quantize_fp8(x: tl.tensor) -> tl.tensor:
    """Convert fp32 to FP8, saturating, with ties to even."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2^14, fp32's spacing is that of FP8's subnormals.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
