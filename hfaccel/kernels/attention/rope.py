"""Rotary embedding of queries and keys, and the write of keys and values to their blocks.

`cos_sin` is [tokens, 2, head_dim]: each token's cosines, then its sines.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.paged_kv import (
    BLOCK_SIZE,
    AttentionMetadata,
    kv_offsets,
    slot_pointer,
    write_kv,
)
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.rms_norm import rms_norm_reference
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl


def rope_and_write_kv_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: Tensor,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> tuple[Tensor, Tensor]:
    head_dim, num_kv_heads = metadata.layout.head_dim, metadata.layout.num_kv_heads
    if params.query_norm and params.key_norm:
        query = rms_norm_reference(query.unflatten(1, (-1, head_dim)), params.query_norm)
        key = rms_norm_reference(key.unflatten(1, (-1, head_dim)), params.key_norm)
    x = torch.cat([query, key], 1).view(len(value), -1, head_dim)
    if params.interleaved_rope:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        low, high = x.chunk(2, -1)
        partners = torch.cat([-high, low], -1)
    cos, sin = cos_sin.chunk(2, 1)
    query, key = (x * cos + partners * sin).to(value.dtype).tensor_split([-num_kv_heads], 1)
    metadata.reference.write_kv(params.layer, key, value.view_as(key))
    return query, key


def rope_and_write_kv(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: Tensor,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys, and write keys and values to the cache.

    Takes [tokens, heads * head_dim]. Returns queries and keys, [tokens, heads, head_dim].
    """
    _, num_kv_heads, head_dim, _, device, *_ = metadata.layout
    num_tokens, num_heads = len(query), query.shape[1] // head_dim
    rotated_query = query.new_empty(num_tokens, num_heads, head_dim)
    rotated_key = key.new_empty(num_tokens, num_kv_heads, head_dim)
    use_pdl = runtime.gpu_properties(device).supports_pdl
    _rope_and_write_kv[(num_tokens,)](
        query,
        key,
        value,
        cos_sin,
        *head_norms(params),
        rotated_query,
        rotated_key,
        metadata.block_size,
        metadata.block_table,
        metadata.block_table_starts,
        metadata.seq_lens,
        params.layer,
        *metadata.layout.scales_of(params.layer),
        QUERY_STRIDE=query.stride(0),
        KV_STRIDE=key.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        HEAD_DIM_PADDED=next_power_of_two(head_dim),
        INTERLEAVED_ROPE=params.interleaved_rope,
        TILE_HEADS=min(next_power_of_two(num_heads), 8),
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=use_pdl,
        launch_pdl=use_pdl,
        enable_fp_fusion=True,
    )
    return rotated_query, rotated_key


def head_norms(params: AttentionParams) -> tuple[Tensor | None, float, Tensor | None, float]:
    """Return the per-head norms as kernel arguments."""
    return (*(params.query_norm or (None, 0.0)), *(params.key_norm or (None, 0.0)))


@jit()
def load_rotated(
    starts: tl.tensor,
    head_mask: tl.tensor,
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    INTERLEAVED_ROPE: tl.constexpr,
) -> tl.tensor:
    """Load the heads at `starts` [heads, 1], normalise and rotate in fp32, and round once."""
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    partner = dim ^ 1 if INTERLEAVED_ROPE else (dim + HEAD_DIM // 2) % HEAD_DIM
    dim_mask = dim < HEAD_DIM
    x = tl.load(starts + dim, head_mask & dim_mask, 0.0).to(tl.float32)
    other = tl.load(starts + partner, head_mask & dim_mask, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        x *= scale * tl.load(norm_weight + dim, dim_mask, 0.0).to(tl.float32)
        other *= scale * tl.load(norm_weight + partner, dim_mask, 0.0).to(tl.float32)
    cos = tl.load(cos_sin + dim, dim_mask, 0.0).to(tl.float32)
    sin = tl.load(cos_sin + HEAD_DIM + dim, dim_mask, 0.0).to(tl.float32)
    rotated = x * cos
    is_first_of_pair = dim % 2 == 0 if INTERLEAVED_ROPE else dim < HEAD_DIM // 2
    rotated += other * tl.where(is_first_of_pair, -sin, sin)
    return rotated.to(starts.dtype.element_ty)


@jit("layer")
def _rope_and_write_kv(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos_sin: tl.tensor,
    query_norm_weight: tl.tensor,
    query_eps: tl.tensor,
    key_norm_weight: tl.tensor,
    key_eps: tl.tensor,
    rotated_query: tl.tensor,
    rotated_key: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    layer: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    INTERLEAVED_ROPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pdl_wait(USE_PDL)
    seq_len = tl.load(seq_lens + token)
    if seq_len == 0:
        return
    cos_sin += token * 2 * HEAD_DIM
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    dim_mask = dim < HEAD_DIM

    for first in range(0, NUM_HEADS, TILE_HEADS):
        head = first + tl.arange(0, TILE_HEADS)[:, None]
        starts = query + token * QUERY_STRIDE + head * HEAD_DIM
        x = load_rotated(
            starts,
            head < NUM_HEADS,
            cos_sin,
            query_norm_weight,
            query_eps,
            HEAD_DIM,
            HEAD_DIM_PADDED,
            INTERLEAVED_ROPE,
        )
        pointers = rotated_query + (token * NUM_HEADS + head) * HEAD_DIM + dim
        tl.store(pointers, x, (head < NUM_HEADS) & dim_mask)

    block_table += tl.load(block_table_starts + token)
    KV_DTYPE: tl.constexpr = key.dtype.element_ty if key_scale is None else tl.uint8
    slot = slot_pointer(block_table, seq_len - 1, KV_DTYPE, HEAD_DIM, BLOCK_SIZE) + dim
    for first in range(0, NUM_KV_HEADS, TILE_HEADS):
        head = first + tl.arange(0, TILE_HEADS)[:, None]
        mask = (head < NUM_KV_HEADS) & dim_mask
        offset = token * KV_STRIDE + head * HEAD_DIM
        x = load_rotated(
            key + offset,
            head < NUM_KV_HEADS,
            cos_sin,
            key_norm_weight,
            key_eps,
            HEAD_DIM,
            HEAD_DIM_PADDED,
            INTERLEAVED_ROPE,
        )
        tl.store(rotated_key + (token * NUM_KV_HEADS + head) * HEAD_DIM + dim, x, mask)
        key_offset, value_offset = kv_offsets(block_size, layer, head, NUM_KV_HEADS, HEAD_DIM)
        write_kv(slot + key_offset, x, key_scale, mask)
        x = tl.load(value + offset + dim, mask)
        write_kv(slot + value_offset, x, value_scale, mask)
