"""GEMV and skinny GEMM: linear layers on so few rows that reading the weights is the whole cost.

One launch reads several weight matrices in place. It can fuse the RMSNorm before them, and the
bias, LoRA update, gated activation or residual add after them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation, activate_and_mul
from hfaccel.kernels.gemm.main_loop import gemm_main_loop, gemv_main_loop
from hfaccel.kernels.gemm.tiles import MAX_SKINNY_ROWS, GemmTile, gemv_tile
from hfaccel.kernels.gemm.weights import OpaqueModule, Weight, dequantize_reference, storage_of
from hfaccel.kernels.operands import Linear, RMSNorm
from hfaccel.kernels.rms_norm import norm_arguments
from hfaccel.kernels.runtime import ceil_div, jit, pdl_wait, prefetch, tl

_HAS_MKL = torch.backends.mkl.is_available()


def linear_reference(
    x: Tensor,
    linear: Linear,
    dequantize: Callable[[Weight, torch.dtype], Tensor] = dequantize_reference,
) -> Tensor:
    """Apply a linear layer and its LoRA adapters with torch's GEMM."""
    weight, bias, dtype, adapters, _, scale = linear
    if isinstance(weight, OpaqueModule):
        result = weight.function(x)
    else:
        bias = None if bias is None else bias.to(dtype)
        result = _torch_gemm(
            x if x.dtype == dtype else x.to(dtype), dequantize(weight, dtype), bias
        )
    for a, b, lora_scale in adapters:
        # As in PEFT, the sum is made in the adapter's precision.
        result = result + F.linear(F.linear(x.to(a.dtype), a), b) * lora_scale
    result = result.to(dtype) if adapters else result
    return result if scale == 1 else result.mul_(scale)


