"""Tile sizes for latent attention, measured on an H200 and reduced to fit smaller cards."""

from typing import NamedTuple

from hfaccel.kernels.attention.tiles import PrefillTile
from hfaccel.kernels.latent_attention.operands import LatentDims
from hfaccel.kernels.runtime import GPUProperties, ceil_div, next_power_of_two

LARGEST_DIMS = LatentDims(num_heads=128, latent=512, rope=64, nope=256, value=256)


class AbsorbTile(NamedTuple):
    tokens: int
    latent: int


class AttendTile(NamedTuple):
    heads: int
    kv: int
    num_warps: int
    num_stages: int
    num_splits: int  # The most programs that share one row's context.


class ProjectTile(NamedTuple):
    tokens: int
    splits: int
    value: int


def kernels_fit(dims: LatentDims) -> bool:
    """Whether the kernels fit every card's shared memory at these sizes."""
    return all(size <= largest for size, largest in zip(dims, LARGEST_DIMS, strict=True))


def padded(size: int) -> int:
    """Round up to a size that a dot takes."""
    return max(next_power_of_two(size), 16)


def absorb_tile(num_tokens: int, dims: LatentDims, itemsize: int) -> AbsorbTile:
    is_few = num_tokens <= 16
    weight_bytes = 32768 if is_few and dims.num_heads <= 32 and itemsize == 2 else 16384
    latent = min(weight_bytes // (padded(dims.nope) * itemsize), padded(dims.latent), 128)
    return AbsorbTile(16 if is_few or itemsize == 4 else 64, latent)


def attend_tile(num_tokens: int, dims: LatentDims, itemsize: int, gpu: GPUProperties) -> AttendTile:
    num_splits = 32 if dims.num_heads <= 32 else 16 if dims.num_heads <= 64 else 8
    if not gpu.has_fast_dot:
        return AttendTile(4, 16, 8, 1, num_splits)
    if padded(dims.latent) * itemsize > 1024:
        return AttendTile(16, 16, 8, 1, num_splits)
    # The accumulators of more than 64 heads do not fit in an SM's registers.
    if num_tokens > 8 and dims.num_heads > 32 and gpu.shared_memory > 200 * 1024:
        return AttendTile(64, 32, 8, 3, num_splits)
    if num_tokens > 8 and dims.num_heads > 16:
        return AttendTile(32, 32, 4, 2, num_splits)
    return AttendTile(16, 32, 4, 3, num_splits)


def project_tile(
    num_tokens: int, dims: LatentDims, itemsize: int, gpu: GPUProperties
) -> ProjectTile:
    """Choose a tile. The splits of a round set the order of their sum, so they are fixed."""
    num_outputs = num_tokens * dims.num_heads
    rows = 32
    value = 32 if num_outputs <= 32 else 64
    if gpu.dot_itemsize(itemsize) == 4:
        rows = value = 16 if gpu.has_fast_dot else 8
    tokens = min(next_power_of_two(ceil_div(num_outputs, 128)), rows // 8)
    return ProjectTile(tokens, 8, min(value, padded(dims.value)))


def prefill_tile(dims: LatentDims, itemsize: int, gpu: GPUProperties) -> PrefillTile:
    is_wide = max(dims.nope, dims.value) > 128
    if gpu.dot_itemsize(itemsize) == 4:
        return PrefillTile(32, 16 if is_wide else 32, 4, 1)
    if is_wide:
        return PrefillTile(64, 32, 4, 2)
    if gpu.shared_memory < 200 * 1024:
        return PrefillTile(64, 64, 4, 2)
    return PrefillTile(128, 64, 8, 3)
