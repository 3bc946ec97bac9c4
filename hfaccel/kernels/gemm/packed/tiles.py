"""Tile sizes for packed weights, measured on Hopper cards."""

import math
from typing import NamedTuple

import torch

from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.kernels.gemm.tiles import GemmTile, split_of
from hfaccel.kernels.runtime import GPUProperties, ceil_div, next_power_of_two

# Each 32 rows unpack the weights anew. With more, unpacking them once is faster.
MAX_PACKED_ROWS = 192


class PackedTile(NamedTuple):
    """One program's share of a product; see `main_loop`."""

    m: int  # 8, 16 or 32 rows.
    rows: int  # A thread's outputs, of each matrix.
    warps_n: int
    warps_k: int  # It sets the order of the sum, so it never depends on the rows.
    depth: int  # The runs that a thread loads ahead.

    @property
    def split_k(self) -> int:
        return 1

    @property
    def n(self) -> int:
        return 8 * self.rows * self.warps_n

    @property
    def num_warps(self) -> int:
        return self.warps_n * self.warps_k


def max_packed_rows(dtype: torch.dtype, gpu: GPUProperties) -> int:
    """Turing multiplies bf16 without tensor cores; see `turing`."""
    return MAX_PACKED_ROWS if gpu.has_fast_dot or dtype == torch.float16 else 8


def packed_tile(rows: int, weight: PackedWeight, sizes: tuple[int, ...], gated: bool) -> PackedTile:
    """Choose the tile for weights of one kind, with these numbers of outputs."""
    m = min(max(next_power_of_two(rows), 8), 32)
    if weight.packing.kind == "awq":  # It takes 64 outputs to use all of a memory sector.
        tile = PackedTile(m, 4, 2 if gated or m == 8 else 1, 4 if gated else 8, 1)
    elif m > 8:
        tile = PackedTile(m, 4, 1, 4, 1) if gated else PackedTile(m, 4, 1, 8, 2)
    elif gated:
        tile = PackedTile(m, 2, 1, 4, weight.packing.bits // 4)
    else:
        tile = PackedTile(m, 2, 1, 8, 2 if weight.format.min_rows > 2 else 4)
    return fitted(tile, weight, sizes)


def eight_bit_tile(
    rows: int | None,
    weight: PackedWeight,
    sizes: tuple[int, ...],
    gated: bool,
    allow_split_k: bool,
    gpu: GPUProperties,
) -> GemmTile:
    """Choose the tile for quantised activations; None stands for any prefill."""
    assert weight.activations
    groups = math.gcd(weight.packing.group_size, weight.activations.group_size)
    if rows is not None:
        m = min(max(next_power_of_two(rows), 16), 64)
        tile = GemmTile(m, 64, 128, 4, 4 if gated and m > 16 else 6)
    elif groups:  # Scaling each tile's sum takes more registers.
        tile = GemmTile(64, 64 if gated else 128, 128, num_warps=4, num_stages=4)
    else:
        tile = GemmTile(128, 64 if gated else 128, 128, num_warps=4, num_stages=3)
    tile_n = math.gcd(tile.n, *sizes)
    tile_k = math.gcd(tile.k, groups)  # It sets the order of the sum.
    tile_k = min(tile_k, next_power_of_two(weight.shape[1]))
    split_k = split_of(sizes[0], weight.shape[1], 1, gpu) if allow_split_k else 1
    stage_bytes = (tile_n * (1 + gated) + tile.m) * tile_k
    # Cards without FP8 tensor cores also hold a stage of both operands in fp16.
    num_stages = min(tile.num_stages, gpu.shared_memory // stage_bytes - (gpu.capability < 90))
    return tile._replace(n=tile_n, k=tile_k, num_stages=num_stages, split_k=split_k)


def packed_expert_tile(
    rows: float | None, weight: PackedWeight, gated: bool, max_rows: int
) -> PackedTile:
    """Choose the tile for `rows` per expert on average; None stands for any prefill."""
    m = min(32 if rows is None or rows > 10 else 16 if rows > 4 else 8, max_rows)
    own_rows = 2 if gated else 4
    warps_k = 4 if weight.shape[1] > 1024 else 2
    if m == 32:
        tile = PackedTile(m, 2 * own_rows, 1, warps_k, 1)
    elif rows is not None and rows < 1:
        tile = PackedTile(m, 2, 1, warps_k, 1 if gated else 2)
    else:
        tile = PackedTile(m, own_rows, 1, warps_k, 1)
    return fitted(tile, weight, weight.shape[:1])


def fitted(tile: PackedTile, weight: PackedWeight, sizes: tuple[int, ...]) -> PackedTile:
    """Reduce a tile until it divides the outputs, and has inputs for all its warps."""
    tile = tile._replace(rows=max(tile.rows, weight.format.min_rows))
    while any(size % tile.n for size in sizes):
        halved = "warps_n" if tile.warps_n > 1 else "rows"
        tile = tile._replace(**{halved: getattr(tile, halved) // 2})
    chunks = ceil_div(weight.shape[1], 128)
    warps_k = min(tile.warps_k, max(next_power_of_two(chunks), 2))
    depth = min(tile.depth, ceil_div(chunks, warps_k))
    return tile._replace(warps_k=warps_k, depth=depth)
