"""Paged attention for a decode step, with RoPE and the KV write in the same launch.

A program, or *split*, serves the query heads of one KV head, over some pieces of one token's
context; see `segments`. The first goes on from what `shared_prefix` has made, and the last to
finish folds them all.
"""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import (
    attend_reference,
    normalized,
    online_softmax_loop,
    prefetch_tile,
)
from hfaccel.kernels.attention.paged_kv import (
    BLOCK_SIZE,
    AttentionMetadata,
    kv_offsets,
    slot_pointer,
    write_kv,
)
from hfaccel.kernels.attention.prefill_reference import prefill_attention_reference
from hfaccel.kernels.attention.reference_kv import reference_kv
from hfaccel.kernels.attention.rope import (
    head_arguments,
    load_angles,
    load_heads,
    rope_and_write_kv_reference,
)
from hfaccel.kernels.attention.segments import (
    empty_pieces,
    empty_state,
    fold,
    fold_pieces,
    piece_bounds,
    plan_pieces,
    segment_sizes,
    store_piece,
)
from hfaccel.kernels.attention.shared_prefix import attend_to_shared
from hfaccel.kernels.drafts.nodes import root_slot
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import (
    LOG2_E,
    gdc_launch_dependents,
    gdc_wait,
    jit,
    next_power_of_two,
    tl,
)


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
    attend = _attend_by_token if reference_kv(metadata).is_decode else prefill_attention_reference
    return attend(query, params, metadata)


def _attend_by_token(query: Tensor, params: AttentionParams, metadata: AttentionMetadata) -> Tensor:
    # A KV head's query heads stand in for the query positions, so keys are not repeated.
    grouped = query.unflatten(1, (metadata.layout.num_kv_heads, -1))
    sinks = None if params.sinks is None else params.sinks.view(*grouped.shape[1:3], 1)

    def attend(tokens: Tensor | slice, states: Tensor, mask: Tensor | None) -> Tensor:
        return attend_reference(grouped[tokens], states[0], states[1], mask, params, sinks)

    return reference_kv(metadata).attend_by_token(params.layer, attend).flatten(1)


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
    num_tokens = len(query)
    group_size = query.shape[1] // num_kv_heads
    gpu = runtime.gpu_properties(device)
    head_dim_padded = max(next_power_of_two(head_dim), 16)
    tile = tiles.decode_tile(
        num_tokens * num_kv_heads, group_size, head_dim_padded, dtype.itemsize, bool(scales), gpu
    )
    result = query.new_empty(num_tokens, query.shape[1] * head_dim)
    pieces = empty_pieces(query, head_dim_padded, tile.num_splits)
    shared = None
    if metadata.shared and not (params.norms_span_heads and params.query_norm):
        shared = attend_to_shared(query, cos_sin, params, metadata, head_dim_padded)
    # Tokens vary fastest, so rows that share blocks run together and meet in L2.
    _decode_attention[(num_tokens, num_kv_heads, tile.num_splits)](
        **head_arguments(query, key, value, cos_sin, params),
        result=result,
        pieces=pieces[:3],
        capacity=pieces.capacity,
        shared=shared and (shared.lens, shared.counts, shared.pieces[:3]),
        shared_capacity=shared.pieces.capacity if shared else 0,
        split_counters=metadata.split_counters,
        block_size=metadata.block_size,
        block_table=metadata.block_table,
        block_table_starts=metadata.block_table_starts,
        seq_lens=metadata.seq_lens,
        window_starts=metadata.window_starts,
        trees=metadata.trees and metadata.trees.records,
        layer=params.layer,
        scale=params.scale * LOG2_E,
        softcap=params.softcap,
        sinks=params.sinks,
        kv_scales=metadata.layout.scales_of(params.layer),
        NUM_KV_HEADS=num_kv_heads,
        GROUP_SIZE_PADDED=next_power_of_two(group_size),
        ROWS=max(next_power_of_two(group_size), gpu.min_dot_rows),
        HEAD_DIM_PADDED=head_dim_padded,
        TILE_KV=tile.kv,
        NUM_WARPS=tile.num_warps,
        SEGMENTS=segment_sizes(metadata.window_starts is not None),
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=gpu.supports_pdl,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=False,
    )
    return result


