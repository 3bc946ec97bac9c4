"""Tile sizes for experts, measured on an H100 and reduced to fit smaller cards."""

from hfaccel.kernels.gemm.tiles import GemmTile, gemv_tile
from hfaccel.kernels.runtime import GPUProperties, next_power_of_two


def expert_gemv_tile(
    out_features: int,
    in_features: int,
    itemsize: int,
    deepspeed_fp: bool,
    swiglu: bool,
    gpu: GPUProperties,
) -> GemmTile:
    """Choose the tile for one token's experts. DeepSpeed's formats take many registers."""
    if deepspeed_fp:
        return GemmTile(1, 1, min(next_power_of_two(in_features), 1024), num_warps=4, num_stages=1)
    return gemv_tile(out_features, in_features, itemsize, swiglu, gpu)


def expert_gemm_tile(
    rows: float | None,
    in_features: int,
    itemsize: int,
    deepspeed_fp: bool,
    swiglu: bool,
    gpu: GPUProperties,
) -> GemmTile:
    """Choose the tile for `rows` per expert on average; None stands for any prefill."""
    if rows is None and itemsize == 2 and deepspeed_fp:
        tile = GemmTile(128, 64, 64, num_warps=4, num_stages=1)
    elif rows is None and itemsize == 2 and gpu.major >= 9:
        tile = GemmTile(128, 128 if swiglu else 256, 64, num_warps=8, num_stages=4)
    elif rows is None or rows > 24:
        tile = GemmTile(64, 64, 128 // itemsize, num_warps=4, num_stages=4)
    else:
        tile_k, num_warps = (512 // itemsize, 8) if deepspeed_fp else (256 // itemsize, 4)
        tile = GemmTile(16 if rows <= 4 else 32, 64, tile_k, num_warps, num_stages=3)
    tile_k = min(tile.k, max(next_power_of_two(in_features), 16))
    stage_bytes = (tile.n * (1 + swiglu) + tile.m) * tile_k * itemsize
    # Staging DeepSpeed's weights, each with its scale, costs more than it hides.
    num_stages = 1 if deepspeed_fp else min(tile.num_stages, gpu.shared_memory // stage_bytes)
    return tile._replace(k=tile_k, num_stages=num_stages)
