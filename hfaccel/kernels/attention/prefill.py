"""Causal attention for packed sequences, whose keys and values are already in their blocks."""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import normalized, online_softmax_loop
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, kv_offsets
from hfaccel.kernels.attention.segments import empty_state, fold, segment_sizes
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import LOG2_E, jit, next_power_of_two, tl


def prefill_attention(
    query: Tensor, params: AttentionParams, metadata: AttentionMetadata
) -> Tensor:
    """Take rotated queries, [tokens, heads, head_dim]; return [tokens, heads * head_dim]."""
    num_tokens, num_heads, head_dim = query.shape
    head_dim_padded = max(next_power_of_two(head_dim), 16)
    tile = tiles.prefill_tile(head_dim_padded, query.itemsize, runtime.gpu_properties(query.device))
    num_seqs = len(metadata.cu_seqlens_q) - 1
    result = torch.empty_like(query)
    _prefill_attention[((num_tokens // tile.q + num_seqs) * num_heads,)](
        query,
        result,
        metadata.block_size,
        metadata.block_table,
        metadata.block_table_starts,
        metadata.seq_lens,
        metadata.window_starts,
        metadata.lookaheads,
        metadata.cu_seqlens_q,
        num_seqs,
        params.layer,
        params.scale * LOG2_E,
        params.softcap,
        params.sinks,
        *metadata.layout.scales_of(params.layer),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=metadata.layout.num_kv_heads,
        HEAD_DIM=head_dim,
        HEAD_DIM_PADDED=head_dim_padded,
        TILE_Q=tile.q,
        TILE_KV=tile.kv,
        SEGMENTS=segment_sizes(metadata.window_starts is not None),
        BLOCK_SIZE=BLOCK_SIZE,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=tile.registers,
        enable_fp_fusion=False,
    )
    return result.flatten(1)


@jit("num_seqs", "layer")
def _prefill_attention(
    query: tl.tensor,
    result: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    window_starts: tl.tensor,
    lookaheads: tl.tensor,
    cu_seqlens_q: tl.tensor,
    num_seqs: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_KV: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    head = tl.program_id(0) % NUM_HEADS
    # Late tiles see the most keys, so they go first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // NUM_HEADS
    # Sequence s has tiles from cu_seqlens_q[s] // TILE_Q + s on; some are left over.
    seq, beyond = num_seqs * 0, num_seqs
    while beyond - seq > 1:
        middle = (seq + beyond) // 2
        reached = tl.load(cu_seqlens_q + middle) // TILE_Q + middle <= tile
        seq, beyond = tl.where(reached, middle, seq), tl.where(reached, beyond, middle)
    seq_start = tl.load(cu_seqlens_q + seq)
    first_token = seq_start + (tile - seq_start // TILE_Q - seq) * TILE_Q
    num_queries = tl.minimum(tl.load(cu_seqlens_q + seq + 1) - first_token, TILE_Q).to(tl.int32)
    if num_queries <= 0:
        return

    KV_DTYPE: tl.constexpr = query.dtype.element_ty if key_scale is None else tl.uint8
    if key_scale is not None:
        scale *= key_scale
    tile_offsets = tl.arange(0, TILE_Q)[:, None]
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    first_offset = (first_token * NUM_HEADS + head) * HEAD_DIM
    offsets = first_offset + (tile_offsets * (NUM_HEADS * HEAD_DIM) + dim)
    query_mask = (tile_offsets < num_queries) & (dim < HEAD_DIM)
    queries = tl.load(query + offsets, query_mask, 0.0)
    first_seq_len = tl.load(seq_lens + first_token).to(tl.int32)
    kv_head = head // (NUM_HEADS // NUM_KV_HEADS)
    key_offset, value_offset = kv_offsets(block_size, layer, kv_head, NUM_KV_HEADS, HEAD_DIM)
    kv_source = (block_table + tl.load(block_table_starts + first_token), key_offset, value_offset)
    total = empty_state(TILE_Q, HEAD_DIM_PADDED)
    state = total
    if window_starts is None:
        begin = first_seq_len // TILE_KV * TILE_KV
        total, state = online_softmax_loop(
            total, state, queries, scale, softcap, kv_source, 0, begin, None,
            KV_DTYPE, HEAD_DIM, TILE_KV, SEGMENTS, BLOCK_SIZE,
        )  # fmt: skip
        visibility = (0, 0, first_seq_len + tile_offsets)
    else:
        first = tl.load(window_starts + first_token).to(tl.int32)
        is_query = tile_offsets < num_queries
        starts = tl.load(window_starts + first_token + tile_offsets, is_query, 0).to(tl.int32)
        begin = first // TILE_KV * TILE_KV
        visibility = (first, starts, first_seq_len + tile_offsets)
    end = first_seq_len + num_queries - 1
    if lookaheads is not None:
        ahead = tl.load(lookaheads + first_token + tile_offsets, tile_offsets < num_queries, 0)
        ends = visibility[2] + ahead.to(tl.int32)
        end = tl.max(tl.where(tile_offsets < num_queries, ends, 0))
        visibility = (visibility[0], visibility[1], ends)
    total, state = online_softmax_loop(
        total, state, queries, scale, softcap, kv_source, begin, end, visibility,
        KV_DTYPE, HEAD_DIM, TILE_KV, SEGMENTS, BLOCK_SIZE,
    )  # fmt: skip
    if sinks is not None:
        sinks = tl.load(sinks + head + tl.zeros((TILE_Q,), tl.int32))
    tl.store(result + offsets, normalized(fold(total, state), sinks, value_scale), query_mask)
