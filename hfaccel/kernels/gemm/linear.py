"""Linear layers on any number of rows.

One launch reads several weight matrices in place, and applies the bias, LoRA update, gated
activation or residual add after them. On tensor cores each output is summed over the inputs in
order, so its bits depend neither on the tile nor on the other rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.gemm import tiles
from hfaccel.kernels.gemm.epilogue import find_part, finish, pick, prepare_epilogue, tile_of_program
from hfaccel.kernels.gemm.main_loop import gemm_main_loop, gemv_main_loop
from hfaccel.kernels.gemm.tiles import GemmTile
from hfaccel.kernels.gemm.weights import storage_of
from hfaccel.kernels.operands import Linear, RMSNorm
from hfaccel.kernels.rms_norm import norm_arguments
from hfaccel.kernels.runtime import ceil_div, gdc_wait, jit, prefetch, tl

# With few rows a launch is short, and memory would idle between two. So a kernel lets the next one
# start before its last weights, and that one prefetches its first, about a tenth of them.
MAX_HANDOVER_BYTES = 16 << 20
MIN_PREFETCHED_BYTES = 3 << 20
MAX_PREFETCHED_BYTES = 6 << 20
MAX_DESCRIBED_WEIGHTS = 4  # Each has an argument, since Triton 3.6 launches no tuple of them.


def gemm(
    x: Tensor,
    linears: Sequence[Linear],
    tile: GemmTile,
    lora_hidden: Tensor | None = None,
    *,
    norm: RMSNorm | None = None,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
    num_segments: int = 1,
    x_is_ready: bool = False,
) -> Tensor:
    """Multiply `x` [rows, in_features] by each linear, which has at most one adapter.

    The weights are all plain or all have channel scales. Returns [tile.split_k, rows,
    out_features], to be summed over the first dimension. The linears' outputs lie side by side,
    unless they are a gate and an up projection that `activation` combines. `norm` needs a tile of
    one row; `activation` and `add_to` need a `split_k` of 1. Only a lone linear may have a scale.
    With `num_segments`, so many equal runs of inputs are summed apart, and then added in order.
    If `x_is_ready`, the kernel before cannot still be writing it, and the two run side by side.
    """
    num_rows, in_features = x.shape
    epilogue, plan = prepare_epilogue(x, linears, tile.split_k, lora_hidden, activation, add_to)
    gpu = runtime.gpu_properties(x.device)
    stored = [storage_of(linear.weight) for linear in linears]
    weights = tuple(matrix.values for matrix in stored)
    is_fp32 = weights[0].dtype == linears[0].dtype == torch.float32
    precision = None if not is_fp32 else "bf16x2" if gpu.sums_in_order(x.dtype) else "fp32"
    descriptors = [None] * (1 + MAX_DESCRIBED_WEIGHTS)
    if gpu.has_tma and tile.m > 8 and not is_fp32 and _suit_tma(x, weights):
        descriptors[0] = _describe(x, tile.m, tile.k)
        descriptors[1 : 1 + len(weights)] = (_describe(each, tile.n, tile.k) for each in weights)
    input_bytes = sum(plan.sizes) * weights[0].itemsize * tile.split_k or 1  # Of one k in each.
    tenth = sum(weight.nbytes for weight in weights) // 10
    prefetched = min(max(tenth, MIN_PREFETCHED_BYTES), MAX_PREFETCHED_BYTES) if tile.m < 128 else 0
    # A gated product is followed by another, which would take its bandwidth.
    handover = min(tenth, MAX_HANDOVER_BYTES) if activation else MAX_HANDOVER_BYTES
    output_tiles = plan.output_tiles(tile.n)
    _gemm[(output_tiles * ceil_div(num_rows, tile.m), 1, tile.split_k)](
        x,
        weights,
        *descriptors,
        tuple(matrix.scales for matrix in stored),
        norm_arguments(norm),
        epilogue,
        num_rows,
        PLAN=plan,
        K=in_features,
        K_SPAN=tiles.span_of_split(in_features, tile.split_k),
        OUTPUT_TILES=output_tiles,
        MASK_N=any(size % tile.n for size in plan.sizes),
        PRECISION=precision,
        NUM_SEGMENTS=num_segments,
        TILE=tile,
        PREFETCHED=prefetched // input_bytes,
        HANDOVER=handover // input_bytes + 1,
        USE_PDL=gpu.supports_pdl,
        # Before its wait a kernel has to skip L1, which only whole 16-byte copies can.
        X_IS_READY=x_is_ready and in_features % 64 == 0,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=tile.m == 1,  # Otherwise each tile would round in its own places.
    )
    return epilogue[0]


def lora_hidden(x: Tensor, linears: Sequence[Linear]) -> Tensor | None:
    """Multiply `x` by the A matrix of each linear's adapter. Returns [splits, rows, all ranks]."""
    lora_a = [Linear(each.adapters[0].a, None, torch.float32) for each in linears if each.adapters]
    if not lora_a:
        return None
    return gemm(x, lora_a, tiles.narrow_tile(len(x), x.shape[1], runtime.gpu_properties(x.device)))


