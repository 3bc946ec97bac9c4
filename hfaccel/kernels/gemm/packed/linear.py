"""Chooses how linears with packed weights are multiplied."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.gemm.packed import scaled_bytes, tiles
from hfaccel.kernels.gemm.packed.activations import (
    quantize_activations,
    round_activations,
    rounded_input,
)
from hfaccel.kernels.gemm.packed.dequantize import dequantize_packed
from hfaccel.kernels.gemm.packed.eight_bit_gemm import eight_bit_gemm
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.kernels.gemm.packed.skinny import packed_skinny_gemm
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedWeight
from hfaccel.kernels.gemm.skinny import lora_hidden, skinny_gemm
from hfaccel.kernels.gemm.tiles import GemmTile, gemv_tile
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from hfaccel.kernels.operands import Linear, RMSNorm

Tile = GemmTile | tiles.PackedTile


def choose_tile(
    x: Tensor, linears: Sequence[Linear], skinny: bool, gated: bool, allow_split_k: bool
) -> Tile | None:
    """Choose a tile for `packed_gemm`, or None if these linears cannot share one launch of it.

    Unless `skinny`, the tile does not depend on the number of rows.
    """
    weights: list[Any] = [linear.weight for linear in linears]
    first, dtype = weights[0], linears[0].dtype
    if not all(
        isinstance(weight, PackedWeight) and weight.kind == first.kind for weight in weights
    ):
        return None
    if dtype not in HALF_DTYPES or first.dtype not in (None, dtype):
        return None
    if len(linears) > 1 and first.input_scale is not None:  # Each rounds its input in its own way.
        return None
    gpu = runtime.gpu_properties(x.device)
    is_few = skinny and len(x) <= tiles.max_packed_rows(dtype, gpu)
    sizes = tuple(linear.out_features for linear in linears)
    multiplies_bytes = first.activations is not None and first.activations.kind != "fp4"
    if multiplies_bytes and gpu.has_fast_dot and not (is_few and len(x) == 1):
        if is_few or not any(linear.adapters for linear in linears):
            rows = len(x) if is_few else None
            return tiles.eight_bit_tile(rows, first, sizes, gated, allow_split_k, gpu)
    return tiles.packed_tile(len(x), first, sizes, gated, allow_split_k, gpu) if is_few else None


def takes_norm(x: Tensor, linears: Sequence[Linear], norm: RMSNorm | None) -> bool:
    """Whether `packed_gemm` can read the residual `x` itself, and apply this norm to it."""
    weight: Any = linears[0].weight
    if x.dtype != linears[0].dtype or weight.activations:
        return x.dtype == linears[0].dtype
    factor = x if norm is None or norm.weight is None else norm.weight
    return len(x) == 1 and factor.dtype == x.dtype and factor.data_ptr() % 16 == 0


def packed_gemm(
    x: Tensor,
    linears: Sequence[Linear],
    tile: Tile,
    *,
    norm: RMSNorm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Do as `skinny_gemm` does, with a tile from `choose_tile`."""
    weight: Any = linears[0].weight
    x = x.contiguous()
    hidden, x = lora_hidden(x, linears, norm), x.to(linears[0].dtype)
    if isinstance(tile, GemmTile):
        codes, scales = quantize_activations(x, weight, norm)
        return eight_bit_gemm(
            codes, scales, linears, tile, hidden, activation=activation, add_to=add_to
        )
    if weight.activations:  # One row costs only the weights' read, and FP4 has no tensor cores.
        x, norm = round_activations(x, weight, norm), None
    elif x.data_ptr() % 16:
        x = x.clone()
    by_channel = (weight.packing.block_size, weight.packing.group_size) == (1, 0)
    if len(x) == 1 and by_channel and hidden is None:  # At eight bits, the plain GEMV is faster.
        return _channel_gemv(x, linears, norm=norm, activation=activation, add_to=add_to)
    return packed_skinny_gemm(
        x, linears, tile, hidden, norm=norm, activation=activation, add_to=add_to
    )


def _channel_gemv(x: Tensor, linears: Sequence[Any], **fused: Any) -> Tensor:
    plain = [each._replace(weight=ChannelScaledWeight(*each.weight.tensors)) for each in linears]
    gated, gpu = fused["activation"] is not None, runtime.gpu_properties(x.device)
    out_features = sum(each.out_features for each in plain[: 1 if gated else None])
    return skinny_gemm(x, plain, gemv_tile(out_features, x.shape[1], 1, gated, gpu), **fused)


def faster_as_packed(rows: int, gate_up: Sequence[Linear]) -> Sequence[Linear]:
    """Describe 8-bit gate and up weights as packed ones, for the rows at which that is faster."""
    weights: list[Any] = [linear.weight for linear in gate_up]
    if not (16 < rows <= 32 and gate_up[0].dtype in HALF_DTYPES):
        return gate_up
    if not all(isinstance(weight, ChannelScaledWeight) for weight in weights):
        return gate_up
    weights = [scaled_bytes.scaled_bytes(x.codes, x.scales, (1, 0)) for x in weights]
    if not all(weight and weight.is_readable for weight in weights):
        return gate_up
    return [linear._replace(weight=x) for linear, x in zip(gate_up, weights, strict=True)]


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None, skinny: bool) -> Tensor:
    """Do as `packed_reference` does, in the fastest way."""
    if x.dtype not in HALF_DTYPES or not len(x):
        return packed_reference(x, weight, bias)
    x, linears = x.contiguous(), [Linear(weight, bias, x.dtype)]
    if tile := choose_tile(x, linears, skinny, False, False):
        return packed_gemm(x, linears, tile)[0]
    x = rounded_input(x, weight)
    return F.linear(
        x, dequantize_packed(weight, x.dtype), None if bias is None else bias.to(x.dtype)
    )
