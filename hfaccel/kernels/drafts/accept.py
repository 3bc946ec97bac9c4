"""Follows each tree while its nodes are the tokens that were sampled, and keeps that KV."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.addresses import Vectors
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, BlockLayout
from hfaccel.kernels.drafts.nodes import (
    DEPTH,
    MAX_NODES,
    MAX_REACH,
    NUM_CACHED,
    NUM_COUNTERS,
    SEQ_LEN,
    TEXT_LEN,
    TOKEN,
    TOKENS_LEFT,
    WIDTH,
    Rows,
    Trees,
)
from hfaccel.kernels.runtime import ceil_div, constant, jit, next_power_of_two, tl

NO_TOKEN = constant(-1)
MAX_MOVED_BLOCKS = constant(1 + MAX_REACH // BLOCK_SIZE)


class Accepted(NamedTuple):
    """Each is [rows, MAX_NODES], by depth. Beyond a row's path, all but `tokens` are zero."""

    tokens: Tensor  # That were sampled after the path's nodes, and then `NO_TOKEN`.
    is_invalid: Tensor  # See `next_tokens`.
    nodes: Tensor  # Counted from the row's root.
    slots: Tensor  # Where their KV belongs.


def accept_paths_reference(trees: Trees, rows: Rows, cu_nodes: Tensor, status: Tensor) -> Tensor:
    records = trees.records.tolist()
    sampled, _, is_invalid = status.tolist()
    result = status.new_zeros(len(Accepted._fields), len(rows.text), MAX_NODES)
    result[0] = int(NO_TOKEN)
    bounds = cu_nodes.tolist()
    for row, counters in enumerate(rows.counters):
        path: list[int] = []
        for node in range(bounds[row], bounds[row + 1]):
            record = records[node]
            follows = not path or record[TOKEN] == sampled[path[-1]]
            if record[SEQ_LEN] and record[: record[DEPTH]] == path and follows:
                path.append(node)
        text_len, num_cached = counters.tolist()[:2]
        for depth, node in enumerate(path):
            found = [sampled[node], is_invalid[node], node - path[0], num_cached + depth]
            result[:, row, depth] = result.new_tensor(found)
            rows.text[row, text_len + depth] = sampled[node]
        counters += len(path) * counters.new_tensor([1, 1, 1, -1])
    return result


def accept_paths(trees: Trees, rows: Rows, cu_nodes: Tensor, status: Tensor) -> Tensor:
    """Move the rows on. `status` is the sampler's, for each node. Returns `Accepted`, stacked."""
    result = status.new_empty(len(Accepted._fields), len(rows.text), MAX_NODES)
    _accept_paths[(len(rows.text),)](
        result,
        trees.records,
        rows.text,
        rows.text.stride(0),
        rows.counters,
        cu_nodes,
        status,
        status.shape[1],
        NODES=MAX_NODES,
        enable_fp_fusion=True,
    )
    return result