def _suit_tma(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether the copy engine can read them: every row has to begin at a multiple of 16 bytes."""
    return len(weights) <= MAX_DESCRIBED_WEIGHTS and all(
        matrix.numel() and (matrix.data_ptr() | x.shape[1] * matrix.itemsize) % 16 == 0
        for matrix in (x, *weights)
    )


def _describe(matrix: Tensor, tile_rows: int, tile_k: int) -> Any:
    shape = matrix.shape
    return runtime.TensorDescriptor(matrix, shape, (shape[1], 1), [tile_rows, tile_k])


@jit("num_rows")
def _gemm(
    x: tl.tensor,
    weights: tl.tuple,
    x_descriptor: tl.tensor,
    descriptor_0: tl.tensor,
    descriptor_1: tl.tensor,
    descriptor_2: tl.tensor,
    descriptor_3: tl.tensor,
    weight_scales: tl.tuple,
    norm: tl.tuple,
    epilogue: tl.tuple,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
    K: tl.constexpr,
    K_SPAN: tl.constexpr,
    OUTPUT_TILES: tl.constexpr,
    MASK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    NUM_SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
    PREFETCHED: tl.constexpr,
    HANDOVER: tl.constexpr,
    USE_PDL: tl.constexpr,
    X_IS_READY: tl.constexpr,
) -> None:
    """PREFETCHED and HANDOVER are counted in inputs."""
    GATED: tl.constexpr = PLAN.activation is not None
    TILE_M: tl.constexpr = TILE.m
    TILE_N: tl.constexpr = TILE.n
    TILE_K: tl.constexpr = TILE.k
    row_tile, output_tile = tile_of_program(num_rows, OUTPUT_TILES, TILE_M)
    part, tile, size, first_column = find_part(output_tile, PLAN, TILE_N)
    weight = weights[0] if GATED else pick(weights, part)
    n_offsets = tile * TILE_N + tl.arange(0, TILE_N)
    n_mask = n_offsets < size if MASK_N else tl.full((TILE_N,), True, tl.int1)
    m_offsets = row_tile * TILE_M + tl.arange(0, TILE_M)

    if weight_scales[0] is not None:  # Loaded here, while the kernel before is still running.
        weight_scale = weight_scales[0] if GATED else pick(weight_scales, part)
        channel_scales = tl.load(weight_scale + n_offsets, n_mask, 0.0)[:, None]
        up_channel_scales = (
            tl.load(weight_scales[1] + n_offsets, n_mask, 0.0)[:, None] if GATED else 1.0
        )

    starts = n_offsets.to(tl.int64)[:, None] * K
    weight_rows, up_rows = weight + starts, weights[len(weights) - 1] + starts
    if TILE_M == 1:
        acc, up_acc = gemv_main_loop(
            x + row_tile * K, weight_rows, up_rows, n_mask, norm, K, GATED, TILE_K, USE_PDL
        )
    else:
        begin = tl.program_id(2) * K_SPAN
        handover = None
        if USE_PDL:
            _prefetch_rows(weight, tile * TILE_N, size, begin, K, min(PREFETCHED, K_SPAN), TILE)
            if GATED:
                _prefetch_rows(weights[1], tile * TILE_N, size, begin, K, min(PREFETCHED, K), TILE)
            handover = begin + max(K_SPAN - HANDOVER, 0) // TILE_K * TILE_K
            if not X_IS_READY:
                gdc_wait()
        if x_descriptor is None:
            rows = x + m_offsets.to(tl.int64)[:, None] * K
        else:
            rows = (x_descriptor, row_tile * TILE_M)
            descriptors = (descriptor_0, descriptor_1, descriptor_2, descriptor_3)[: len(weights)]
            weight_rows = (descriptor_0 if GATED else pick(descriptors, part), tile * TILE_N)
            up_rows = (descriptors[len(weights) - 1], tile * TILE_N)
        # Four accumulators would leave room only for a small tile, so gate and up then take turns.
        TOGETHER: tl.constexpr = GATED and NUM_SEGMENTS == 1
        acc, up_acc = gemm_main_loop(
            rows, m_offsets < num_rows, weight_rows, up_rows, n_mask, begin, begin + K_SPAN,
            K, TOGETHER, TILE_K, 0, 0, x_descriptor is not None, PRECISION, NUM_SEGMENTS, handover,
            X_IS_READY,
        )  # fmt: skip
        if GATED and not TOGETHER:
            up_acc = gemm_main_loop(
                rows, m_offsets < num_rows, up_rows, up_rows, n_mask, begin, begin + K_SPAN,
                K, False, TILE_K, 0, 0, x_descriptor is not None, PRECISION, NUM_SEGMENTS,
                None, X_IS_READY,
            )[0]  # fmt: skip
        if USE_PDL and X_IS_READY:  # The kernel before may still be reading the result's memory.
            gdc_wait()

    if weight_scales[0] is not None:
        acc, up_acc = acc * channel_scales, up_acc * up_channel_scales

    finish(acc, up_acc, epilogue, part, first_column, n_offsets, n_mask, m_offsets, num_rows, PLAN)


@jit()
def _prefetch_rows(
    weight: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    begin: tl.tensor,
    K: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Bring COUNT inputs' weights into L2, two lines of each of the tile's rows at a time."""
    LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
    index = tl.arange(0, 2 * TILE.n)
    rows = weight + tl.minimum(first_row + index // 2, num_rows - 1).to(tl.int64) * K
    for start in tl.range(0, COUNT // (2 * LINE) * (2 * LINE), 2 * LINE, num_stages=1):
        prefetch(rows + tl.minimum(begin + start + index % 2 * LINE, K - 1))
