"""Tile sizes. They were measured on an H100 and shrink to fit smaller cards.

Tuning at run time would cost the user's first call, so these are rules, not searches.
"""

from typing import NamedTuple

import torch

from hfaccel.kernels.runtime import Card, ceil_div, power_of_two

MOST_FEW_ROWS = 64
MOST_SCALED_ROWS = 256  # Near 384, widening the whole matrix for torch's product costs as little.


class Product(NamedTuple):
    outputs: int
    inputs: int
    stored: torch.dtype  # The weights'.
    dtype: torch.dtype  # What they are multiplied in.
    swiglu: bool
    may_split: bool


class ProjectionTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1  # Programs that share one tile's inputs.


def projection_tile(rows: int, product: Product, card: Card) -> ProjectionTile | None:
    """None where torch's product is faster."""
    outputs, inputs, stored, dtype, swiglu, _ = product
    most_rows = MOST_SCALED_ROWS if stored.itemsize == 1 else MOST_FEW_ROWS
    if dtype == torch.float32:  # Exact fp32 has no tensor cores, so arithmetic becomes the cost.
        most_rows = 16
    if rows == 1:
        return vector_tile(outputs, inputs, stored.itemsize, swiglu, card)
    return _matrix_tile(rows, product, card) if rows <= most_rows else None


def vector_tile(
    outputs: int, inputs: int, itemsize: int, swiglu: bool, card: Card
) -> ProjectionTile:
    """For one row. `itemsize` is the weights'."""
    if outputs < 4 * card.processors:  # An adapter's first half: few programs, so wide ones.
        return ProjectionTile(1, 1, min(power_of_two(inputs), 4096), warps=8, stages=1)
    height, width = 2, 1024
    if itemsize == 1:
        height, width = (2, 2048) if outputs > inputs else (4, 1024)
    elif swiglu:
        height, width = (2, 2048) if inputs >= 4096 else (1, 1024)
    elif inputs >= outputs >= 12 * card.processors:
        # Few enough programs that all hold their first weights before the input is ready.
        height = 8 if outputs <= 16 * card.processors else 4
    return ProjectionTile(1, height, min(power_of_two(inputs), width), warps=4, stages=1)


def _matrix_tile(rows: int, product: Product, card: Card) -> ProjectionTile:
    outputs, inputs, stored, dtype, swiglu, may_split = product
    itemsize = max(stored.itemsize, dtype.itemsize)  # Shared memory holds the wider.
    height = 64 if may_split or outputs >= 16 * card.processors else 32
    width, stages = 256 // itemsize, 3 if swiglu or outputs > 128 * card.processors else 5
    programs = card.processors
    if stored.itemsize == 1 and dtype != torch.float32:
        # Widening stalls a program, so there have to be more of them.
        height, width, stages = (32, 128, 5) if swiglu else (64, 256, 3)
        programs = 2 * programs // ceil_div(rows, 128)
        if rows > MOST_FEW_ROWS:  # Each tile of rows widens the weights anew, so they are tall.
            height, width, stages = (64, 64, 4) if swiglu else (64, 128, 3)
    rows = min(max(power_of_two(rows), 16), 128)
    width, splits = min(width, max(power_of_two(inputs), 16)), 1
    if may_split:
        wanted = programs // ceil_div(outputs, height)
        splits = max(min(wanted, inputs // (4 * width), 4), 1)
    stage_bytes = (height * (1 + swiglu) + rows) * width * itemsize
    stages = min(stages, card.shared_bytes // stage_bytes)
    return ProjectionTile(rows, height, width, 4, stages, splits)
