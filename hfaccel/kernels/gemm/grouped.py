"""Multiplies each row by its own expert's matrix, read in place from a stack in either layout."""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, pdl_wait, tl


def grouped_gemm_reference(
    x: Tensor, weights: Tensor, ends: Tensor | None, ids: Tensor | None, row_stride: int
) -> Tensor:
    if ids is None:
        assert ends is not None
        rows = torch.arange(len(x), device=x.device)[:, None]
        ids = (ends <= rows).sum(1).clamp(max=len(weights) - 1)
    product = torch.bmm(x[:, None], weights[ids])[:, 0]
    return x.new_empty_strided(product.shape, (row_stride, 1)).copy_(product)


def grouped_gemm(
    x: Tensor, weights: Tensor, ends: Tensor | None, ids: Tensor | None, row_stride: int
) -> Tensor:
    """Multiply `x` [rows, k] by `weights` [experts, k, n].

    Either the rows are sorted by expert and `ends` says where each expert's rows end, or `ids`
    names each row's expert.
    """
    num_rows = len(x)
    num_experts, in_features, out_features = weights.shape
    gpu = runtime.gpu_properties(x.device)
    result = x.new_empty_strided((num_rows, out_features), (row_stride, 1))
    tile_n = 64 if num_rows * out_features >= 128 * gpu.num_sms else 32
    tile_k = max(min(gpu.dot_depth(256 // x.itemsize), next_power_of_two(in_features)), 16)
    _multiply_by_expert[(num_rows, ceil_div(out_features, tile_n))](
        x,
        x.stride(),
        weights,
        weights.stride(),
        None if ends is None else ends.contiguous(),
        None if ids is None else ids.contiguous(),
        result,
        row_stride,
        NUM_EXPERTS=num_experts,
        NUM_EXPERTS_PADDED=next_power_of_two(num_experts),
        K=in_features,
        N=out_features,
        TILE_M=32 if ids is None and num_rows > 12 * num_experts else 16,
        TILE_N=tile_n,
        TILE_K=tile_k,
        USE_PDL=gpu.supports_pdl,
        num_stages=4,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=True,
    )
    return result


@jit()
def _multiply_by_expert(
    x: tl.tensor,
    x_stride: tl.tuple,
    weights: tl.tensor,
    weight_stride: tl.tuple,
    ends: tl.tensor,
    ids: tl.tensor,
    result: tl.tensor,
    row_stride: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_EXPERTS_PADDED: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """There is a program for every row. Only those of a tile's first row do any work."""
    first = tl.program_id(0)
    pdl_wait(USE_PDL, is_eager=False)
    if ends is None:
        expert, begin, end = tl.load(ids + first), first, first + 1
        expert = tl.where(expert < 0, expert + NUM_EXPERTS, expert)
    else:
        every = tl.arange(0, NUM_EXPERTS_PADDED)
        all_ends = tl.load(ends + every, every < NUM_EXPERTS, 1 << 30)
        is_before = all_ends <= first
        expert, begin = tl.sum(is_before.to(tl.int32)), tl.max(tl.where(is_before, all_ends, 0))
        end = tl.min(tl.where(is_before, 1 << 30, all_ends))
    if (expert < 0) | (expert >= NUM_EXPERTS) | ((first - begin) % TILE_M != 0):
        return

    m = (first + tl.arange(0, TILE_M)).to(tl.int64)[None, :]
    n = (tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)).to(tl.int64)[:, None]
    matrix = weights + expert.to(tl.int64) * weight_stride[0] + n * weight_stride[2]
    acc = tl.zeros((TILE_N, TILE_M), tl.float32)
    for start in range(0, K, TILE_K):
        k = start + tl.arange(0, TILE_K)
        tile = tl.load(matrix + k[None, :] * weight_stride[1], (n < N) & (k < K)[None, :], 0.0)
        rows = tl.load(
            x + m * x_stride[0] + k[:, None] * x_stride[1], (m < end) & (k < K)[:, None], 0.0
        )
        acc = tl.dot(tile, rows, acc, input_precision="ieee")
    tl.store(result + m * row_stride + n, acc, (m < end) & (n < N))
