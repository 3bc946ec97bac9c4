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
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.gemm.epilogue import find_part, finish, pick, prepare_epilogue
from hfaccel.kernels.gemm.main_loop import gemm_main_loop, gemv_main_loop
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.kernels.gemm.packed.weight import PackedWeight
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
    packed_linear: Callable[[Tensor, PackedWeight, Tensor | None], Tensor] = packed_reference,
) -> Tensor:
    """Apply a linear layer and its LoRA adapters with torch's GEMM."""
    weight, bias, dtype, adapters, _, scale = linear
    if isinstance(weight, OpaqueModule):
        result = weight.function(x)
    elif isinstance(weight, PackedWeight):
        result = packed_linear(x.to(weight.dtype or dtype), weight, bias).to(dtype)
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
    epilogue, plan = prepare_epilogue(
        x, linears, tile.split_k, lora_hidden(x, linears, norm), activation, add_to
    )
    use_pdl = runtime.gpu_properties(x.device).supports_pdl
    stored = [storage_of(linear.weight) for linear in linears]
    _skinny_gemm[(plan.output_tiles(tile.n), ceil_div(num_rows, tile.m), tile.split_k)](
        x,
        tuple(matrix.values for matrix in stored),
        tuple(matrix.scales for matrix in stored),
        norm_arguments(norm),
        epilogue,
        num_rows,
        PLAN=plan,
        K=in_features,
        MASK_N=any(size % tile.n for size in plan.sizes),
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
    return epilogue[0]


def lora_hidden(x: Tensor, linears: Sequence[Linear], norm: RMSNorm | None) -> Tensor | None:
    """Multiply `x` by the A matrix of each linear's adapter. Returns [1, rows, all ranks]."""
    lora_a = [Linear(each.adapters[0].a, None, torch.float32) for each in linears if each.adapters]
    if not lora_a:
        return None
    ranks, gpu = sum(a.out_features for a in lora_a), runtime.gpu_properties(x.device)
    return skinny_gemm(x, lora_a, gemv_tile(ranks, x.shape[1], 4, False, gpu), norm=norm)


@jit("num_rows")
def _skinny_gemm(
    x: tl.tensor,
    weights: tl.tuple,
    weight_scales: tl.tuple,
    norm: tl.tuple,
    epilogue: tl.tuple,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
    K: tl.constexpr,
    MASK_N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GATED: tl.constexpr = PLAN.activation is not None
    part, tile, size, first_column = find_part(tl.program_id(0), PLAN, TILE_N)
    weight = weights[0] if GATED else pick(weights, part)
    n_offsets = tile * TILE_N + tl.arange(0, TILE_N)
    n_mask = n_offsets < size if MASK_N else tl.full((TILE_N,), True, tl.int1)
    m_offsets = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)
    m_mask = m_offsets < num_rows

    if weight_scales[0] is not None:  # Loaded here, while the kernel before is still running.
        weight_scale = weight_scales[0] if GATED else pick(weight_scales, part)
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

    finish(acc, up_acc, epilogue, part, first_column, n_offsets, n_mask, m_offsets, num_rows, PLAN)
