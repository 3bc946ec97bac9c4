"""Tile sizes for attention, measured on Hopper and reduced to fit smaller cards."""

from typing import NamedTuple

from hfaccel.kernels.runtime import GPUProperties

LARGE_SMEM = 160 * 1024  # A100s and H100s have more shared memory; consumer cards have less.


class DecodeTile(NamedTuple):
    kv: int
    num_warps: int
    num_stages: int
    num_splits: int  # The most programs that share one row's context.
    min_split: int = 1  # The fewest tiles that each of them gets.


class SharedTile(NamedTuple):
    tokens: int  # Those of a run whose queries one program takes.
    kv: int
    num_warps: int
    num_stages: int
    num_programs: int  # How many should be at work, if all tokens were in runs.


class PrefillTile(NamedTuple):
    q: int
    kv: int
    num_warps: int
    num_stages: int


def decode_tile(
    programs: int, group_size: int, head_dim: int, itemsize: int, fp8: bool, gpu: GPUProperties
) -> DecodeTile:
    """Choose a tile. `programs` is rows times KV heads; `head_dim` is padded."""
    if not gpu.has_fast_dot:  # Longer tiles spill registers.
        num_warps = 4 if head_dim <= 256 and group_size <= 16 else 8
        return DecodeTile(32 if head_dim <= 128 else 16, num_warps, 1, _splits(4, programs, gpu))
    head_bytes = head_dim * itemsize
    if itemsize == 2 and group_size <= 16 and not fp8 and 4 * programs > gpu.num_sms:
        if tile := _batch_tile(programs, head_dim, gpu):
            return tile
    keys, num_splits = min(64, max(16384 // head_bytes, 16)), _splits(2, programs, gpu)
    if head_bytes > 1024:  # There is no room for a second tile.
        num_warps, num_stages = 8, 1
    elif head_bytes == 512 and group_size <= 16 and not fp8 and gpu.shared_memory >= LARGE_SMEM:
        keys, num_warps, num_stages = (64, 4, 2) if 2 * programs > gpu.num_sms else (32, 4, 3)
        num_splits = _splits(3, programs, gpu)
    elif head_bytes > 256 or group_size > 16:  # These need the registers.
        num_warps, num_stages = 8, 2
    elif fp8:
        return DecodeTile(32, 2, 5, _splits(4, programs, gpu))
    else:
        num_warps, num_stages = 2 if head_bytes == 256 else 4, 2
    return DecodeTile(keys, num_warps, num_stages, num_splits)


def _batch_tile(programs: int, head_dim: int, gpu: GPUProperties) -> DecodeTile | None:
    """Choose small programs, so that many splits fit on the card and a long row is no straggler.

    Their pipelines are deep, because following the block table takes every other stage.
    """
    fills_card, num_splits = programs > gpu.num_sms, _splits(8, programs, gpu)
    if head_dim <= 64:
        return DecodeTile(32, 1, 5, num_splits, 8 if fills_card else 2)
    if head_dim == 128 and fills_card:
        return DecodeTile(16, 1, 5, num_splits, 16)
    if head_dim == 128:
        return DecodeTile(32, 2, 5, _splits(4, programs, gpu), 4)
    if head_dim == 256 and gpu.num_sms < 2 * programs <= 4 * gpu.num_sms:
        return DecodeTile(16, 1, 5, num_splits, 8)
    return None


def _splits(per_sm: int, programs: int, gpu: GPUProperties) -> int:
    return min(max(per_sm * gpu.num_sms // programs, 1), 64)


def shared_tile(
    group_size: int, head_dim: int, itemsize: int, gpu: GPUProperties
) -> SharedTile | None:
    """Choose a tile for padded sizes. None if it has no room for two tokens' queries.

    Without tensor cores the arithmetic is the cost, and sharing saves none of that.
    """
    rows = 16 if itemsize == 4 else 64 if head_dim <= 128 else 32
    if head_dim > 256 or rows < 2 * group_size or not gpu.has_fast_dot:
        return None
    keys = min(64, 16384 // (head_dim * itemsize))
    num_stages = 3 if gpu.shared_memory >= LARGE_SMEM and itemsize == 2 else 2
    return SharedTile(rows // group_size, keys, 4, num_stages, 2 * gpu.num_sms)


def prefill_tile(head_dim: int, itemsize: int, gpu: GPUProperties) -> PrefillTile:
    if not gpu.has_fast_dot:
        return PrefillTile(min(4096 // head_dim, 32), 16, 8 if head_dim > 64 else 4, 1)
    if head_dim > 256:
        return PrefillTile(16 if itemsize == 4 else 32, 16, 8, 1)
    if itemsize == 4:
        return PrefillTile(32, 32 if head_dim <= 128 else 16, 4, 1)
    if head_dim > 128:
        is_hopper = gpu.shared_memory > 200 * 1024
        return PrefillTile(128, 64, 8, 3) if is_hopper else PrefillTile(64, 32, 4, 2)
    if gpu.shared_memory < LARGE_SMEM:
        return PrefillTile(64, 64, 4, 2)
    return PrefillTile(128, 64, 8, 5)