def _torch_gemm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`, avoiding MKL's path for a few fp32 rows: it is up to 2.5 times slower."""
    num_rows, (out_features, in_features) = x.shape[0], weight.shape
    uses_mkl = x.is_cpu and _HAS_MKL and x.dtype == torch.float32
    if not (uses_mkl and 4 <= num_rows <= MAX_SKINNY_ROWS):
        return F.linear(x, weight, bias)
    if num_rows < 16 and out_features % 16 == 0:  # Strips of weights that stay in the cache.
        strips = weight.view(out_features // 16, 16, in_features)  # A rank's shard may be empty.
        result = torch.bmm(x.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)
    else:
        result = (weight @ x.T.contiguous()).T
    return result.contiguous() if bias is None else result.contiguous().add_(bias)


def skinny_gemm(
    x: Tensor,
    linears: Sequence[Linear],
    tile: GemmTile,
    *,
    norm: RMSNorm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Multiply `x` [rows, in_features] by each linear, which has at most one adapter.

    The weights are all plain or all 8-bit. Returns [tile.split_k, rows, out_features], to be summed
    over the first dimension. The linears' outputs lie side by side, unless they are a gate and an
    up projection that `activation` combines. `norm` needs a tile of one row; `activation` and
    `add_to` need a `split_k` of 1. Only a lone linear may have a scale.
    """
    num_rows, in_features = x.shape
    gpu = runtime.gpu_properties(x.device)
    sizes = tuple(linear.out_features for linear in linears)
    written = sizes[:1] if activation else sizes
    if add_to is None:
        dtype = linears[0].dtype if tile.split_k == 1 else torch.float32
        result = x.new_empty((tile.split_k, num_rows, sum(written)), dtype=dtype)
    else:
        result = add_to[None]

    adapters = [linear.adapters[0] if linear.adapters else None for linear in linears]
    lora_a = [Linear(adapter.a, None, torch.float32) for adapter in adapters if adapter]
    lora_hidden = None
    if lora_a:
        ranks = sum(a.out_features for a in lora_a)
        lora_tile = gemv_tile(ranks, in_features, 4, False, gpu)
        lora_hidden = skinny_gemm(x, lora_a, lora_tile, norm=norm)

    output_tiles = sum(ceil_div(size, tile.n) for size in written)
    use_pdl, stored = gpu.supports_pdl, [storage_of(linear.weight) for linear in linears]
    _skinny_gemm[(output_tiles, ceil_div(num_rows, tile.m), tile.split_k)](
        x,
        tuple(matrix.values for matrix in stored),
        tuple(matrix.scales for matrix in stored),
        tuple(linear.bias for linear in linears),
        lora_hidden,
        tuple(adapter.b if adapter else None for adapter in adapters),
        tuple(float(adapter.scale) if adapter else 0.0 for adapter in adapters),
        norm_arguments(norm),
        None if linears[0].scale == 1 else float(linears[0].scale),
        result,
        num_rows,
        SIZES=sizes,
        RANKS=tuple(len(adapter.a) if adapter else 0 for adapter in adapters),
        ALL_RANKS=0 if lora_hidden is None else lora_hidden.shape[-1],
        K=in_features,
        N=sum(written),
        MASK_N=any(size % tile.n for size in sizes),
        ACTIVATION=activation,
        ADD=add_to is not None,
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile.k,
        SPLIT_K=tile.split_k,
        USE_PDL=use_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return result


@jit("num_rows")
def _skinny_gemm(
    x: tl.tensor,
    weights: tl.tuple,
    weight_scales: tl.tuple,
    biases: tl.tuple,
    lora_hidden: tl.tensor,
    lora_b: tl.tuple,
    lora_scales: tl.tuple,
    norm: tl.tuple,
    scale: tl.tensor,
    result: tl.tensor,
    num_rows: tl.tensor,
    SIZES: tl.constexpr,
    RANKS: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    MASK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    # Find the matrix (`part`) that this program's outputs belong to.
    tile, part, weight = tl.program_id(0), tl.program_id(0) * 0, weights[0]
    size, first_column, weight_scale = part + SIZES[0], part, weight_scales[0]
    if not GATED:
        for index in tl.static_range(1, len(weights)):
            tiles = tl.cdiv(size, TILE_N)
            if (part == index - 1) & (tile >= tiles):
                tile, part, weight = tile - tiles, part + 1, weights[index]
                size, first_column = size * 0 + SIZES[index], first_column + size
                if weight_scales[0] is not None:
                    weight_scale = weight_scales[index]
    n_offsets = tile * TILE_N + tl.arange(0, TILE_N)
    n_mask = n_offsets < size if MASK_N else tl.full((TILE_N,), True, tl.int1)
    m_offsets = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)
    m_mask = m_offsets < num_rows

    if weight_scales[0] is not None:  # Loaded here, while the kernel before is still running.
        channel_scales = tl.load(weight_scale + n_offsets, n_mask, 0.0)[:, None]
        up_channel_scales = (
            tl.load(weight_scales[1] + n_offsets, n_mask, 0.0)[:, None] if GATED else 1.0
        )

    starts = n_offsets.to(tl.int64)[:, None] * K
    weight_rows, up_rows = weight + starts, weights[len(weights) - 1] + starts
    if TILE_M == 1:
        vector = x + tl.program_id(1) * K
        acc, up_acc = gemv_main_loop(
            vector, weight_rows, up_rows, n_mask, norm, K, GATED, TILE_K, USE_PDL
        )
    else:
        k_per_split: tl.constexpr = (K + TILE_K * SPLIT_K - 1) // (TILE_K * SPLIT_K) * TILE_K
        begin = tl.program_id(2) * k_per_split
        if USE_PDL:
            line: tl.constexpr = 64 if weight_scales[0] is None else 128
            ahead = tl.minimum(begin + tl.arange(0, 4) * line, K - 1)[None, :]
            lines = tl.minimum(n_offsets, size - 1).to(tl.int64)[:, None] * K + ahead
            prefetch(weight + lines)
            if GATED:
                prefetch(weights[1] + lines)
        pdl_wait(USE_PDL, EAGER=False)
        matrix = x + m_offsets[:, None] * K
        acc, up_acc = gemm_main_loop(
            matrix,
            m_mask,
            weight_rows,
            up_rows,
            n_mask,
            begin,
            begin + k_per_split,
            K,
            GATED,
            TILE_K,
        )

    if weight_scales[0] is not None:
        acc, up_acc = acc * channel_scales, up_acc * up_channel_scales

    first_rank = 0
    for index in tl.static_range(len(weights)):
        if biases[index] is not None or lora_b[index] is not None:
            wanted = n_mask & (tl.program_id(2) == 0)
            if not GATED:
                wanted &= part == index
            extra = tl.zeros_like(acc)
            if biases[index] is not None:
                extra += tl.load(biases[index] + n_offsets, wanted, 0.0).to(tl.float32)[:, None]
            if lora_b[index] is not None:
                hidden = lora_hidden + m_offsets * ALL_RANKS + first_rank
                update = _lora_update(
                    hidden, m_mask, lora_b[index], n_offsets, wanted, RANKS[index]
                )
                extra += lora_scales[index] * update
                first_rank += RANKS[index]
            if GATED and index == 1:
                up_acc += extra
            else:
                acc += extra

    if GATED:
        acc = activate_and_mul(acc, up_acc, ACTIVATION)
    if scale is not None:
        acc *= scale
    result_row = (tl.program_id(2) * num_rows + m_offsets).to(tl.int64)
    pointers = result + result_row[None, :] * N + (first_column + n_offsets)[:, None]
    mask = n_mask[:, None] & m_mask[None, :]
    if ADD:
        acc += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, acc, mask)


@jit()
def _lora_update(
    hidden: tl.tensor,
    m_mask: tl.tensor,
    b: tl.tensor,
    n_offsets: tl.tensor,
    wanted: tl.tensor,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Multiply LoRA's hidden values by its B matrix. Returns [TILE_N, TILE_M]."""
    update = tl.zeros((n_offsets.shape[0], hidden.shape[0]), tl.float32)
    for start in range(0, RANK, 16):
        rank = start + tl.arange(0, 16)
        rank_mask = (rank < RANK)[None, :]
        pointers = b + n_offsets[:, None] * RANK + rank[None, :]
        weights = tl.load(pointers, wanted[:, None] & rank_mask, 0.0).to(tl.float32)
        values = tl.load(hidden[:, None] + rank[None, :], m_mask[:, None] & rank_mask, 0.0)
        if hidden.shape[0] == 1:
            update += tl.sum(weights * values, 1)[:, None]
        else:
            update = tl.dot(weights, tl.trans(values), update, input_precision="ieee")
    return update