@jit("text_stride", "num_nodes")
def _accept_paths(
    result: tl.tensor,
    records: tl.tensor,
    text: tl.tensor,
    text_stride: tl.tensor,
    counters: tl.tensor,
    cu_nodes: tl.tensor,
    status: tl.tensor,
    num_nodes: tl.tensor,
    NODES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.load(cu_nodes + row)
    own = tl.arange(0, NODES)
    record = records + (first + own) * WIDTH
    is_live = tl.load(record + SEQ_LEN, first + own < tl.load(cu_nodes + row + 1), 0) > 0
    depths = tl.load(record + DEPTH, is_live, 0)
    is_edge = own[None, :] < depths[:, None]
    parents = tl.load(record[:, None] + own[None, :], is_edge, 0)
    children = tl.load(record[:, None] + own[None, :] + 1, is_edge, 0)
    is_wrong = is_edge & (tl.load(records + children * WIDTH + TOKEN) != tl.load(status + parents))
    is_accepted = is_live & (tl.max(is_wrong.to(tl.int32), 1) == 0)
    count = tl.sum(is_accepted.to(tl.int32))

    is_on_path = own < count
    last = first + tl.max(tl.where(is_accepted, own, 0))
    path = tl.load(records + last * WIDTH + own, is_on_path, first)
    tokens = tl.load(status + path, is_on_path, NO_TOKEN)
    counters += row * NUM_COUNTERS
    column = tl.arange(0, NUM_COUNTERS)
    moved = tl.load(counters + column) + tl.where(column == TOKENS_LEFT, -count, count)
    slots = tl.where(is_on_path, tl.load(counters + NUM_CACHED) + own, 0)
    tl.store(text + row * text_stride + tl.load(counters + TEXT_LEN) + own, tokens, is_on_path)
    result += row * NODES + own
    plane = tl.num_programs(0) * NODES
    tl.store(result, tokens)
    tl.store(result + plane, tl.load(status + 2 * num_nodes + path, is_on_path, 0))
    tl.store(result + 2 * plane, path - first)
    tl.store(result + 3 * plane, slots)
    tl.debug_barrier()
    tl.store(counters + column, moved)


def move_kv_reference(
    accepted: Accepted, blocks: Tensor, layout: BlockLayout, block_size: int
) -> None:
    distances = accepted.nodes - torch.arange(MAX_NODES, device=blocks.device)
    rows, depths = (distances > 0).nonzero().T
    if not len(rows):
        return
    targets = accepted.slots[rows, depths]
    slots = torch.stack([targets + distances[rows, depths], targets])
    vectors = Vectors(layout.head_dim, layout.stored_dtype, layout.device)
    pages = torch.arange(math.prod(layout.block_shape(1)[:3]), device=blocks.device)
    offsets = (slots[..., None] % BLOCK_SIZE + pages * block_size) * vectors.num_bytes
    addresses = blocks[rows, slots // BLOCK_SIZE % int(MAX_MOVED_BLOCKS)][..., None] + offsets
    sources, targets = vectors.rows_of(addresses, addresses != 0)
    vectors.write(targets, vectors.read(sources))


def move_kv(accepted: Accepted, blocks: Tensor, layout: BlockLayout, block_size: int) -> None:
    """Move the KV of accepted nodes to its slots.

    `blocks` has the addresses of each row's last blocks, block b at b % `MAX_MOVED_BLOCKS`.
    """
    num_pages = math.prod(layout.block_shape(1)[:3])
    head_dim_padded = next_power_of_two(layout.head_dim)
    pages = max(1024 // head_dim_padded, 1)
    _move_kv[(len(blocks), ceil_div(num_pages, pages))](
        accepted.nodes,
        accepted.slots,
        blocks,
        block_size,
        DTYPE={1: tl.int8, 2: tl.int16, 4: tl.int32}[layout.stored_dtype.itemsize],
        NODES=MAX_NODES,
        NUM_PAGES=num_pages,
        HEAD_DIM=layout.head_dim,
        HEAD_DIM_PADDED=head_dim_padded,
        TILE_PAGES=pages,
        BLOCK_SIZE=BLOCK_SIZE,
        num_stages=1,
        enable_fp_fusion=True,
    )


@jit("block_size")
def _move_kv(
    nodes: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    block_size: tl.tensor,
    DTYPE: tl.constexpr,
    NODES: tl.constexpr,
    NUM_PAGES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    TILE_PAGES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A page is one head's keys or values in one layer of a block."""
    row = tl.program_id(0)
    nodes += row * NODES
    blocks += row * MAX_MOVED_BLOCKS
    own = tl.arange(0, NODES)
    moves = tl.load(nodes + own) > own
    page = tl.program_id(1) * TILE_PAGES + tl.arange(0, TILE_PAGES)[:, None]
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    offsets = page * block_size * HEAD_DIM + dim
    mask = (page < NUM_PAGES) & (dim < HEAD_DIM)
    for depth in range(tl.min(tl.where(moves, own, NODES)), tl.max(tl.where(moves, own, 0)) + 1):
        target = tl.load(slots + row * NODES + depth)
        source = target + tl.load(nodes + depth) - depth
        vectors = tl.load(_slot(blocks, source, DTYPE, HEAD_DIM, BLOCK_SIZE) + offsets, mask)
        tl.store(_slot(blocks, target, DTYPE, HEAD_DIM, BLOCK_SIZE) + offsets, vectors, mask)
        tl.debug_barrier()  # A later target may be this source.


@jit()
def _slot(
    blocks: tl.tensor,
    slot: tl.tensor,
    DTYPE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    block = tl.load(blocks + slot // BLOCK_SIZE % MAX_MOVED_BLOCKS).to(tl.pointer_type(DTYPE))
    return block + slot % BLOCK_SIZE * HEAD_DIM
