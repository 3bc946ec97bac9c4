"""Attention of several tokens to the blocks that they share, which are read only once.

The results are splits for `decode_attention`, which attends to the rest of each context and merges.
Only the device knows the runs, so there are programs for each token. Those of a tile of tokens
divide the shared blocks among them, and each takes all the tile's queries.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.online_softmax import online_softmax_loop
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, kv_offsets
from hfaccel.kernels.attention.rope import head_arguments, load_heads
from hfaccel.kernels.attention.tiles import SharedTile
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import LOG2_E, ceil_div, jit, next_power_of_two, pdl_wait, tl

MAX_SPLITS = 32
_QUERY_ARGUMENTS = (
    "query",
    "cos_sin",
    "query_norm",
    "QUERY_STRIDES",
    "NUM_HEADS",
    "HEAD_DIM",
    "ROPE",
)


def max_shared_splits(tile: SharedTile, programs: int) -> int:
    """`programs` is tokens times KV heads."""
    return min(max(tile.tokens * tile.num_programs // programs, 1), MAX_SPLITS)


def attend_to_shared(
    query: Tensor,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
    tile: SharedTile,
    split_outputs: Tensor,
    split_lse: Tensor,
) -> Tensor:
    """Fill each token's first splits. Returns how many those are, [tokens]."""
    assert metadata.shared is not None
    num_tokens, num_kv_heads, capacity, group_size, head_dim_padded = split_outputs.shape
    programs, use_pdl = num_tokens * num_kv_heads, runtime.gpu_properties(query.device).supports_pdl
    max_splits = max_shared_splits(tile, programs)
    turns = min(ceil_div(tile.num_programs, programs), max_splits)
    arguments = head_arguments(query, None, None, cos_sin, params)
    split_counts = query.new_empty(num_tokens, dtype=torch.int32)
    _attend_to_shared[(num_tokens, num_kv_heads, turns)](
        **{name: arguments[name] for name in _QUERY_ARGUMENTS},
        split_outputs=split_outputs,
        split_lse=split_lse,
        split_counts=split_counts,
        split_capacity=capacity,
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
        GROUP_SIZE_PADDED=next_power_of_two(group_size),
        HEAD_DIM_PADDED=head_dim_padded,
        TILE=tile,
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=use_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return split_counts


@jit("split_capacity", "max_splits", "layer")
def _attend_to_shared(
    query: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tuple,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    split_counts: tl.tensor,
    split_capacity: tl.tensor,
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
    span = tl.maximum(tl.cdiv(shared_len // TILE_KV, wanted), 1) * TILE_KV
    num_splits, split = tl.cdiv(shared_len, span), turn * count + token - first_token
    block_table += tl.load(block_table_starts + token)
    key_offset, value_offset = kv_offsets(block_size, layer, kv_head, NUM_KV_HEADS, HEAD_DIM)
    writes_count, is_idle = (kv_head == 0) & (turn == 0), (shared_len == 0) | (split >= num_splits)
    if is_idle & (not writes_count):  # Before the wait, so that it makes room for the others.
        return
    pdl_wait(USE_PDL, EAGER=False)
    tl.store(split_counts + token, num_splits, writes_count)
    if is_idle:
        return

    KV_DTYPE: tl.constexpr = query.dtype.element_ty if kv_scales[0] is None else tl.uint8
    if kv_scales[0] is not None:
        scale *= kv_scales[0]
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    ROWS: tl.constexpr = TILE_TOKENS * GROUP_SIZE_PADDED
    row = tl.arange(0, ROWS)[:, None]
    member, group_head = row // GROUP_SIZE_PADDED, row % GROUP_SIZE_PADDED
    tokens = (first_token + tl.minimum(member, count - 1)).to(tl.int64)
    row_mask = (member < count) & (group_head < GROUP_SIZE)
    queries = load_heads(
        query, tokens, kv_head * GROUP_SIZE + group_head, row_mask, query_norm, cos_sin,
        QUERY_STRIDES, NUM_HEADS, HEAD_DIM, HEAD_DIM_PADDED, False, ROPE,
    )  # fmt: skip
    running_max, running_sum, acc = online_softmax_loop(
        (
            tl.full((ROWS,), -1e30, tl.float32),
            tl.zeros((ROWS,), tl.float32),
            tl.zeros((ROWS, HEAD_DIM_PADDED), tl.float32),
        ),
        queries,
        scale,
        softcap,
        (block_table, key_offset, value_offset),
        split * span,
        tl.minimum((split + 1) * span, shared_len),
        None,
        KV_DTYPE,
        HEAD_DIM,
        TILE_KV,
        BLOCK_SIZE,
    )
    acc /= running_sum[:, None]
    if kv_scales[1] is not None:
        acc *= kv_scales[1]
    places = ((tokens * NUM_KV_HEADS + kv_head) * split_capacity + split) * GROUP_SIZE + group_head
    tl.store(split_lse + places, (running_max + tl.log2(running_sum))[:, None], row_mask)
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    tl.store(split_outputs + places * HEAD_DIM_PADDED + dim, acc, row_mask)
