"""Multiplies quantised activations by `scaled_bytes` weights, on FP8 or int8 tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.eight_bit import dequantize_8bit
from hfaccel.kernels.gemm.epilogue import find_part, finish, pick, prepare_epilogue, tile_of_program
from hfaccel.kernels.gemm.packed.scaled_bytes import load_scales
from hfaccel.kernels.gemm.tiles import GemmTile, span_of_split
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.runtime import ceil_div, jit, pdl_wait, prefetch, tl


def eight_bit_gemm(
    codes: Tensor,
    scales: Tensor,
    linears: Sequence[Linear],
    tile: GemmTile,
    lora_hidden: Tensor | None = None,
    *,
    activation: Activation | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Do as `gemm` does, for the result of `quantize_activations`.

    `tile.n` divides each linear's outputs, and `tile.k` divides the groups of both operands.
    """
    num_rows, in_features = codes.shape
    weights: list[Any] = [linear.weight for linear in linears]
    epilogue, plan = prepare_epilogue(codes, linears, tile.split_k, lora_hidden, activation, add_to)
    output_tiles = plan.output_tiles(tile.n)
    use_pdl = runtime.gpu_properties(codes.device).supports_pdl
    _eight_bit_gemm[(output_tiles * ceil_div(num_rows, tile.m), 1, tile.split_k)](
        codes,
        scales,
        tuple(weight.tensors for weight in weights),
        epilogue,
        num_rows,
        PLAN=plan,
        K=in_features,
        PACKING=weights[0].packing,
        INPUT_GROUP=weights[0].activations.group_size,
        OUTPUT_TILES=output_tiles,
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile.k,
        K_SPAN=span_of_split(in_features, tile.split_k),
        USE_PDL=use_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=use_pdl,
        enable_fp_fusion=False,
    )
    return epilogue[0]


@jit("num_rows")
def _eight_bit_gemm(
    codes: tl.tensor,
    scales: tl.tensor,
    weights: tl.tuple,
    epilogue: tl.tuple,
    num_rows: tl.tensor,
    PLAN: tl.constexpr,
    K: tl.constexpr,
    PACKING: tl.constexpr,
    INPUT_GROUP: tl.constexpr,
    OUTPUT_TILES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    K_SPAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GATED: tl.constexpr = PLAN.activation is not None
    row_tile, output_tile = tile_of_program(num_rows, OUTPUT_TILES, TILE_M)
    part, tile, _, first_column = find_part(output_tile, PLAN, TILE_N)
    matrix, up_matrix = weights[0] if GATED else pick(weights, part), weights[len(weights) - 1]
    m_offsets = row_tile * TILE_M + tl.arange(0, TILE_M)
    m, n = tl.minimum(m_offsets, num_rows - 1).to(tl.int64), tile * TILE_N + tl.arange(0, TILE_N)
    begin = tl.program_id(2) * K_SPAN
    if USE_PDL and TILE_M <= 64:
        lines = n[:, None] * K + tl.minimum(begin + tl.arange(0, 8) * 128, K - 1)[None, :]
        prefetch(matrix[0] + lines)
        if GATED:
            prefetch(up_matrix[0] + lines)
    pdl_wait(USE_PDL, is_eager=False)

    has_groups: tl.constexpr = INPUT_GROUP != 0 or PACKING.group_size != 0
    sums_integers: tl.constexpr = PACKING.kind == "int8" and not has_groups
    acc = tl.zeros((TILE_N, TILE_M), tl.int32 if sums_integers else tl.float32)
    up_acc = acc
    for start in range(begin, tl.minimum(begin + K_SPAN, K), TILE_K):
        x = tl.trans(_load_codes(codes + m[:, None] * K, start, K, TILE_K))
        factors = (
            None
            if INPUT_GROUP == 0
            else tl.load(scales + m * (K // INPUT_GROUP) + start // INPUT_GROUP)[None, :]
        )
        acc = _add_product(acc, matrix, n, start, x, factors, K, PACKING)
        if GATED:
            up_acc = _add_product(up_acc, up_matrix, n, start, x, factors, K, PACKING)
    acc, up_acc = acc.to(tl.float32), up_acc.to(tl.float32)
    if INPUT_GROUP == 0:
        token_scales = tl.load(scales + m)[None, :]
        acc, up_acc = acc * token_scales, up_acc * token_scales
    if PACKING.group_size == 0:
        acc *= load_scales(matrix, n, 0, K, PACKING).to(tl.float32)[:, None]
        if GATED:
            up_acc *= load_scales(up_matrix, n, 0, K, PACKING).to(tl.float32)[:, None]
    n_mask = tl.full((TILE_N,), True, tl.int1)
    finish(acc, up_acc, epilogue, part, first_column, n, n_mask, m_offsets, num_rows, PLAN)


@jit()
def _load_codes(
    rows: tl.tensor, start: tl.tensor, K: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    k = tl.multiple_of(start, TILE_K) + tl.arange(0, TILE_K)[None, :]
    has_fp8: tl.constexpr = tl.target_info.cuda_capability_geq(8, 9)
    if has_fp8 and rows.dtype.element_ty == tl.uint8:
        rows = rows.to(tl.pointer_type(tl.float8e4nv))
    codes = tl.load(rows + k) if tl.constexpr(K) % TILE_K == 0 else tl.load(rows + k, k < K, 0.0)
    return dequantize_8bit(codes, tl.float16) if codes.dtype == tl.uint8 else codes


@jit()
def _add_product(
    acc: tl.tensor,
    matrix: tl.tuple,
    n: tl.tensor,
    start: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    K: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tensor:
    """Add one tile's product. `factors` are the input's scales, if it has groups."""
    codes = _load_codes(matrix[0] + n[:, None] * K, start, K, x.shape[0])
    if factors is not None or PACKING.group_size != 0:
        product = tl.dot(codes, x).to(tl.float32)
        if PACKING.group_size != 0:
            product *= load_scales(matrix, n, tl.cast(start, tl.int32), K, PACKING).to(tl.float32)[
                :, None
            ]
        acc = acc + product if factors is None else tl.fma(product, factors, acc)
    elif x.dtype == tl.int8:
        acc = tl.dot(codes, x, acc, out_dtype=tl.int32)
    else:  # Hopper's FP8 sums keep only about 14 bits, so each tile's is added in fp32.
        acc = tl.dot(codes, x, acc, max_num_imprecise_acc=min(x.shape[0], 128))
    return acc
