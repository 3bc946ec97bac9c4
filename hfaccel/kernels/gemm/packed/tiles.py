"""Tile sizes for packed weights, measured on an H200."""

from typing import NamedTuple

from hfaccel.kernels.gemm.packed.weight import PackedWeight
from hfaccel.kernels.runtime import GPUProperties, ceil_div, next_power_of_two

# Each 32 rows unpack the weights anew. With more, unpacking them once for torch's GEMM is faster.
MAX_PACKED_ROWS = 192


class PackedTile(NamedTuple):
    """One program's share of a product; see `main_loop`."""

    m: int  # 8, 16 or 32 rows.
    rows: int  # A thread's outputs, of each matrix.
    warps_n: int
    warps_k: int
    depth: int  # The runs that a thread loads ahead.
    split_k: int = 1
    eager: bool = False  # See `pdl_wait`.

    @property
    def n(self) -> int:
        return 8 * self.rows * self.warps_n

    @property
    def num_warps(self) -> int:
        return self.warps_n * self.warps_k


def packed_tile(
    rows: int,
    weight: PackedWeight,
    sizes: tuple[int, ...],
    gated: bool,
    allow_split_k: bool,
    gpu: GPUProperties,
) -> PackedTile:
    """Choose the tile for weights of one kind, with these numbers of outputs."""
    m = min(max(next_power_of_two(rows), 8), 32)
    tile = PackedTile(m, 2 if m == 8 else 4, 1, 4, 2)
    return fitted(tile, weight, sizes)


def packed_expert_tile(rows: float | None, weight: PackedWeight, gated: bool) -> PackedTile:
    """Choose the tile for `rows` per expert on average; None stands for any prefill."""
    m = 32 if rows is None or rows > 10 else 16 if rows > 4 else 8
    return fitted(PackedTile(m, 2 if gated else 4, 1, 4, 2), weight, weight.shape[:1])


def fitted(tile: PackedTile, weight: PackedWeight, sizes: tuple[int, ...]) -> PackedTile:
    """Reduce a tile until it divides the outputs, and has inputs for all its warps."""
    tile = tile._replace(rows=max(tile.rows, weight.format.min_rows))
    while any(size % tile.n for size in sizes):
        halved = "warps_n" if tile.warps_n > 1 else "rows"
        tile = tile._replace(**{halved: getattr(tile, halved) // 2})
    chunks = ceil_div(weight.shape[1], 128)
    split_k = max(min(tile.split_k, chunks // (tile.warps_k * tile.depth)), 1)
    split_k = ceil_div(chunks, ceil_div(chunks, split_k))  # None is empty.
    warps_k = min(tile.warps_k, max(next_power_of_two(chunks), 2))
    depth = min(tile.depth, ceil_div(chunks, warps_k))
    return tile._replace(warps_k=warps_k, depth=depth, split_k=split_k)
