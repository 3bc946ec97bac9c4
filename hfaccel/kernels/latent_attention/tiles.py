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
    def num_splits(heads: int, programs_per_sm: int) -> int:
        programs = num_tokens * ceil_div(dims.num_heads, heads)
        return min(max(programs_per_sm * gpu.num_sms // programs, 1), 128)

    if not gpu.has_fast_dot:
        return AttendTile(4, 16, 8, 1, num_splits(4, 2))
    if padded(dims.latent) * itemsize > 1024:
        return AttendTile(16, 16, 8, 1, num_splits(16, 2))
    # The accumulators of more than 64 heads do not fit in an SM's registers.
    if num_tokens > 8 and dims.num_heads > 32 and gpu.shared_memory > 200 * 1024:
        return AttendTile(64, 32, 8, 3, num_splits(64, 1))
    if num_tokens > 8 and dims.num_heads > 16:
        return AttendTile(32, 32, 4, 2, num_splits(32, 2))
    # With few rows a split is about one tile long, and there is nothing to pipeline.
    return AttendTile(16, 32, 4, 2 if num_tokens <= 8 else 3, num_splits(16, 2))


def project_tile(
    num_tokens: int, dims: LatentDims, itemsize: int, gpu: GPUProperties
) -> ProjectTile:
    """Choose a tile. The more tokens there are, the fewer splits each one has."""
    num_outputs = num_tokens * dims.num_heads
    rows, value = 32, 32 if num_outputs <= 32 else 64
    if gpu.dot_itemsize(itemsize) == 4:
        rows = value = 16 if gpu.has_fast_dot else 8
    tokens = min(next_power_of_two(ceil_div(num_outputs, 128)), rows)
    return ProjectTile(tokens, rows // tokens, min(value, padded(dims.value)))


def prefill_tile(dims: LatentDims, itemsize: int, gpu: GPUProperties) -> PrefillTile:
    is_wide = max(dims.nope, dims.value) > 128
    if gpu.dot_itemsize(itemsize) == 4:
        return PrefillTile(32, 16 if is_wide else 32, 4, 1)
    if is_wide:
        return PrefillTile(64, 32, 4, 2)
    if gpu.shared_memory < 200 * 1024:
        return PrefillTile(64, 64, 4, 2)
    return PrefillTile(128, 64, 8, 3)
