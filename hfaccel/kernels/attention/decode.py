"""Paged attention for a decode step, with RoPE and the KV write in the same launch.

A program serves the query heads of one KV head, over one split of one token's context. The last
split to finish merges them all.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import online_softmax_loop
from hfaccel.kernels.attention.paged_kv import (
    BLOCK_SIZE,
    AttentionMetadata,
    kv_offsets,
    slot_pointer,
    write_kv,
)
from hfaccel.kernels.attention.rope import head_norms, load_rotated, rope_and_write_kv_reference
from hfaccel.kernels.attention.splits import merge_splits
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import LOG2_E, jit, next_power_of_two, pdl_wait, tl


def decode_attention_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: Tensor,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> Tensor:
    query, _ = rope_and_write_kv_reference(query, key, value, cos_sin, params, metadata)
    kv, mask = metadata.reference, metadata.reference.decode_mask
    keys, values = kv.read_kv(params.layer)[..., : max(kv.final_seq_lens), :]
    # A KV head's query heads stand in for the query positions, so keys are not repeated.
    grouped = query.unflatten(1, (metadata.layout.num_kv_heads, -1))
    attend = partial(F.scaled_dot_product_attention, attn_mask=mask, scale=params.scale)
    output = attend(grouped, keys, values)
    # Masking does not stop NaN, and a masked key may be another row's.
    if mask is not None and output.isnan().any():
        output = attend(grouped, keys.masked_fill(~mask.mT, 0), values.masked_fill(~mask.mT, 0))
    return output.flatten(1)


def verify_attention(query: Tensor, params: AttentionParams, metadata: AttentionMetadata) -> Tensor:
    """Compute what `prefill_attention` does, for a few queries after a long context."""
    return decode_attention(query.flatten(1), None, None, None, params, metadata)


def decode_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> Tensor:
    """Attend with one new token per sequence; all are [tokens, heads * head_dim].

    Without `key`, `value` and `cos_sin`, `rope_and_write_kv` has already run, and a sequence
    may have several new tokens.
    """
    _, num_kv_heads, head_dim, dtype, device, scales, _ = metadata.layout
    num_tokens, group_size = len(query), query.shape[1] // (num_kv_heads * head_dim)
    gpu = runtime.gpu_properties(device)
    head_dim_padded = max(next_power_of_two(head_dim), 16)
    tile = tiles.decode_tile(
        num_tokens * num_kv_heads, group_size, head_dim_padded * dtype.itemsize, bool(scales), gpu
    )
    result = query.new_empty(query.shape)
    splits_to_merge = tile.num_splits if tile.num_splits > 1 else 0
    splits_shape = (num_tokens, num_kv_heads, splits_to_merge, group_size)
    # Tokens vary fastest, so rows that share blocks run together and meet in L2.
    _decode_attention[(num_tokens, num_kv_heads, tile.num_splits)](
        query,
        key,
        value,
        cos_sin,
        *head_norms(params),
        result,
        query.new_empty((*splits_shape, head_dim_padded), dtype=torch.float32),
        query.new_empty(splits_shape, dtype=torch.float32),
        metadata.split_counters,
        metadata.block_size,
        metadata.block_table,
        metadata.block_table_starts,
        metadata.seq_lens,
        metadata.window_starts,
        params.layer,
        params.scale * LOG2_E,
        *metadata.layout.scales_of(params.layer),
        QUERY_STRIDE=query.stride(0),
        KV_STRIDE=0 if key is None else key.stride(0),
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE=group_size,
        GROUP_SIZE_PADDED=next_power_of_two(group_size),
        HEAD_DIM=head_dim,
        HEAD_DIM_PADDED=head_dim_padded,
        INTERLEAVED_ROPE=params.interleaved_rope,
        TILE_KV=tile.kv,
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=gpu.supports_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=True,
    )
    return result


@jit("layer")
def _decode_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos_sin: tl.tensor,
    query_norm_weight: tl.tensor,
    query_eps: tl.tensor,
    key_norm_weight: tl.tensor,
    key_eps: tl.tensor,
    result: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    split_counters: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    window_starts: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    INTERLEAVED_ROPE: tl.constexpr,
    TILE_KV: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    seq_len = tl.load(seq_lens + token).to(tl.int32)
    block_table += tl.load(block_table_starts + token)
    key_offset, value_offset = kv_offsets(block_size, layer, kv_head, NUM_KV_HEADS, HEAD_DIM)
    first = 0 if window_starts is None else tl.load(window_starts + token).to(tl.int32)
    num_cached = seq_len if key is None else seq_len - 1
    tile_count = tl.cdiv(num_cached, TILE_KV) - first // TILE_KV
    tiles_per_split = tl.maximum(tl.cdiv(tile_count, tl.num_programs(2)), 1)
    num_splits = tl.maximum(tl.cdiv(tile_count, tiles_per_split), 1)
    pdl_wait(USE_PDL)
    if (seq_len == 0) | (split >= num_splits):
        return

    KV_DTYPE: tl.constexpr = query.dtype.element_ty if key_scale is None else tl.uint8
    if key_scale is not None:
        scale *= key_scale
    ROWS: tl.constexpr = max(GROUP_SIZE_PADDED, 16)  # The least that a dot takes.
    group_head = tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    head_mask, dim_mask = group_head < GROUP_SIZE, dim < HEAD_DIM
    starts = query + token * QUERY_STRIDE + (kv_head * GROUP_SIZE + group_head) * HEAD_DIM
    running_max = tl.full((ROWS,), -1e30, tl.float32)
    running_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, HEAD_DIM_PADDED), tl.float32)
    if key is None:
        queries = tl.load(starts + dim, head_mask & dim_mask, 0.0)
    else:
        # The first split stores the new token's KV and starts from it, so nobody reads it back.
        cos_sin += token * 2 * HEAD_DIM
        queries = load_rotated(
            starts,
            head_mask,
            cos_sin,
            query_norm_weight,
            query_eps,
            HEAD_DIM,
            HEAD_DIM_PADDED,
            INTERLEAVED_ROPE,
        )
        offset = token * KV_STRIDE + kv_head * HEAD_DIM + tl.zeros((1, 1), tl.int32)
        writes_kv = split == 0
        new_key = load_rotated(
            key + offset,
            writes_kv,
            cos_sin,
            key_norm_weight,
            key_eps,
            HEAD_DIM,
            HEAD_DIM_PADDED,
            INTERLEAVED_ROPE,
        )
        new_value = tl.load(value + offset + dim, writes_kv & dim_mask, 0.0)
        slot = slot_pointer(block_table, num_cached, KV_DTYPE, HEAD_DIM, BLOCK_SIZE) + dim
        new_key = write_kv(slot + key_offset, new_key, key_scale, writes_kv & dim_mask)
        new_value = write_kv(slot + value_offset, new_value, value_scale, writes_kv & dim_mask)
        own_score = tl.sum(queries.to(tl.float32) * new_key, 1) * scale
        running_max = tl.where(writes_kv, own_score, running_max)
        running_sum += writes_kv.to(tl.float32)
        acc += new_value

    begin = (first // TILE_KV + split * tiles_per_split) * TILE_KV
    end = tl.minimum(begin + tiles_per_split * TILE_KV, num_cached)
    running_max, running_sum, acc = online_softmax_loop(
        (running_max, running_sum, acc),
        queries,
        scale,
        (block_table, key_offset, value_offset),
        begin,
        end,
        (first, first, end),
        KV_DTYPE,
        HEAD_DIM,
        TILE_KV,
        BLOCK_SIZE,
    )
    acc /= running_sum[:, None]
    if value_scale is not None:
        acc *= value_scale

    program = token * NUM_KV_HEADS + kv_head
    result += program * GROUP_SIZE * HEAD_DIM
    if num_splits == 1:
        tl.store(result + group_head * HEAD_DIM + dim, acc, head_mask & dim_mask)
    else:
        split_lse += program * tl.num_programs(2) * GROUP_SIZE
        split_outputs += program * tl.num_programs(2) * GROUP_SIZE * HEAD_DIM_PADDED
        mine = split * GROUP_SIZE + group_head
        tl.store(split_lse + mine, (running_max + tl.log2(running_sum))[:, None], head_mask)
        tl.store(split_outputs + mine * HEAD_DIM_PADDED + dim, acc, head_mask)
        tl.debug_barrier()
        if tl.atomic_add(split_counters + program, 1) == num_splits - 1:
            tl.store(split_counters + program, 0)
            merge_splits(
                result,
                split_outputs,
                split_lse,
                num_splits,
                GROUP_SIZE,
                GROUP_SIZE_PADDED,
                HEAD_DIM,
                HEAD_DIM_PADDED,
            )
