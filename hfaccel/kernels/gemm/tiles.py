"""Tile sizes for GEMV and skinny GEMM, measured on an H100 and reduced to fit smaller cards.

Autotuning would slow the user's first call, so these are fixed rules.
"""

from typing import NamedTuple

import torch

from hfaccel.kernels.runtime import GPUProperties, ceil_div, next_power_of_two

MAX_SKINNY_ROWS = 64
# Near 384 rows, dequantizing the whole matrix for torch's GEMM costs as little.
MAX_SKINNY_ROWS_8BIT = 256


class GemmProblem(NamedTuple):
    out_features: int
    in_features: int
    weight_dtype: torch.dtype
    dtype: torch.dtype  # What they are multiplied in.
    gated: bool  # A program reads a gate's rows and an up projection's.
    allow_split_k: bool
    saves_launches: bool = False  # It is several linears, and they have no adapters.


class GemmTile(NamedTuple):
    """One program's share of an [m, k] input times an [n, k] weight."""

    m: int
    n: int
    k: int
    num_warps: int
    num_stages: int
    split_k: int = 1  # Programs that each sum a part of k.


def gemm_tile(rows: int, problem: GemmProblem, gpu: GPUProperties) -> GemmTile | None:
    """Choose the tile for so many rows, or None where torch's GEMM is faster."""
    out_features, in_features, weight_dtype, dtype, gated, *_ = problem
    max_rows = MAX_SKINNY_ROWS_8BIT if weight_dtype.itemsize == 1 else MAX_SKINNY_ROWS
    if gpu.dot_itemsize(dtype.itemsize) == 4:  # Without tensor cores, arithmetic becomes the cost.
        max_rows = 1 if weight_dtype == dtype == torch.float16 else 16  # torch's GEMM has them.
    if rows == 1:
        return gemv_tile(out_features, in_features, weight_dtype.itemsize, gated, gpu)
    return _skinny_tile(rows, problem, gpu) if rows <= max_rows else _tall_tile(rows, problem, gpu)


def gemv_tile(
    out_features: int, in_features: int, itemsize: int, gated: bool, gpu: GPUProperties
) -> GemmTile:
    """Choose the tile for one row. `itemsize` is the bytes per weight."""
    if out_features < 4 * gpu.num_sms:  # LoRA's A matrix: few programs, so wide ones.
        return GemmTile(1, 1, min(next_power_of_two(in_features), 4096), num_warps=8, num_stages=1)
    if itemsize == 2 and in_features % 1024 == 512 and out_features >= in_features:
        # Longer tiles would leave half of the last one empty.
        is_tall = gated or out_features > 128 * gpu.num_sms
        return GemmTile(1, 2, 512, 2, 1) if is_tall else GemmTile(1, 8, 512, 4, 1)
    tile_n, tile_k = 2, 1024
    if itemsize == 1:
        tile_n, tile_k = (2, 2048) if out_features > in_features else (4, 1024)
    elif gated:
        tile_n, tile_k = (2, 2048) if in_features >= 4096 else (1, 1024)
    elif in_features >= out_features >= 12 * gpu.num_sms:
        # Few enough programs that all hold their first weights before the input is ready.
        tile_n = 8 if out_features <= 16 * gpu.num_sms else 4
        if in_features > 4096 and 16 * gpu.num_sms < out_features < 24 * gpu.num_sms:
            tile_n = 2  # Long rows on too few programs to fill the card.
    tile_k = min(next_power_of_two(in_features), tile_k)
    return GemmTile(1, tile_n, tile_k, num_warps=4, num_stages=1)


def _tall_tile(rows: int, problem: GemmProblem, gpu: GPUProperties) -> GemmTile | None:
    """Choose the tile for more rows, where one launch still beats several of torch's."""
    is_half = problem.weight_dtype.itemsize == problem.dtype.itemsize == 2
    is_hopper, is_small = gpu.shared_memory > 200 * 1024, problem.in_features <= 2048
    max_rows = 128 if problem.gated else 256
    if not (problem.saves_launches and is_half and is_hopper) or rows > max_rows:
        return None
    if rows <= 128 and not problem.gated:
        return GemmTile(64, 64, 128, 4, 5) if is_small else GemmTile(64, 64, 64, 4, 6)
    if is_small:
        return GemmTile(128, 64, 64, 4, 6)
    return GemmTile(128, 128, 64, 8, 4 if problem.gated else 5)


def _skinny_tile(rows: int, problem: GemmProblem, gpu: GPUProperties) -> GemmTile:
    out_features, in_features, weight_dtype, dtype, gated, allow_split_k, _ = problem
    itemsize = gpu.dot_itemsize(max(weight_dtype.itemsize, dtype.itemsize))
    tile_n = 64 if allow_split_k or out_features >= 16 * gpu.num_sms else 32
    tile_k, num_stages = 256 // itemsize, 3 if gated or out_features > 128 * gpu.num_sms else 5
    programs = gpu.num_sms
    if gated and itemsize == 2 and programs < out_features / tile_n < 1.5 * programs:
        tile_k, num_stages = 64, 6  # Most SMs have one program, which needs more in flight.
    if itemsize == 2 and in_features <= 2048 and not allow_split_k and out_features >= 512:
        tile_n, tile_k, num_stages = 64, 64, 6  # Short rows end before longer tiles are in flight.
    if weight_dtype.itemsize == 1 and itemsize < 4:
        # Dequantizing stalls a program, so there have to be more of them.
        tile_n, tile_k, num_stages = (32, 128, 5) if gated else (64, 256, 3)
        programs = 2 * programs // ceil_div(rows, 128)
        if allow_split_k and in_features <= 4096:  # A split ends before longer tiles are in flight.
            tile_k, num_stages = 128, 5
        if rows > MAX_SKINNY_ROWS:  # Each tile of rows dequantizes anew, so tiles are tall.
            tile_n, tile_k, num_stages = (64, 64, 4) if gated else (64, 128, 3)
    rows = min(max(next_power_of_two(rows), gpu.min_dot_rows), 128)
    tile_k, split_k = min(gpu.dot_depth(tile_k), max(next_power_of_two(in_features), 16)), 1
    if allow_split_k:
        wanted = programs // ceil_div(out_features, tile_n)
        split_k = max(min(wanted, in_features // min(4 * tile_k, 256), 4), 1)
    stage_bytes = (tile_n * (1 + gated) * weight_dtype.itemsize + rows * dtype.itemsize) * tile_k
    num_stages = min(num_stages, gpu.shared_memory // stage_bytes)
    return GemmTile(rows, tile_n, tile_k, 4, num_stages, split_k)
