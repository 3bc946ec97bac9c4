"""Tile sizes for experts, measured on Hopper cards and reduced to fit smaller ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.gemm.tiles import GemmTile, gemv_tile
from hfaccel.kernels.gemm.weights import DeepSpeedFPWeight, Weight, storage_of
from hfaccel.kernels.runtime import GPUProperties, next_power_of_two


class ExpertProblem(NamedTuple):
    """One of the two products."""

    weight: Weight  # One expert's gate or down, [out_features, in_features].
    dtype: torch.dtype  # What it is multiplied in.
    transposed: bool  # Its outputs are contiguous, not its inputs.
    gated: bool  # Each output takes a row of up as well.


def one_token_tile(problem: ExpertProblem, gpu: GPUProperties) -> GemmTile:
    """Choose the tile for one token's experts."""
    weight, _, transposed, gated = problem
    out_features, in_features = weight.shape
    itemsize = storage_of(weight).values.itemsize
    if transposed:  # Few programs, each reading 128 bytes of every row, so their loads are staged.
        tile_n, tile_k = (32, 128 // itemsize) if gated else (64, 256 // itemsize)
        return _fitted(GemmTile(gpu.min_dot_rows, tile_n, tile_k, 4, num_stages=4), problem, gpu)
    if gpu.sums_in_order(problem.dtype):
        return grouped_tile(1, problem, gpu)
    if isinstance(weight, DeepSpeedFPWeight):  # These take many registers.
        tile = GemmTile(1, 1, 1024, num_warps=4, num_stages=1)
    elif itemsize == 1 or in_features > 2048:
        tile = gemv_tile(out_features, in_features, itemsize, gated, gpu)
    elif gated:
        tile = GemmTile(1, 1, 1024, num_warps=4, num_stages=1)
    else:  # Small programs, so that most hold their first weights before the input is ready.
        tile_n, tile_k = (8, 256) if in_features <= 512 else (4, 512)
        tile = GemmTile(1, tile_n, tile_k, num_warps=1, num_stages=1)
    return tile._replace(k=min(tile.k, next_power_of_two(in_features)))


def grouped_tile(rows: float | None, problem: ExpertProblem, gpu: GPUProperties) -> GemmTile:
    """Choose the tile for `rows` per expert on average; None stands for any prefill."""
    weight = problem.weight
    gated = problem.gated
    itemsize = _staged_itemsize(problem, gpu)
    deepspeed_fp = isinstance(weight, DeepSpeedFPWeight)
    if rows is not None and not gpu.has_fast_dot:
        tile = GemmTile(min(max(next_power_of_two(int(2 * rows)), 2), 16), 64, 64, 4, 1)
    elif not gpu.has_fast_dot:
        tile = GemmTile(32, 64, 16, num_warps=4, num_stages=1)
    elif rows is None and itemsize == 2 and deepspeed_fp:
        tile = GemmTile(128, 64, 64, num_warps=4, num_stages=1)
    elif rows is None and itemsize == 2 and gpu.capability >= 90:
        tile = GemmTile(128, 128 if gated else 256, 64, num_warps=8, num_stages=4)
    elif rows is None or rows > 24:
        tile = GemmTile(64, 64, 128 // itemsize, num_warps=4, num_stages=4)
    else:
        tile = GemmTile(16 if rows <= 4 else 32, 64, 256 // itemsize, num_warps=4, num_stages=3)
        if deepspeed_fp:
            tile = tile._replace(k=2 * tile.k, num_warps=8)
        elif isinstance(weight, Tensor) and gated:
            tile = tile._replace(n=32)
        elif isinstance(weight, Tensor) and weight.shape[1] > 4096:
            tile = tile._replace(num_stages=5)
    # Staging DeepSpeed's weights, each with its scale, costs more than it hides.
    return _fitted(tile._replace(num_stages=1) if deepspeed_fp else tile, problem, gpu)


def _fitted(tile: GemmTile, problem: ExpertProblem, gpu: GPUProperties) -> GemmTile:
    """Reduce a tile to the weight's size and to the card's shared memory."""
    tile_k = min(gpu.dot_depth(tile.k), max(next_power_of_two(problem.weight.shape[1]), 16))
    stage_bytes = (tile.n * (1 + problem.gated) + tile.m) * tile_k * _staged_itemsize(problem, gpu)
    num_stages = min(tile.num_stages, gpu.shared_memory // stage_bytes)
    return tile._replace(k=tile_k, num_stages=num_stages)


def _staged_itemsize(problem: ExpertProblem, gpu: GPUProperties) -> int:
    return gpu.dot_itemsize(max(storage_of(problem.weight).values.itemsize, problem.dtype.itemsize))
