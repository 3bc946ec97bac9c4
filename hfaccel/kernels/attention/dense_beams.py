"""Makes each beam its parent, in place, in dense KV buffers [rows, heads, capacity, head_dim]."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, tl

MAX_BEAMS = 64
_NUMBERS_PER_PROGRAM = 4096


def reorder_beams_reference(
    buffers: Sequence[Tensor], addresses: Tensor, rows: Tensor, num_beams: int, num_columns: int
) -> None:
    for buffer in buffers:
        held = buffer[:, :, :num_columns]
        held.copy_(held.index_select(0, rows.to(buffer.device)))


def reorder_beams(
    buffers: Sequence[Tensor], addresses: Tensor, rows: Tensor, num_beams: int, num_columns: int
) -> None:
    """Copy the first columns of `rows` [rows], each a beam of the same prompt, in one launch.

    The buffers are contiguous and alike, and `addresses` are theirs.
    """
    like = buffers[0]
    num_rows, num_heads, capacity, head_dim = like.shape
    beams = next_power_of_two(num_beams)
    tile = _NUMBERS_PER_PROGRAM // beams
    num_prompts = num_rows // num_beams
    num_tiles = ceil_div(num_columns * head_dim, tile)
    _reorder_beams[(len(buffers) * num_prompts * num_heads * num_tiles,)](
        addresses,
        rows,
        num_prompts,
        num_tiles,
        num_columns,
        capacity,
        DTYPE={torch.bfloat16: tl.int16, torch.float16: tl.int16}.get(like.dtype, tl.int32),
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_BEAMS=num_beams,
        NUM_BEAMS_PADDED=beams,
        TILE=tile,
        enable_fp_fusion=True,
    )


@jit("num_prompts", "num_tiles", "num_columns", "capacity")
def _reorder_beams(
    addresses: tl.tensor,
    rows: tl.tensor,
    num_prompts: tl.tensor,
    num_tiles: tl.tensor,
    num_columns: tl.tensor,
    capacity: tl.tensor,
    DTYPE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_BEAMS: tl.constexpr,
    NUM_BEAMS_PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program has one tile of one head, in all the beams of a prompt."""
    program = tl.program_id(0).to(tl.int64)
    number = program % num_tiles * TILE + tl.arange(0, TILE)[None, :]
    head = program // num_tiles % NUM_HEADS
    prompt = program // (num_tiles * NUM_HEADS) % num_prompts
    address = tl.load(addresses + program // (num_tiles * NUM_HEADS * num_prompts))
    buffer = tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)

    beam = tl.arange(0, NUM_BEAMS_PADDED)[:, None]
    row = prompt * NUM_BEAMS + beam
    parent = tl.load(rows + row, beam < NUM_BEAMS, 0)
    moves = (beam < NUM_BEAMS) & (parent != row) & (number < num_columns * HEAD_DIM)
    taken = tl.load(buffer + (parent * NUM_HEADS + head) * capacity * HEAD_DIM + number, moves)
    tl.debug_barrier()  # A beam that is overwritten may be another's parent.
    tl.store(buffer + (row * NUM_HEADS + head) * capacity * HEAD_DIM + number, taken, moves)
