"""Unpacks a whole matrix, for torch's GEMM."""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels.gemm.packed.main_loop import stack
from hfaccel.kernels.gemm.packed.weight import HALF_DTYPES, RUN, PackedWeight
from hfaccel.kernels.runtime import ceil_div, jit, tl


def dequantize_packed(weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    format, (out_features, in_features) = weight.format, weight.shape
    if dtype not in HALF_DTYPES or format.output_at:
        return format.dequantize_reference(weight).to(dtype)
    result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    rows = format.min_rows
    _dequantize_packed[(out_features // (8 * rows), ceil_div(in_features, 16 * RUN))](
        weight.tensors,
        result,
        N=out_features,
        K=in_features,
        ROWS=rows,
        LOAD=format.load,
        UNPACK=format.unpack,
        LOAD_SCALES=None if weight.packing.group_size else format.load_output_scales,
        PACKING=weight.packing,
        num_warps=4,
        enable_fp_fusion=True,
    )
    return result


@jit()
def _dequantize_packed(
    tensors: tl.tuple,
    result: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    LOAD: tl.constexpr,
    UNPACK: tl.constexpr,
    LOAD_SCALES: tl.constexpr,
    PACKING: tl.constexpr,
) -> None:
    """A program takes 8 * ROWS outputs and 16 runs, which its threads share as in `main_loop`."""
    DTYPE: tl.constexpr = result.dtype.element_ty
    thread, n_start, k_start = (
        tl.arange(0, 128),
        tl.program_id(0) * 8 * ROWS,
        tl.program_id(1) * 512,
    )
    n = n_start + thread % 32 // 4 * ROWS
    k = tl.minimum(k_start + thread // 32 * 128 + thread % 4 * 32, K - 32)
    loaded, columns = LOAD(tensors, n, k, N, K, ROWS, PACKING), k_start + tl.arange(0, 512)[None, :]
    for row in tl.static_range(ROWS):
        pairs = ()
        for part in tl.static_range(4):
            pairs += UNPACK(loaded, tensors, n, N, row, part, PACKING, DTYPE)
        words = tl.permute(tl.reshape(stack(pairs), (16, 4, 8, 4)), (2, 1, 3, 0))
        halves = tl.reshape(tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)), (8, 512))
        values, outputs = halves.to(DTYPE, bitcast=True), n_start + tl.arange(0, 8) * ROWS + row
        if LOAD_SCALES is not None:
            values = values.to(tl.float32) * LOAD_SCALES(tensors, outputs, PACKING)[:, None]
        tl.store(result + outputs[:, None] * K + columns, values, columns < K)