@jit("capacity", "shared_capacity", "layer")
def _decode_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    value_norm: tl.tuple,
    result: tl.tensor,
    pieces: tl.tuple,
    capacity: tl.tensor,
    shared: tl.tuple,
    shared_capacity: tl.tensor,
    split_counters: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    window_starts: tl.tensor,
    trees: tl.tensor,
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
    SEGMENTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    KV_DTYPE: tl.constexpr = query.dtype.element_ty if kv_scales[0] is None else tl.uint8
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    seq_len = tl.load(seq_lens + token).to(tl.int32)
    block_table += tl.load(block_table_starts + token)
    key_offset, value_offset = kv_offsets(block_size, layer, kv_head, NUM_KV_HEADS, HEAD_DIM)
    first = seq_len * 0 if window_starts is None else tl.load(window_starts + token).to(tl.int32)
    if shared is not None:
        first = tl.load(shared[0] + token).to(tl.int32)
    num_pieces, num_splits, second_segment = plan_pieces(
        first, seq_len, tl.num_programs(2), capacity, SEGMENTS
    )
    if trees is not None:
        first_gathered = (root_slot(trees, token) + 1) // TILE_KV * TILE_KV
    angles = None if cos_sin is None else load_angles(cos_sin, token, HEAD_DIM_PADDED, ROPE)
    if key is not None:
        slot = slot_pointer(block_table, tl.maximum(seq_len - 1, 0), KV_DTYPE, HEAD_DIM, BLOCK_SIZE)
    kv_source = (block_table, key_offset, value_offset)
    is_idle = (seq_len == 0) | (split >= num_splits)
    if USE_PDL:
        if not is_idle:
            bounds = piece_bounds(split, second_segment, first, seq_len, SEGMENTS)
            prefetch_tile(
                kv_source, bounds[0] // TILE_KV * TILE_KV, bounds[1],
                KV_DTYPE, HEAD_DIM, HEAD_DIM_PADDED, TILE_KV, BLOCK_SIZE,
            )  # fmt: skip
        gdc_wait()
        # The next kernel prefetches. If there are pieces, memory is idle for that during the fold.
        if num_pieces == 1:
            gdc_launch_dependents()
    if is_idle:
        return

    if kv_scales[0] is not None:
        scale *= kv_scales[0]
    member = tl.arange(0, ROWS)
    is_member = member < GROUP_SIZE
    queries = load_heads(
        query, token, kv_head * GROUP_SIZE + member[:, None], is_member[:, None], query_norm,
        angles, QUERY_STRIDES, NUM_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
    )  # fmt: skip
    stride = tl.where(split == 0, num_pieces, num_splits - 1)
    if key is not None:
        # The split with the last piece stores the new token's KV, and reads it with the rest.
        writes_kv = (num_pieces - 1 - split) % stride == 0
        head = kv_head + tl.zeros((1, 1), tl.int32)
        new_key = load_heads(
            key, token, head, writes_kv, key_norm, angles,
            KEY_STRIDES, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
        )  # fmt: skip
        new_value = load_heads(
            value, token, head, writes_kv, value_norm, None,
            VALUE_STRIDES, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
        )  # fmt: skip
        dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
        write_kv(slot + key_offset + dim, new_key, kv_scales[0], writes_kv & (dim < HEAD_DIM))
        write_kv(slot + value_offset + dim, new_value, kv_scales[1], writes_kv & (dim < HEAD_DIM))
        tl.debug_barrier()

    program = token * NUM_KV_HEADS + kv_head
    result += program * GROUP_SIZE * HEAD_DIM
    if sinks is not None:
        sinks += kv_head * GROUP_SIZE
    first_place = program * capacity * GROUP_SIZE
    for piece in range(split, num_pieces, stride):
        empty = empty_state(ROWS, HEAD_DIM_PADDED)
        total = empty
        if shared is not None:
            total = _as_rows(
                fold_pieces(
                    shared[2], program * shared_capacity * GROUP_SIZE,
                    tl.load(shared[1] + token, piece == 0, 0),
                    GROUP_SIZE, GROUP_SIZE_PADDED, HEAD_DIM_PADDED, NUM_WARPS, 4,
                ),
                ROWS,
            )  # fmt: skip
        begin, end = piece_bounds(piece, second_segment, first, seq_len, SEGMENTS)
        first_tile = begin // TILE_KV * TILE_KV
        in_order = end  # Up to here, keys lie in their own slots.
        if trees is not None:
            in_order = tl.minimum(tl.maximum(first_gathered, first_tile), end)
        total, state = online_softmax_loop(
            total, empty, queries, scale, softcap, kv_source, first_tile, in_order,
            (begin, begin, end), KV_DTYPE, HEAD_DIM, TILE_KV, SEGMENTS, BLOCK_SIZE,
        )  # fmt: skip
        if trees is not None:
            total, state = online_softmax_loop(
                total, state, queries, scale, softcap, kv_source, in_order, end,
                (begin, begin, end), KV_DTYPE, HEAD_DIM, TILE_KV, SEGMENTS, BLOCK_SIZE,
                (trees, token),
            )  # fmt: skip
        total = fold(total, state)
        if num_pieces == 1:
            _store_outputs(result, total, sinks, kv_scales[1], GROUP_SIZE, HEAD_DIM)
        else:
            store_piece(pieces, first_place + piece * GROUP_SIZE + member, total, is_member)

    if num_pieces > 1:
        if USE_PDL:
            gdc_launch_dependents()
        tl.debug_barrier()
        if tl.atomic_add(split_counters + program, 1) == num_splits - 1:
            tl.store(split_counters + program, 0)
            whole = fold_pieces(
                pieces, first_place, num_pieces,
                GROUP_SIZE, GROUP_SIZE_PADDED, HEAD_DIM_PADDED, NUM_WARPS, 16,
            )  # fmt: skip
            _store_outputs(result, whole, sinks, kv_scales[1], GROUP_SIZE, HEAD_DIM)


@jit()
def _as_rows(state: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """Repeat a group's state, to fill the rows of a dot."""
    GROUP: tl.constexpr = state[2].shape[0]
    DIM: tl.constexpr = state[2].shape[1]
    return (
        tl.reshape(tl.broadcast_to(state[0][None, :], (ROWS // GROUP, GROUP)), (ROWS,)),
        tl.reshape(tl.broadcast_to(state[1][None, :], (ROWS // GROUP, GROUP)), (ROWS,)),
        tl.reshape(tl.broadcast_to(state[2][None, :, :], (ROWS // GROUP, GROUP, DIM)), (ROWS, DIM)),
    )


@jit()
def _store_outputs(
    result: tl.tensor,
    state: tl.tuple,
    sinks: tl.tensor,
    value_scale: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    member = tl.arange(0, state[2].shape[0])
    dim = tl.arange(0, state[2].shape[1])[None, :]
    if sinks is not None:
        sinks = tl.load(sinks + member, member < GROUP_SIZE, 0.0)
    mask = (member < GROUP_SIZE)[:, None] & (dim < HEAD_DIM)
    tl.store(result + member[:, None] * HEAD_DIM + dim, normalized(state, sinks, value_scale), mask)
