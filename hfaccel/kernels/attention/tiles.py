"""Tile sizes for attention, measured on Hopper and reduced to fit smaller cards."""

from typing import NamedTuple

from hfaccel.kernels.runtime import GPUProperties


class DecodeTile(NamedTuple):
    kv: int
    num_warps: int
    num_stages: int
    num_splits: int  # The most programs that share one row's context.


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
    registers: int = 255  # The most for each thread.


def keys_per_tile(head_dim: int, itemsize: int, gpu: GPUProperties) -> int:
    """The softmax rounds at the end of each tile of keys, so all kernels have the same."""
    if not gpu.has_fast_dot:  # Longer tiles spill registers.
        return 16
    head_bytes = head_dim * itemsize
    if head_dim in (256, 512) and itemsize == 2 and gpu.shared_memory > 200 * 1024:
        return 64
    return min(64, max((16384 if itemsize == 2 else 8192) // head_bytes, 16))


def decode_tile(
    programs: int, group_size: int, head_dim: int, itemsize: int, fp8: bool, gpu: GPUProperties
) -> DecodeTile:
    """Choose a tile. `programs` is rows times KV heads; `head_dim` is padded."""
    keys = keys_per_tile(head_dim, itemsize, gpu)
    head_bytes = head_dim * itemsize
    num_splits = _splits(4, programs, gpu)
    if not gpu.has_fast_dot:  # Its bits vary anyway, and decoding has registers for more keys.
        num_warps = 4 if head_dim <= 256 and group_size <= 16 else 8
        return DecodeTile(2 * keys if head_dim <= 128 else keys, num_warps, 1, num_splits)
    if head_bytes > 512 and keys * head_bytes >= 32768:  # There is no room for a second tile.
        return DecodeTile(keys, 8, 1, num_splits)
    if head_bytes > 512 or group_size > 16:  # These need the registers.
        return DecodeTile(keys, 8, 2, num_splits)
    if head_bytes == 512:
        return DecodeTile(keys, 4, 2, num_splits)
    if 8 * programs <= gpu.num_sms:
        return DecodeTile(keys, 4, 3, num_splits)
    # Small programs, so that many splits fit on the card and a long row is no straggler.
    if programs <= 2 * gpu.num_sms:
        num_splits = _splits(8, programs, gpu)
    elif programs <= 4 * gpu.num_sms and head_bytes < 256:  # Small ones would crowd a few SMs.
        return DecodeTile(keys, 4, 3, num_splits)
    return DecodeTile(keys, 2, 2 if head_bytes == 256 and not fp8 else 3, num_splits)


def _splits(per_sm: int, programs: int, gpu: GPUProperties) -> int:
    return min(max(per_sm * gpu.num_sms // programs, 1), 64)


def shared_tile(
    group_size: int, head_dim: int, itemsize: int, fp8: bool, gpu: GPUProperties
) -> SharedTile | None:
    """Choose a tile for padded sizes. None if it has no room for two tokens' queries.

    Without tensor cores the arithmetic is the cost, and sharing saves none of that.
    """
    # From 64 rows on, Hopper would sum FP8 keys in another order than `decode_attention` does.
    rows = 16 if itemsize == 4 else 64 if head_dim <= 128 and not fp8 else 32
    if head_dim > 256 or rows < 2 * group_size or not gpu.has_fast_dot:
        return None
    keys = keys_per_tile(head_dim, itemsize, gpu)
    return SharedTile(rows // group_size, keys, 4, 2, 2 * gpu.num_sms)


def prefill_tile(head_dim: int, itemsize: int, gpu: GPUProperties) -> PrefillTile:
    keys = keys_per_tile(head_dim, itemsize, gpu)
    if not gpu.has_fast_dot:
        return PrefillTile(min(4096 // head_dim, 32), keys, 8 if head_dim > 64 else 4, 1)
    if head_dim > 256:
        return PrefillTile(16 if itemsize == 4 else 32, keys, 8, 1)
    if itemsize == 4:
        return PrefillTile(32, keys, 4, 1)
    if head_dim > 128:
        return PrefillTile(128, keys, 8, 2) if keys == 64 else PrefillTile(64, keys, 4, 2)
    return PrefillTile(64, keys, 4, 3, registers=255 if head_dim > 64 else 128)
