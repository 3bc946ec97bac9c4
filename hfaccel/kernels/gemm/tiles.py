"""Tile sizes for GEMV and GEMM, measured on Hopper and reduced to fit smaller cards.

Autotuning would slow the user's first call, so these are fixed rules.
"""

import functools
from typing import NamedTuple

import torch

from hfaccel.kernels.runtime import GPUProperties, ceil_div, next_power_of_two

MAX_SPLIT_TILE_K = 256


class GemmProblem(NamedTuple):
    out_features: int
    in_features: int
    weight_dtype: torch.dtype
    dtype: torch.dtype  # What they are multiplied in.
    gated: bool  # A program reads a gate's rows and an up projection's.
    allow_split_k: bool
    in_segments: bool = False  # A program has a second accumulator, and takes one matrix at a time.


class GemmTile(NamedTuple):
    """One program's share of an [m, k] input times an [n, k] weight."""

    m: int
    n: int
    k: int
    num_warps: int
    num_stages: int
    split_k: int = 1  # Programs that each sum a part of k.


# Tiles for tensor cores, and the nanoseconds that one program takes for each input.
_TILES = {
    GemmTile(16, 64, 256, 4, 4): 1.8,
    GemmTile(32, 64, 256, 4, 4): 2.0,
    GemmTile(64, 64, 128, 4, 5): 2.7,
    GemmTile(128, 64, 128, 4, 4): 3.8,
    GemmTile(128, 128, 64, 8, 5): 5.6,
    GemmTile(256, 128, 64, 8, 4): 9.3,
}
_GATED_TILES = {
    GemmTile(16, 64, 64, 4, 4): 2.6,
    GemmTile(32, 64, 64, 4, 4): 2.8,
    GemmTile(64, 64, 64, 4, 4): 3.4,
    GemmTile(128, 64, 64, 4, 6): 5.2,
    GemmTile(128, 128, 64, 8, 4): 9.3,
}


def split_of(out_features: int, in_features: int, itemsize: int, gpu: GPUProperties) -> int:
    """Count the splits of a product with too few outputs for the card.

    They set the order of the sum, so the rows have no say. `itemsize` is the bytes per weight.
    """
    tiles_per_sm = out_features / 64 / gpu.num_sms
    if tiles_per_sm > 0.5 or in_features < 1024:
        return 1
    # A split costs prefill a few per cent. A square half-precision matrix gains too little.
    return 2 if itemsize == 1 or tiles_per_sm <= 0.25 or in_features > out_features else 1


def span_of_split(in_features: int, split_k: int) -> int:
    """Count a split's inputs. They are whole tiles, for any tile."""
    if split_k == 1:
        return in_features
    return ceil_div(in_features, MAX_SPLIT_TILE_K * split_k) * MAX_SPLIT_TILE_K


@functools.lru_cache(1024)
def gemm_tile(rows: int, problem: GemmProblem, gpu: GPUProperties) -> GemmTile:
    """Choose a tile for tensor cores."""
    itemsize = problem.weight_dtype.itemsize
    split_k = 1
    if problem.allow_split_k:
        split_k = split_of(problem.out_features, problem.in_features, itemsize, gpu)
    if itemsize == 1:  # With smaller tiles, Hopper would sum converted weights in another order.
        tile = GemmTile(min(max(next_power_of_two(rows), 16), 128), 64, 64, 4, 4, split_k)
    elif rows <= 8:
        tile = _few_rows_tile(problem, gpu)._replace(split_k=split_k)
    else:
        tile = _fastest_tile(rows, split_k, problem, gpu)
    return _fitted(tile, problem, gpu)


def _few_rows_tile(problem: GemmProblem, gpu: GPUProperties) -> GemmTile:
    """A warp's sum is one chain of instructions, so each warp gets as few outputs as it can."""
    is_narrow = problem.out_features <= 32 * gpu.num_sms and problem.in_features >= 2048
    if problem.gated and is_narrow:  # A shared expert. Its few programs each load further ahead.
        return GemmTile(8, 16, 256, num_warps=1, num_stages=4)
    if problem.gated:
        return GemmTile(8, 16, 128, num_warps=1, num_stages=3)
    if problem.out_features > 64 * gpu.num_sms:  # Several programs share an SM.
        return GemmTile(8, 16, 256, num_warps=1, num_stages=3)
    return GemmTile(8, 16, 256, num_warps=1, num_stages=4)


