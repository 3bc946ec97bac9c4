"""Tile sizes. They were measured on an H100 and shrink to fit smaller cards.

Tuning at run time would cost the user's first call, so these are rules, not searches.
"""

from typing import NamedTuple

from hfaccel.kernels.runtime import Card, ceil_div, power_of_two

MOST_FEW_ROWS = 64


class ProjectionTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1  # Programs that share one tile's inputs.
    overlap: bool = True


class DecodeTile(NamedTuple):
    keys: int
    warps: int
    stages: int
    splits: int  # The most programs that share one row's context.
    least_tiles: int  # Per split; below this, merging costs more than it saves.


class PrefillTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def vector_tile(outputs: int, inputs: int, swiglu: bool, card: Card) -> ProjectionTile:
    """For one row."""
    width = min(power_of_two(inputs), 2048 if inputs % 2048 == 0 else 1024)
    height = 4096 // width if outputs >= 8 * card.processors else 1
    return ProjectionTile(1, min(height, 16), width, warps=4, stages=1)


def matrix_tile(
    rows: int, outputs: int, inputs: int, itemsize: int, swiglu: bool, may_split: bool, card: Card
) -> ProjectionTile:
    """For 2 to `MOST_FEW_ROWS` rows."""
    rows = max(power_of_two(rows), 16)
    height = 64 if may_split or outputs >= 48 * card.processors else 32
    width = min(256 // itemsize, max(power_of_two(inputs), 16))
    splits = 1
    if may_split:
        wanted = card.processors // ceil_div(outputs, height)
        splits = max(min(wanted, inputs // (4 * width), 4), 1)
    stage_bytes = (height * (1 + swiglu) + rows) * width * itemsize
    stages = min(4, card.shared_bytes // stage_bytes)
    return ProjectionTile(rows, height, width, 4, stages, splits)


def decode_tile(programs: int, head_bytes: int, card: Card) -> DecodeTile:
    """`programs` is rows times KV heads; `head_bytes` is one padded key."""
    keys = min(64, max(16384 // head_bytes, 16))
    stages = 3 if head_bytes <= 256 else 2
    splits = min(max(2 * card.processors // programs, 1), 64)
    return DecodeTile(keys, 4, stages, splits, least_tiles=2)


def prefill_tile(head_size: int, itemsize: int, card: Card) -> PrefillTile:
    if itemsize == 4:
        return PrefillTile(32, 32 if head_size <= 128 else 16, 4, 1)
    if head_size > 128:
        return PrefillTile(64, 32, 4, 2)
    if card.shared_bytes < 160 * 1024:
        return PrefillTile(64, 64, 4, 2)
    return PrefillTile(128, 64, 8, 3)
