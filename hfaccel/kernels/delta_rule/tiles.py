"""Tile sizes for the gated delta rule, measured on an H200 with heads of 128 in bf16."""

from typing import NamedTuple

from hfaccel.kernels.runtime import next_power_of_two

MAX_CHUNK = 32  # Tokens. Every tile's chunk divides it.


class DecodeTile(NamedTuple):
    values: int  # The channels of a value head that one program serves.
    num_warps: int


class PrefillTile(NamedTuple):
    chunk: int  # Tokens.
    prepare_warps: int
    prepare_registers: int  # Per thread. At 168, three programs of 4 warps share an SM.
    values: int  # The channels of a value head that one program scans.
    scan_warps: int
    scan_stages: int


def padded(head_dim: int) -> int:
    """Return the width of the tile that holds a head in a dot."""
    return max(next_power_of_two(head_dim), 16)


def decode_tile(key_dim: int, value_dim: int) -> DecodeTile:
    """Choose a tile. The head sizes are powers of two."""
    values = min(value_dim, 128 * 128 // key_dim)
    # A thread for each channel. With more, Triton repeats the convolution wherever a key is used.
    return DecodeTile(values, max(key_dim // 32, values // 32, 1))


def prefill_tile(key_dim: int, value_dim: int, itemsize: int) -> PrefillTile:
    """Choose a tile. The head sizes are padded."""
    if itemsize == 4:  # Exact products do not use tensor cores, and take many registers.
        values, scan_warps = (32, 4) if key_dim <= 128 else (16, 8)
        return PrefillTile(16, 4, 255, min(value_dim, values), scan_warps, 1)
    if key_dim > 128 or value_dim > 128:
        return PrefillTile(MAX_CHUNK, 8, 255, min(value_dim, 64), 4, 1)
    # Scanning a head of 128 in halves gains more than the norm's own launch costs.
    return PrefillTile(MAX_CHUNK, 4, 168, min(value_dim, 64), 4, 2)