def _fastest_tile(rows: int, split_k: int, problem: GemmProblem, gpu: GPUProperties) -> GemmTile:
    def waves(tile: GemmTile) -> int:
        programs = ceil_div(rows, tile.m) * ceil_div(problem.out_features, tile.n) * split_k
        return ceil_div(programs, gpu.num_sms)

    times = _GATED_TILES if problem.gated and not problem.in_segments else _TILES
    most_rows = min(next_power_of_two(rows), 128 if problem.in_segments else 256)
    tile = min((x for x in times if x.m <= max(most_rows, 16)), key=lambda x: waves(x) * times[x])
    if waves(tile) > 1 and tile.m <= 64 and tile.k > 64:  # Then two programs share an SM.
        tile = tile._replace(k=tile.k // 2, num_stages=4)
    return tile._replace(split_k=split_k)


def _fitted(tile: GemmTile, problem: GemmProblem, gpu: GPUProperties) -> GemmTile:
    """Reduce a tile to the weight's size, and until three stages fit in shared memory."""
    num_matrices = 2 if problem.gated and not problem.in_segments else 1
    bytes_per_input = tile.n * num_matrices * problem.weight_dtype.itemsize + 2 * tile.m
    room = gpu.shared_memory - 1024  # For the pipeline's barriers.
    tile_k = min(tile.k, max(next_power_of_two(problem.in_features), 32))
    tile_k = min(tile_k, 128) if problem.in_segments else tile_k  # It divides a segment.
    while 3 * bytes_per_input * tile_k > room:
        tile_k //= 2
    num_stages = min(tile.num_stages, room // (bytes_per_input * tile_k))
    return tile._replace(k=tile_k, num_stages=num_stages)


def multiply_add_tile(rows: int, problem: GemmProblem, gpu: GPUProperties) -> GemmTile | None:
    """Choose a tile without tensor cores, or None where torch's GEMM is faster."""
    out_features, in_features, weight_dtype, dtype, gated, *_ = problem
    if rows == 1:
        return gemv_tile(out_features, in_features, weight_dtype.itemsize, gated, gpu)
    if rows > 16 or weight_dtype == dtype == torch.float16:  # torch's has Turing's tensor cores.
        return None
    return GemmTile(
        m=max(next_power_of_two(rows), gpu.min_dot_rows),
        n=64 if out_features >= 64 * gpu.num_sms else 32,
        k=min(gpu.dot_depth(64), max(next_power_of_two(in_features), 16)),
        num_warps=4,
        num_stages=3,
    )


def narrow_tile(rows: int, in_features: int, gpu: GPUProperties) -> GemmTile:
    """Choose the tile for outputs that are too few to fill the card: LoRA's A, or a router."""
    split_k = min(ceil_div(in_features, MAX_SPLIT_TILE_K), 16)
    m, num_warps = (8, 1) if rows <= 8 else (32, 2)
    # `split_dot` sums a tile's small terms first, so the tile's depth sets the order.
    return GemmTile(m, 16, gpu.dot_depth(64), num_warps, num_stages=5, split_k=split_k)


def gemv_tile(
    out_features: int, in_features: int, itemsize: int, gated: bool, gpu: GPUProperties
) -> GemmTile:
    """Choose the tile for one row. `itemsize` is the bytes per weight."""
    if out_features < 4 * gpu.num_sms:  # Few programs, so wide ones.
        return GemmTile(1, 1, min(next_power_of_two(in_features), 4096), num_warps=8, num_stages=1)
    if itemsize == 2 and in_features % 1024 == 512 and out_features >= in_features:
        # Longer tiles would leave half of the last one empty.
        is_tall = gated or out_features > 128 * gpu.num_sms
        return GemmTile(1, 2, 512, 2, 1) if is_tall else GemmTile(1, 8, 512, 4, 1)
    tile_n = 2
    tile_k = 1024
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
