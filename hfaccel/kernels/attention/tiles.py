"""Tile sizes for attention, measured on an H100 and reduced to fit smaller cards."""

from typing import NamedTuple

from hfaccel.kernels.runtime import Card


class DecodeTile(NamedTuple):
    keys: int
    warps: int
    stages: int
    splits: int  # The most programs that share one row's context.


class PrefillTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def decode_tile(programs: int, group: int, head_bytes: int, fp8: bool, card: Card) -> DecodeTile:
    """`programs` is rows times KV heads; `head_bytes` is one padded key, once widened."""
    keys = min(64, max(16384 // head_bytes, 16))
    splits = min(max(2 * card.processors // programs, 1), 64)
    if head_bytes > 256 or group > 16:  # These need the registers.
        warps, stages = 8, 2
    elif fp8:
        return DecodeTile(32, 2, 5, min(max(4 * card.processors // programs, 1), 64))
    elif head_bytes == 256:
        # Smaller tiles in a deeper pipeline, once the programs fill the card by themselves.
        keys, warps, stages = (32, 2, 5) if programs > 2 * card.processors else (keys, 2, 2)
    else:  # Small tiles need more in flight, and following the table takes every other stage.
        warps, stages = 4, 7 if programs > 2 * card.processors else 5 if splits <= 4 else 2
    return DecodeTile(keys, warps, stages, splits)


def prefill_tile(head_size: int, itemsize: int, card: Card) -> PrefillTile:
    if itemsize == 4:
        return PrefillTile(32, 32 if head_size <= 128 else 16, 4, 1)
    if head_size > 128:
        return PrefillTile(64, 32, 4, 2)
    if card.shared_bytes < 160 * 1024:
        return PrefillTile(64, 64, 4, 2)
    return PrefillTile(128, 64, 8, 5)
