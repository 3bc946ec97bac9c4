"""Quantises a linear layer's input, for the formats that do."""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.eight_bit import dequantize_8bit, quantize_fp8
from hfaccel.kernels.gemm.packed.reference import round_activations_reference
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, InputRounding, PackedWeight
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl


def quantize_activations(x: Tensor, weight: PackedWeight) -> tuple[Tensor, Tensor]:
    """Return the codes of `x`, as in `eight_bit`, and their [tokens, groups] fp32 scales."""
    assert weight.activations
    codes = torch.empty_like(x, dtype=weight.tensors[0].dtype)
    num_groups = x.shape[1] // (weight.activations.group_size or x.shape[1])
    scales = x.new_empty((len(x), num_groups), dtype=torch.float32)
    _launch(x, weight, codes, scales)
    return codes, scales


def round_activations(x: Tensor, weight: PackedWeight | InputRounding) -> Tensor:
    """Return the values that `quantize_activations` stands for, in the type of `x`."""
    result = torch.empty_like(x)
    _launch(x, weight, result, None)
    return result


def rounded_input(x: Tensor, weight: PackedWeight | InputRounding) -> Tensor:
    """Return what a weight multiplies in place of `x`."""
    if weight.activations is None:
        return x
    return (round_activations if x.dtype in HALF_DTYPES else round_activations_reference)(x, weight)


def _launch(
    x: Tensor,
    weight: PackedWeight | InputRounding,
    result: Tensor,
    scales: Tensor | None,
) -> None:
    assert weight.activations
    size = next_power_of_two(x.shape[1])
    use_pdl = runtime.gpu_properties(x.device).supports_pdl
    _quantize_activations[(len(x),)](
        x,
        weight.input_scale,
        result,
        scales,
        K=x.shape[1],
        K_PADDED=size,
        GROUP_SIZE=weight.activations.group_size or size,
        SCHEME=weight.activations,
        EPS=torch.finfo(x.dtype if weight.activations.rounds else torch.float32).eps,
        USE_PDL=use_pdl,
        num_warps=min(max(size // 256, 1), 16),
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )


@jit()
def _quantize_activations(
    x: tl.tensor,
    input_scale: tl.tensor,
    result: tl.tensor,
    scales: tl.tensor,
    K: tl.constexpr,
    K_PADDED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCHEME: tl.constexpr,
    EPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.dtype.element_ty
    ROUNDED: tl.constexpr = DTYPE if SCHEME.rounds else tl.float32
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, K_PADDED // GROUP_SIZE)[:, None]
    k = group * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    pdl_wait(USE_PDL, is_eager=scales is None)

    values = tl.load(x + token * K + k, k < K, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(values), 1, keep_dims=True)
    if SCHEME.kind == "fp4":
        divisor = tl.load(input_scale).to(tl.float32)
        scale = tl.div_rn(largest, 6.0).to(ROUNDED).to(tl.float32) * divisor
        scale = dequantize_8bit(quantize_fp8(scale), tl.float32)
        scale = tl.div_rn(tl.where(scale == 0, 0.125, scale), divisor)  # FP8's epsilon.
    elif input_scale is None:
        scale = tl.div_rn(largest, 448.0 if SCHEME.kind == "fp8" else 127.5)
        scale = scale.to(ROUNDED).to(tl.float32)
        scale = tl.where(scale == 0, EPS, scale)
    else:
        scale = tl.load(input_scale + group * 0).to(tl.float32)

    # One Newton step makes the quotient exact, at a fraction of what a division costs.
    inverse = tl.div_rn(1.0, scale)
    quotient = values * inverse
    quotient = tl.fma(tl.fma(-quotient, scale, values), inverse, quotient)
    if SCHEME.kind == "fp4":
        codes = _nearest_fp4(quotient)
    else:
        codes = _nearest_byte(quotient.to(ROUNDED).to(tl.float32), SCHEME)

    if scales is None:
        tl.store(result + token * K + k, dequantize_8bit(codes, tl.float32) * scale, k < K)
    else:
        num_groups: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
        tl.store(result + token * K + k, codes, k < K)
        tl.store(scales + token * num_groups + group, scale, group < num_groups)


@jit()
def _nearest_byte(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    if SCHEME.kind == "int8":  # Beside 1.5 * 2^23, fp32's spacing is 1.
        biased = tl.minimum(tl.maximum(x, -128.0), 127.0) + 12582912.0
        codes = biased.to(tl.int32, bitcast=True).to(tl.int8)
    elif tl.target_info.cuda_capability_geq(9, 0):  # On Ada, Triton first cuts x to fp16.
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = quantize_fp8(x)
    return codes


@jit()
def _nearest_fp4(x: tl.tensor) -> tl.tensor:
    """Return the value, not its code. Beside each bias, fp32's spacing is e2m1's."""
    size = tl.minimum(tl.abs(x), 6.0)
    bias = tl.where(size < 2, 6291456.0, tl.where(size < 4, 12582912.0, 25165824.0))
    return tl.where(x < 0, -1.0, 1.0) * ((size + bias) - bias)
