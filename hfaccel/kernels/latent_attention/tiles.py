"""Tile sizes for latent attention, measured on an H200 and reduced to fit smaller cards."""

from typing import NamedTuple

from hfaccel.kernels.attention.tiles import PrefillTile
from hfaccel.kernels.latent_attention.operands import LatentDims
from hfaccel.kernels.runtime import GPUProperties, ceil_div, next_power_of_two


class AbsorbTile(NamedTuple):
    tokens: int
    latent: int
    eager: bool = True


class AttendTile(NamedTuple):
    heads: int
    kv: int
    num_warps: int
    num_stages: int
    num_splits: int  # The most programs that share one row's context.
    transposed: bool = False
    eager: bool = True
    ahead: int = 1


class ProjectTile(NamedTuple):
    tokens: int
    splits: int
    value: int
    num_warps: int = 4
    eager: bool = True


def padded(size: int) -> int:
    """Round up to a size that a dot takes."""
    return max(next_power_of_two(size), 16)


def absorb_tile(num_tokens: int, dims: LatentDims, itemsize: int) -> AbsorbTile:
    latent = min(padded(dims.latent), 64, max(16384 // (padded(dims.nope) * itemsize), 16))
    return AbsorbTile(16 if num_tokens <= 16 or itemsize == 4 else 32, latent)


def attend_tile(num_tokens: int, dims: LatentDims, itemsize: int, gpu: GPUProperties) -> AttendTile:
    latent_bytes = padded(dims.latent) * itemsize
    heads = 16
    programs = num_tokens * ceil_div(dims.num_heads, heads)
    num_splits = min(max(2 * gpu.num_sms // programs, 1), 128)
    if latent_bytes > 1024:
        return AttendTile(heads, 16, 8, 1, num_splits)
    return AttendTile(heads, 32, 4, 3, num_splits)


def project_tile(num_tokens: int, num_splits: int, dims: LatentDims, itemsize: int) -> ProjectTile:
    rows = 32 if padded(dims.latent) * itemsize <= 1024 else 16
    splits = min(next_power_of_two(num_splits), rows)
    return ProjectTile(
        rows // splits, splits, 16 if num_tokens < 4 else min(rows, padded(dims.value))
    )


def prefill_tile(dims: LatentDims, itemsize: int, gpu: GPUProperties) -> PrefillTile:
    is_wide = max(dims.nope, dims.value) > 128
    if itemsize == 4:
        return PrefillTile(32, 16 if is_wide else 32, 4, 1)
    if is_wide:
        return PrefillTile(64, 32, 4, 2)
    if gpu.major == 8 or gpu.shared_memory < 160 * 1024:
        return PrefillTile(64, 64, 4, 2)
    return PrefillTile(128, 64, 8, 3)
