"""Unpacks a whole matrix, for a GEMM with many rows."""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.gemm.packed.main_loop import stack
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, PackedWeight
from hfaccel.kernels.runtime import ceil_div, jit, tl


def dequantize_packed(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    if dtype not in HALF_DTYPES or weight.format.output_at:
        return weight.format.dequantize_reference(weight).to(dtype)
    result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    _launch(weight, result, None, 0)
    return result


def segmented_size(in_features: int, num_segments: int) -> int:
    return ceil_div(in_features, 128 * num_segments) * 128 * num_segments


def dequantize_in_segments(
    weight: PackedWeight, dtype: torch.dtype, num_segments: int
) -> tuple[Tensor, Tensor | None]:
    """Return what `main_loop` multiplies by, in its order, and the scales that it applies later."""
    out_features, in_features = weight.shape
    result = weight.tensors[0].new_empty(
        out_features, segmented_size(in_features, num_segments), dtype=dtype
    )
    has_scales = weight.packing.group_size == 0 and weight.format.load_output_scales is not None
    scales = result.new_empty(out_features, 1, dtype=torch.float32) if has_scales else None
    _launch(weight, result, scales, num_segments)
    return result, scales


def _launch(weight: PackedWeight, result: Tensor, scales: Tensor | None, num_segments: int) -> None:
    format = weight.format
    out_features, num_columns = result.shape
    _dequantize_packed[(out_features // (8 * format.min_rows), ceil_div(num_columns, 512))](
        weight.tensors,
        result,
        scales,
        N=out_features,
        K=weight.shape[1],
        NUM_COLUMNS=num_columns,
        NUM_SEGMENTS=num_segments,
        ROWS=format.min_rows,
        LOAD=format.load,
        UNPACK=format.unpack,
        LOAD_SCALES=None if weight.packing.group_size else format.load_output_scales,
        PACKING=weight.packing,
        num_warps=4,
        enable_fp_fusion=False,
    )


@jit()
def segmented_columns(
    columns: tl.tensor, NUM_COLUMNS: tl.constexpr, NUM_SEGMENTS: tl.constexpr
) -> tl.tensor:
    """Move each 128 columns to their segment."""
    turn = columns // 128
    start = turn % NUM_SEGMENTS * (NUM_COLUMNS // NUM_SEGMENTS) + turn // NUM_SEGMENTS * 128
    return tl.max_contiguous(tl.multiple_of(start + columns % 128, 128), 128)


@jit()
def _dequantize_packed(
    tensors: tl.tuple,
    result: tl.tensor,
    scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    LOAD: tl.constexpr,
    UNPACK: tl.constexpr,
    LOAD_SCALES: tl.constexpr,
    PACKING: tl.constexpr,
) -> None:
    """A program takes 8 * ROWS outputs and 16 runs, which its threads share as in `main_loop`."""
    DTYPE: tl.constexpr = result.dtype.element_ty
    thread = tl.arange(0, 128)
    n_start = tl.program_id(0) * 8 * ROWS
    k_start = tl.program_id(1) * 512
    n = n_start + thread % 32 // 4 * ROWS
    k = k_start + thread // 32 * 128 + thread % 4 * 32
    loaded = LOAD(tensors, n, tl.minimum(k, K - 32), N, K, ROWS, PACKING)
    columns = k_start + tl.arange(0, 512)
    mask = (columns < NUM_COLUMNS)[None, :]
    if NUM_SEGMENTS > 0:
        columns = segmented_columns(columns, NUM_COLUMNS, NUM_SEGMENTS)
    for row in tl.static_range(ROWS):
        pairs = ()
        for part in tl.static_range(4):
            unpacked = UNPACK(loaded, tensors, n, N, row, part, PACKING, DTYPE)
            for index in tl.static_range(4):
                pairs += (tl.where(k < K, unpacked[index], 0),)
        words = tl.reshape(stack(pairs), (16, 4, 8, 4))  # Pairs, warps, outputs and runs.
        # An `mma` takes two pairs from each of four runs.
        words = tl.permute(words, (2, 1, 0, 3) if NUM_SEGMENTS > 0 else (2, 1, 3, 0))
        halves = tl.reshape(tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)), (8, 512))
        values = halves.to(DTYPE, bitcast=True)
        outputs = n_start + tl.arange(0, 8) * ROWS + row
        if scales is not None:
            tl.store(scales + outputs, LOAD_SCALES(tensors, outputs, PACKING), k_start == 0)
        elif LOAD_SCALES is not None:
            values = values.to(tl.float32) * LOAD_SCALES(tensors, outputs, PACKING)[:, None]
        rows = result + outputs.to(tl.int64)[:, None] * NUM_COLUMNS
        tl.store(rows + columns[None, :], values, mask)
