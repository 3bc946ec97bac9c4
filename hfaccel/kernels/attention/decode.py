"""Paged attention for a decode step, with RoPE and the KV write in the same launch.

A program serves the query heads of one KV head, over one split of one token's context. The last
split to finish merges them all, with any that `shared_prefix` has made.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import (
    add_sinks,
    attend_reference,
    cap_scores,
    online_softmax_loop,
)
from hfaccel.kernels.attention.paged_kv import (
    BLOCK_SIZE,
    AttentionMetadata,
    kv_offsets,
    slot_pointer,
    write_kv,
)
from hfaccel.kernels.attention.prefill_reference import prefill_attention_reference
from hfaccel.kernels.attention.rope import head_arguments, load_heads, rope_and_write_kv_reference
from hfaccel.kernels.attention.shared_prefix import attend_to_shared, max_shared_splits
from hfaccel.kernels.attention.splits import merge_splits
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import LOG2_E, jit, next_power_of_two, pdl_wait, tl


def decode_attention_reference(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> Tensor:
    query, _ = rope_and_write_kv_reference(query, key, value, cos_sin, params, metadata)
    return _attend_by_token(query, params, metadata)


def verify_attention_reference(
    query: Tensor, params: AttentionParams, metadata: AttentionMetadata
) -> Tensor:
    attend = _attend_by_token if metadata.reference.is_decode else prefill_attention_reference
    return attend(query, params, metadata)


def _attend_by_token(query: Tensor, params: AttentionParams, metadata: AttentionMetadata) -> Tensor:
    # A KV head's query heads stand in for the query positions, so keys are not repeated.
    grouped = query.unflatten(1, (metadata.layout.num_kv_heads, -1))
    sinks = None if params.sinks is None else params.sinks.view(*grouped.shape[1:3], 1)

    def attend(tokens: Tensor | slice, states: Tensor, mask: Tensor | None) -> Tensor:
        return attend_reference(grouped[tokens], states[0], states[1], mask, params, sinks)

    return metadata.reference.attend_by_token(params.layer, attend).flatten(1)


def verify_attention(query: Tensor, params: AttentionParams, metadata: AttentionMetadata) -> Tensor:
    """Compute what `prefill_attention` does, for a few queries after a long context."""
    return decode_attention(query, None, None, None, params._replace(query_norm=None), metadata)


def decode_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> Tensor:
    """Attend with one new token per sequence. Returns [tokens, heads * head_dim].

    It takes the operands of `rope_and_write_kv`. Without `key` and `value`, those are in the cache
    already, and a sequence may have several new tokens.
    """
    _, num_kv_heads, head_dim, dtype, device, scales, _ = metadata.layout
    num_tokens, group_size = len(query), query.shape[1] // num_kv_heads
    gpu = runtime.gpu_properties(device)
    head_dim_padded = max(next_power_of_two(head_dim), 16)
    tile = tiles.decode_tile(
        num_tokens * num_kv_heads, group_size, head_dim_padded, dtype.itemsize, bool(scales), gpu
    )
    result = query.new_empty(num_tokens, query.shape[1] * head_dim)
    group_size_padded, shared_tile, capacity = next_power_of_two(group_size), None, tile.num_splits
    if metadata.shared and not (params.norms_span_heads and params.query_norm):
        shared_tile = tiles.shared_tile(group_size_padded, head_dim_padded, dtype.itemsize, gpu)
    if shared_tile:
        capacity += max_shared_splits(shared_tile, num_tokens * num_kv_heads)
    splits_shape = (num_tokens, num_kv_heads, capacity if capacity > 1 else 0, group_size)
    split_outputs = query.new_empty((*splits_shape, head_dim_padded), dtype=torch.float32)
    split_lse = query.new_empty(splits_shape, dtype=torch.float32)
    shared_lens = shared_splits = None
    if metadata.shared and shared_tile:
        shared_lens, shared_splits = (
            metadata.shared.lens,
            attend_to_shared(
                query, cos_sin, params, metadata, shared_tile, split_outputs, split_lse
            ),
        )
    # Tokens vary fastest, so rows that share blocks run together and meet in L2.
    _decode_attention[(num_tokens, num_kv_heads, tile.num_splits)](
        **head_arguments(query, key, value, cos_sin, params),
        result=result,
        split_outputs=split_outputs,
        split_lse=split_lse,
        split_capacity=capacity,
        min_split=tile.min_split,
        shared_lens=shared_lens,
        shared_splits=shared_splits,
        split_counters=metadata.split_counters,
        block_size=metadata.block_size,
        block_table=metadata.block_table,
        block_table_starts=metadata.block_table_starts,
        seq_lens=metadata.seq_lens,
        window_starts=metadata.window_starts,
        layer=params.layer,
        scale=params.scale * LOG2_E,
        softcap=params.softcap,
        sinks=params.sinks,
        kv_scales=metadata.layout.scales_of(params.layer),
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE_PADDED=group_size_padded,
        ROWS=max(group_size_padded, gpu.min_dot_rows),
        HEAD_DIM_PADDED=head_dim_padded,
        TILE_KV=tile.kv,
        NUM_WARPS=tile.num_warps,
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=gpu.supports_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=True,
    )
    return result


@jit("split_capacity", "min_split", "layer")
def _decode_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    value_norm: tl.tuple,
    result: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    split_capacity: tl.tensor,
    min_split: tl.tensor,
    shared_lens: tl.tensor,
    shared_splits: tl.tensor,
    split_counters: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    window_starts: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tuple,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    NORMS_SPAN_HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    TILE_KV: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    seq_len = tl.load(seq_lens + token).to(tl.int32)
    block_table += tl.load(block_table_starts + token)
    key_offset, value_offset = kv_offsets(block_size, layer, kv_head, NUM_KV_HEADS, HEAD_DIM)
    first = 0 if window_starts is None else tl.load(window_starts + token).to(tl.int32)
    if shared_lens is not None:
        first = tl.load(shared_lens + token).to(tl.int32)
    num_cached = seq_len if key is None else seq_len - 1
    tile_count = tl.cdiv(num_cached, TILE_KV) - first // TILE_KV
    most_splits = tl.minimum(tl.maximum(tile_count // min_split, 1), tl.num_programs(2))
    tiles_per_split = tl.maximum(tl.cdiv(tile_count, most_splits), 1)
    num_splits = tl.maximum(tl.cdiv(tile_count, tiles_per_split), 1)
    pdl_wait(USE_PDL)
    if (seq_len == 0) | (split >= num_splits):
        return

    num_shared = 0 if shared_splits is None else tl.load(shared_splits + token)
    KV_DTYPE: tl.constexpr = query.dtype.element_ty if kv_scales[0] is None else tl.uint8
    if kv_scales[0] is not None:
        scale *= kv_scales[0]
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    group_head = tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    head_mask, dim_mask = group_head < GROUP_SIZE, dim < HEAD_DIM
    queries = load_heads(
        query, token, kv_head * GROUP_SIZE + group_head, head_mask, query_norm, cos_sin,
        QUERY_STRIDES, NUM_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
    )  # fmt: skip
    running_max = tl.full((ROWS,), -1e30, tl.float32)
    running_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, HEAD_DIM_PADDED), tl.float32)
    if key is not None:
        # The first split stores the new token's KV and starts from it, so nobody reads it back.
        head, writes_kv = kv_head + tl.zeros((1, 1), tl.int32), split == 0
        new_key = load_heads(
            key, token, head, writes_kv, key_norm, cos_sin,
            KEY_STRIDES, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
        )  # fmt: skip
        new_value = load_heads(
            value, token, head, writes_kv, value_norm, None,
            VALUE_STRIDES, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
        )  # fmt: skip
        slot = slot_pointer(block_table, num_cached, KV_DTYPE, HEAD_DIM, BLOCK_SIZE) + dim
        new_key = write_kv(slot + key_offset, new_key, kv_scales[0], writes_kv & dim_mask)
        new_value = write_kv(slot + value_offset, new_value, kv_scales[1], writes_kv & dim_mask)
        own_score = cap_scores(tl.sum(queries.to(tl.float32) * new_key, 1), scale, softcap) * scale
        running_max = tl.where(writes_kv, own_score, running_max)
        running_sum += writes_kv.to(tl.float32)
        acc += tl.where(writes_kv, new_value, 0.0)
    if sinks is not None:
        member = tl.arange(0, ROWS)
        is_own = (member < GROUP_SIZE) & (split == 0)
        own_sinks = tl.load(sinks + kv_head * GROUP_SIZE + member, is_own, float("-inf"))
        running_max, running_sum, acc = add_sinks((running_max, running_sum, acc), own_sinks)

    begin = (first // TILE_KV + split * tiles_per_split) * TILE_KV
    end = tl.minimum(begin + tiles_per_split * TILE_KV, num_cached)
    running_max, running_sum, acc = online_softmax_loop(
        (running_max, running_sum, acc),
        queries,
        scale,
        softcap,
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
    if kv_scales[1] is not None:
        acc *= kv_scales[1]

    program = token * NUM_KV_HEADS + kv_head
    result += program * GROUP_SIZE * HEAD_DIM
    if num_shared + num_splits == 1:
        tl.store(result + group_head * HEAD_DIM + dim, acc, head_mask & dim_mask)
    else:
        split_lse += program * split_capacity * GROUP_SIZE
        split_outputs += program * split_capacity * GROUP_SIZE * HEAD_DIM_PADDED
        mine = (num_shared + split) * GROUP_SIZE + group_head
        tl.store(split_lse + mine, (running_max + tl.log2(running_sum))[:, None], head_mask)
        tl.store(split_outputs + mine * HEAD_DIM_PADDED + dim, acc, head_mask)
        tl.debug_barrier()
        is_last = num_splits == 1
        if num_splits > 1:
            is_last = tl.atomic_add(split_counters + program, 1) == num_splits - 1
        if is_last:
            tl.store(split_counters + program, 0)
            merge_splits(
                result,
                split_outputs,
                split_lse,
                num_shared + num_splits,
                GROUP_SIZE,
                GROUP_SIZE_PADDED,
                HEAD_DIM,
                HEAD_DIM_PADDED,
                NUM_WARPS,
            )
