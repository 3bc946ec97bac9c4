"""Groups a routing's pairs into row tiles, each of which belongs to one expert."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import jit, pdl_wait, tl


class RowTiles(NamedTuple):
    """As many tiles as any routing could need. The spare ones lie among the others."""

    experts: Tensor  # [tiles] int32; -1 for a spare tile.
    sizes: Tensor  # [tiles] int32; the rows in use.
    pairs: Tensor  # [tiles, tile_m] int32; not written past a tile's size.


def group_by_expert(topk_ids: Tensor, num_experts: int, tile_m: int, few_pairs: bool) -> RowTiles:
    """Put each expert's pairs into consecutive tiles of `tile_m` rows."""
    num_pairs = topk_ids.numel()
    num_tiles = num_pairs // tile_m + min(num_experts, num_pairs)
    empty = topk_ids.new_empty
    row_tiles = RowTiles(empty(num_tiles), empty(num_tiles), empty(num_tiles, tile_m))
    use_pdl = runtime.gpu_properties(topk_ids.device).supports_pdl
    _group_by_expert[(num_experts,)](
        topk_ids,
        *row_tiles,
        num_pairs,
        num_tiles,
        TILE_M=tile_m,
        TILE=512 if few_pairs else 4096,
        USE_PDL=use_pdl,
        num_warps=4 if few_pairs else 8,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return row_tiles


@jit("num_pairs", "num_tiles")
def _group_by_expert(
    topk_ids: tl.tensor,
    tile_experts: tl.tensor,
    tile_sizes: tl.tensor,
    tile_pairs: tl.tensor,
    num_pairs: tl.tensor,
    num_tiles: tl.tensor,
    TILE_M: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    expert, offsets = tl.program_id(0), tl.arange(0, TILE)
    pdl_wait(USE_PDL, is_eager=False)

    # Each offset keeps its own count, so that one scan says where all of its pairs go.
    earlier, mine = tl.zeros((TILE,), tl.int32), tl.zeros((TILE,), tl.int32)
    for start in range(0, num_pairs, TILE):
        choice = tl.load(topk_ids + start + offsets, start + offsets < num_pairs, -1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
        mine += (choice == expert).to(tl.int32)
    num_earlier, num_mine = tl.sum(earlier), tl.sum(mine)
    first = _tiles_before(expert, num_earlier, TILE_M)
    row = first * TILE_M + tl.cumsum(mine) - mine
    for start in range(0, num_pairs, TILE):
        is_mine = tl.load(topk_ids + start + offsets, start + offsets < num_pairs, -1) == expert
        tl.store(tile_pairs + row, start + offsets, is_mine)
        row += is_mine.to(tl.int32)

    end = _tiles_before(expert + 1, num_earlier + num_mine, TILE_M)
    if expert == tl.num_programs(0) - 1:
        end = num_tiles
    for start in range(first, end, 128):
        tile = start + tl.arange(0, 128)
        size = tl.minimum(num_mine - (tile - first) * TILE_M, TILE_M)
        tl.store(tile_experts + tile, tl.where(size > 0, expert, -1), tile < end)
        tl.store(tile_sizes + tile, size, tile < end)


@jit()
def _tiles_before(num_experts: tl.tensor, num_pairs: tl.tensor, TILE_M: tl.constexpr) -> tl.tensor:
    """The most tiles that so many experts can need, however they share these pairs."""
    return num_pairs // TILE_M + tl.minimum(num_experts, num_pairs)
