"""Lets each beam take over the keys and values of its parent, which only the device knows yet.

`table` has a row for each beam: where its tokens end, then for each beam of its prompt how many
last tokens differ from that one's, then the addresses of its last blocks. Those blocks are its own.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, BlockLayout
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, tl

MAX_BEAMS = 32  # A program holds all their vectors in registers.
_TOKEN_LANES = 8


def reorder_kv_reference(
    table: Tensor,
    parents: Tensor,
    num_beams: int,
    layout: BlockLayout,
    block_size: int,
    storage: Tensor | None,
) -> None:
    assert storage is not None
    blocks = (table[:, 1 + num_beams :] - storage.data_ptr()) // storage[0].nbytes
    counts = table.gather(1, 1 + parents[:, None])
    rows, back = (torch.arange(int(counts.max()), device=table.device) < counts).nonzero().T
    tokens = table[rows, 0] - 1 - back
    block = tokens // BLOCK_SIZE
    slot = tokens % BLOCK_SIZE
    taken = storage[blocks[rows - rows % num_beams + parents[rows], block], :, :, :, slot]
    storage[blocks[rows, block], :, :, :, slot] = taken


def reorder_kv(
    table: Tensor,
    parents: Tensor,
    num_beams: int,
    layout: BlockLayout,
    block_size: int,
    storage: Tensor | None,
) -> None:
    """Copy the differing tokens in place. `parents` [rows] names a beam of the same prompt."""
    num_pages = math.prod(layout.block_shape(1)[:3])
    beams = next_power_of_two(num_beams)
    head_dim_padded = next_power_of_two(layout.head_dim)
    pages = min(max(8192 // (beams * head_dim_padded), 1), next_power_of_two(num_pages))
    _reorder_kv[(len(table) // num_beams, ceil_div(num_pages, pages), _TOKEN_LANES)](
        table,
        parents,
        table.stride(0),
        block_size,
        DTYPE={1: tl.int8, 2: tl.int16, 4: tl.int32}[layout.stored_dtype.itemsize],
        NUM_BEAMS=num_beams,
        NUM_BEAMS_PADDED=beams,
        NUM_PAGES=num_pages,
        HEAD_DIM=layout.head_dim,
        HEAD_DIM_PADDED=head_dim_padded,
        TILE_PAGES=pages,
        BLOCK_SIZE=BLOCK_SIZE,
        num_warps=8,
        enable_fp_fusion=True,
    )


@jit("parents", "table_stride", "block_size")
def _reorder_kv(
    table: tl.tensor,
    parents: tl.tensor,
    table_stride: tl.tensor,
    block_size: tl.tensor,
    DTYPE: tl.constexpr,
    NUM_BEAMS: tl.constexpr,
    NUM_BEAMS_PADDED: tl.constexpr,
    NUM_PAGES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    TILE_PAGES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A page is one head's keys or values in one layer of a block."""
    beam, first_row = tl.arange(0, NUM_BEAMS_PADDED), tl.program_id(0) * NUM_BEAMS
    is_beam = beam < NUM_BEAMS
    parent = tl.load(parents + first_row + beam, is_beam, 0)
    table += first_row * table_stride
    own_row, parents_row = table + beam * table_stride, table + parent * table_stride
    counts = tl.load(own_row + 1 + parent, is_beam, 0).to(tl.int32)
    end = tl.load(table).to(tl.int32)
    page = tl.program_id(1) * TILE_PAGES + tl.arange(0, TILE_PAGES)[None, :, None]
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, None, :]
    for back in range(tl.program_id(2), tl.max(counts), tl.num_programs(2)):
        token, differs = end - 1 - back, back < counts
        column = 1 + NUM_BEAMS + token // BLOCK_SIZE
        source = tl.load(parents_row + column, differs, 0).to(tl.pointer_type(DTYPE))
        target = tl.load(own_row + column, differs, 0).to(tl.pointer_type(DTYPE))
        offsets = (page * block_size + token % BLOCK_SIZE) * HEAD_DIM + dim
        mask = differs[:, None, None] & (page < NUM_PAGES) & (dim < HEAD_DIM)
        vectors = tl.load(source[:, None, None] + offsets, mask)
        tl.debug_barrier()  # A beam that is overwritten may be another's parent.
        tl.store(target[:, None, None] + offsets, vectors, mask)
