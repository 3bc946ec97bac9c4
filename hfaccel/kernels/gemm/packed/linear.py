"""Chooses how linears with packed weights are multiplied."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm.packed import tiles
from hfaccel.kernels.gemm.packed.activations import quantize_activations, rounded_input
from hfaccel.kernels.gemm.packed.dequantize import dequantize_packed
from hfaccel.kernels.gemm.packed.eight_bit_gemm import eight_bit_gemm
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.kernels.gemm.packed.segmented import Segments, segmented_gemm
from hfaccel.kernels.gemm.packed.skinny import packed_skinny_gemm
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedWeight
from hfaccel.kernels.gemm.tiles import GemmTile
from hfaccel.kernels.operands import Linear

Tile = GemmTile | tiles.PackedTile | Segments


def choose_tile(
    x: Tensor, linears: Sequence[Linear], skinny: bool, gated: bool, allow_split_k: bool
) -> Tile | None:
    """Choose a tile for `packed_gemm`, or None if these linears cannot share one launch of it.

    Unless `skinny`, the tile is one for many rows.
    """
    weights: list[Any] = [linear.weight for linear in linears]
    first = weights[0]
    dtype = linears[0].dtype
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
    if multiplies_bytes and gpu.has_fast_dot:
        rows = len(x) if is_few else None
        return tiles.eight_bit_tile(rows, first, sizes, gated, allow_split_k, gpu)
    tile = tiles.packed_tile(len(x), first, sizes, gated)
    if is_few:
        return tile
    return Segments(tile.warps_k) if gpu.has_fast_dot else None


def packed_gemm(
    x: Tensor,
    linears: Sequence[Linear],
    tile: Tile,
    lora_hidden: Tensor | None = None,
    **fused: Any,
) -> Tensor:
    """Do as `gemm` does, with a tile from `choose_tile`."""
    weight: Any = linears[0].weight
    x = x.to(linears[0].dtype)
    if isinstance(tile, GemmTile):
        return eight_bit_gemm(*quantize_activations(x, weight), linears, tile, lora_hidden, **fused)
    x = rounded_input(x, weight)
    if isinstance(tile, Segments):
        return segmented_gemm(x, linears, tile, lora_hidden, **fused)
    aligned = x.clone() if x.data_ptr() % 16 else x
    return packed_skinny_gemm(aligned, linears, tile, lora_hidden, **fused)


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None, skinny: bool) -> Tensor:
    """Do as `packed_reference` does, in the fastest way. Many rows are summed in torch's order."""
    if x.dtype not in HALF_DTYPES or not len(x):
        return packed_reference(x, weight, bias)
    x = x.contiguous()
    linears = [Linear(weight, bias, x.dtype)]
    tile = choose_tile(x, linears, skinny, False, False)
    if tile and not isinstance(tile, Segments):
        return packed_gemm(x, linears, tile)[0]
    x = rounded_input(x, weight)
    return F.linear(
        x, dequantize_packed(weight, x.dtype), None if bias is None else bias.to(x.dtype)
    )
