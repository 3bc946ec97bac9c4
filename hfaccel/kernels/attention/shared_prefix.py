"""Attention of several tokens to the blocks that they share, which are read only once.

The results are pieces for `decode_attention`, which goes on with the rest of each context. Only the
device knows the runs, so there are programs for each token. Those of a tile of tokens divide the
shared segments among them, and each takes all the tile's queries.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import online_softmax_loop, prefetch_tile
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, kv_offsets
from hfaccel.kernels.attention.rope import head_arguments, load_angles, load_heads
from hfaccel.kernels.attention.segments import (
    Pieces,
    empty_pieces,
    empty_state,
    fold,
    piece_bounds,
    plan_pieces,
    segment_sizes,
    store_piece,
)
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import LOG2_E, ceil_div, jit, next_power_of_two, pdl_wait, tl

MAX_SPLITS = 64
_QUERY_ARGUMENTS = (
    "query",
    "cos_sin",
    "query_norm",
    "QUERY_STRIDES",
    "NUM_HEADS",
    "HEAD_DIM",
    "ROPE",
)


class SharedPieces(NamedTuple):
    lens: Tensor  # [tokens] How much of each context they cover.
    counts: Tensor  # [tokens]
    pieces: Pieces


def attend_to_shared(
    query: Tensor,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
    head_dim_padded: int,
) -> SharedPieces | None:
    """Attend to each token's shared segments. None if no tile has room for two tokens."""
    assert metadata.shared is not None
    num_tokens = len(query)
    num_kv_heads = metadata.layout.num_kv_heads
    group_size_padded = next_power_of_two(query.shape[1] // num_kv_heads)
    gpu = runtime.gpu_properties(query.device)
    is_fp8 = bool(metadata.layout.scales)
    tile = tiles.shared_tile(group_size_padded, head_dim_padded, query.itemsize, is_fp8, gpu)
    if tile is None:
        return None
    programs = num_tokens * num_kv_heads
    max_splits = min(max(tile.tokens * tile.num_programs // programs, 1), MAX_SPLITS)
    turns = min(ceil_div(tile.num_programs, programs), max_splits)
    arguments = head_arguments(query, None, None, cos_sin, params)
    pieces = empty_pieces(query, head_dim_padded, max_splits)
    counts = query.new_empty(num_tokens, dtype=torch.int32)
    _attend_to_shared[(num_tokens, num_kv_heads, turns)](
        **{name: arguments[name] for name in _QUERY_ARGUMENTS},
        pieces=pieces[:3],
        counts=counts,
        capacity=pieces.capacity,
        max_splits=max_splits,
        block_size=metadata.block_size,
        block_table=metadata.block_table,
        block_table_starts=metadata.block_table_starts,
        shared=tuple(metadata.shared),
        layer=params.layer,
        scale=params.scale * LOG2_E,
        softcap=params.softcap,
        kv_scales=metadata.layout.scales_of(params.layer),
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE_PADDED=group_size_padded,
        HEAD_DIM_PADDED=head_dim_padded,
        TILE=tile,
        SEGMENTS=segment_sizes(False),
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=gpu.supports_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=False,
    )
    return SharedPieces(metadata.shared.lens, counts, pieces)


@jit("capacity", "max_splits", "layer")
def _attend_to_shared(
    query: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tuple,
    pieces: tl.tuple,
    counts: tl.tensor,
    capacity: tl.tensor,
    max_splits: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    shared: tl.tuple,
    layer: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    kv_scales: tl.tuple,
    QUERY_STRIDES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    ROPE: tl.constexpr,
    TILE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    TILE_TOKENS: tl.constexpr = TILE.tokens
    TILE_KV: tl.constexpr = TILE.kv
    token, kv_head, turn = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    shared_len = tl.load(shared[0] + token).to(tl.int32)
    first_token = token - (token - tl.load(shared[1] + token).to(tl.int32)) % TILE_TOKENS
    count = tl.minimum(tl.load(shared[2] + token).to(tl.int32) - first_token, TILE_TOKENS)
    wanted = count * TILE.num_programs // (tl.num_programs(0) * NUM_KV_HEADS)
    wanted = tl.minimum(tl.maximum(wanted, 1), max_splits)
    first = shared_len * 0
    num_pieces, num_splits, second_segment = plan_pieces(
        first, shared_len, wanted, capacity, SEGMENTS
    )
    split = turn * count + token - first_token
    block_table += tl.load(block_table_starts + token)
    key_offset, value_offset = kv_offsets(block_size, layer, kv_head, NUM_KV_HEADS, HEAD_DIM)
    writes_count, is_idle = (kv_head == 0) & (turn == 0), (shared_len == 0) | (split >= num_splits)
    if is_idle & (not writes_count):  # Before the wait, so that it makes room for the others.
        return
    KV_DTYPE: tl.constexpr = query.dtype.element_ty if kv_scales[0] is None else tl.uint8
    kv_source = (block_table, key_offset, value_offset)
    if USE_PDL:
        if not is_idle:
            bounds = piece_bounds(split, second_segment, first, shared_len, SEGMENTS)
            for index in tl.static_range(2):
                prefetch_tile(
                    kv_source, bounds[0] + index * TILE_KV, bounds[1],
                    KV_DTYPE, HEAD_DIM, HEAD_DIM_PADDED, TILE_KV, BLOCK_SIZE,
                )  # fmt: skip
    pdl_wait(USE_PDL, is_eager=False)
    tl.store(counts + token, tl.where(shared_len == 0, 0, num_pieces), writes_count)
    if is_idle:
        return

    if kv_scales[0] is not None:
        scale *= kv_scales[0]
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    ROWS: tl.constexpr = TILE_TOKENS * GROUP_SIZE_PADDED
    row = tl.arange(0, ROWS)
    member = row % GROUP_SIZE_PADDED
    tokens = (first_token + tl.minimum(row // GROUP_SIZE_PADDED, count - 1)).to(tl.int64)
    row_mask = (row // GROUP_SIZE_PADDED < count) & (member < GROUP_SIZE)
    angles = None
    if cos_sin is not None:
        angles = load_angles(cos_sin, tokens[:, None], HEAD_DIM_PADDED, ROPE)
    queries = load_heads(
        query, tokens[:, None], kv_head * GROUP_SIZE + member[:, None], row_mask[:, None],
        query_norm, angles, QUERY_STRIDES, NUM_HEADS, HEAD_DIM, HEAD_DIM_PADDED, False, ROPE,
    )  # fmt: skip
    first_places = (tokens * NUM_KV_HEADS + kv_head) * capacity * GROUP_SIZE + member
    for piece in range(split, num_pieces, tl.where(split == 0, num_pieces, num_splits - 1)):
        empty = empty_state(ROWS, HEAD_DIM_PADDED)
        begin, end = piece_bounds(piece, second_segment, first, shared_len, SEGMENTS)
        total, state = online_softmax_loop(
            empty, empty, queries, scale, softcap, kv_source,
            begin, end, None, KV_DTYPE, HEAD_DIM, TILE_KV, SEGMENTS, BLOCK_SIZE,
        )  # fmt: skip
        store_piece(pieces, first_places + piece * GROUP_SIZE, fold(total, state), row_mask)
