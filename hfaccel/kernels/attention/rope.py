"""Norms and rotary embedding of queries and keys, and the write of keys and values to blocks.

Queries, keys and values are [tokens, heads, head_dim], and may be slices of wider tensors. A layer
that reads another's KV has neither keys nor values.

`cos_sin` is [tokens, 2, pairs]: each token's cosines, then its sines. RoPE turns the first
2 * pairs channels of a head, or none if `cos_sin` is None.
"""

from __future__ import annotations

from typing import Any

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
from hfaccel.kernels.attention.reference_kv import reference_kv
from hfaccel.kernels.drafts.nodes import path_slots
from hfaccel.kernels.operands import AttentionParams, RMSNorm
from hfaccel.kernels.rms_norm import (
    load_norm_weight,
    norm_arguments,
    ordered_sum,
    rms_norm_reference,
)
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, pdl_wait, tl


def rope_and_write_kv_reference(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> tuple[Tensor, Tensor | None]:
    def normed(x: Tensor, norm: RMSNorm | None) -> Tensor:
        if norm is None:
            return x
        return rms_norm_reference(x.flatten(1) if params.norms_span_heads else x, norm).view_as(x)

    x = normed(query, params.query_norm)
    dtype = query.dtype
    if key is None or value is None:
        return _rotate_reference(x, cos_sin, params.interleaved_rope).to(dtype), None
    x = torch.cat([x, normed(key, params.key_norm)], 1)
    rotated = _rotate_reference(x, cos_sin, params.interleaved_rope).to(dtype)
    query, key = rotated.split([query.shape[1], key.shape[1]], 1)
    reference_kv(metadata).write_kv(params.layer, key, normed(value, params.value_norm))
    return query, key


def _rotate_reference(x: Tensor, cos_sin: Tensor | None, interleaved: bool) -> Tensor:
    if cos_sin is None:
        return x
    cos, sin = cos_sin.chunk(2, 1)
    pairs = cos_sin.shape[2]
    if interleaved:
        first = x[..., : 2 * pairs : 2]
        second = x[..., 1 : 2 * pairs : 2]
        rest = x[..., 2 * pairs :]
    else:
        first, second, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], 2)
    turned = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        turned = [torch.stack(turned, 3).flatten(2)]
    return torch.cat([*turned, rest], 2)


def rope_and_write_kv(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cos_sin: Tensor | None,
    params: AttentionParams,
    metadata: AttentionMetadata,
) -> tuple[Tensor, Tensor | None]:
    """Return the normed and rotated queries and keys, and write keys and values to the cache."""
    rotated_query = query.new_empty(query.shape)
    rotated_key = None if key is None else key.new_empty(key.shape)
    num_tokens, num_heads, head_dim = query.shape
    layout = metadata.layout
    gpu = runtime.gpu_properties(layout.device)
    tile_heads = min(next_power_of_two(num_heads), 8)
    num_tiles = ceil_div(num_heads, tile_heads) + ceil_div(layout.num_kv_heads, tile_heads)
    # A few tokens, such as drafts, would leave most of the card idle.
    _rope_and_write_kv[(num_tokens, num_tiles if num_tokens <= gpu.num_sms else 1)](
        **head_arguments(query, key, value, cos_sin, params),
        rotated_query=rotated_query,
        rotated_key=rotated_key,
        block_size=metadata.block_size,
        block_table=metadata.block_table,
        block_table_starts=metadata.block_table_starts,
        seq_lens=metadata.seq_lens,
        trees=metadata.trees and metadata.trees.records,
        layer=params.layer,
        kv_scales=layout.scales_of(params.layer),
        NUM_KV_HEADS=layout.num_kv_heads,
        HEAD_DIM_PADDED=next_power_of_two(head_dim),
        TILE_HEADS=tile_heads,
        BLOCK_SIZE=BLOCK_SIZE,
        USE_PDL=gpu.supports_pdl,
        launch_pdl=gpu.supports_pdl,
        enable_fp_fusion=False,
    )
    return rotated_query, rotated_key


def head_arguments(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cos_sin: Tensor | None,
    params: AttentionParams,
) -> dict[str, Any]:
    """Return the arguments that both kernels pass on to `load_heads`."""
    _, num_heads, head_dim = query.shape
    return {
        "query": query,
        "key": key,
        "value": value,
        "cos_sin": cos_sin,
        "query_norm": norm_arguments(params.query_norm),
        "key_norm": norm_arguments(params.key_norm),
        "value_norm": norm_arguments(params.value_norm),
        "QUERY_STRIDES": query.stride()[:2],
        "KEY_STRIDES": (0, 0) if key is None else key.stride()[:2],
        "VALUE_STRIDES": (0, 0) if value is None else value.stride()[:2],
        "NUM_HEADS": num_heads,
        "HEAD_DIM": head_dim,
        "NORMS_SPAN_HEADS": params.norms_span_heads,
        "ROPE": (
            (0, 0, 0, False)
            if cos_sin is None
            else (cos_sin.shape[2], *cos_sin.stride()[:2], params.interleaved_rope)
        ),
    }


@jit()
def load_angles(
    cos_sin: tl.tensor, token: tl.tensor, HEAD_DIM_PADDED: tl.constexpr, ROPE: tl.constexpr
) -> tl.tuple:
    """Return each channel's factor, and that of its partner. No kernel of a pass writes these.

    ROPE holds the number of pairs, the two strides of `cos_sin`, and whether pairs interleave.
    """
    PAIRS: tl.constexpr = ROPE[0]
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    cos_sin += token * ROPE[1] + (dim // 2 if ROPE[3] else dim % PAIRS)
    is_first = dim % 2 == 0 if ROPE[3] else dim < PAIRS
    cos = tl.load(cos_sin, dim < 2 * PAIRS, 1.0).to(tl.float32)
    sin = tl.load(cos_sin + ROPE[2], dim < 2 * PAIRS, 0.0).to(tl.float32)
    return cos, tl.where(is_first, -sin, sin)


@jit()
def load_heads(
    x: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    head_mask: tl.tensor,
    norm: tl.tuple,
    angles: tl.tuple,
    STRIDES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    NORMS_SPAN_HEADS: tl.constexpr,
    ROPE: tl.constexpr,
) -> tl.tensor:
    """Load a token's heads, `head` [heads, 1]; normalise and rotate in fp32, and round once."""
    row, dim = x + token * STRIDES[0], tl.arange(0, HEAD_DIM_PADDED)[None, :]
    starts, dim_mask = row + head * STRIDES[1], dim < HEAD_DIM
    heads = tl.load(starts + dim, head_mask & dim_mask, 0.0).to(tl.float32)
    if norm[1] is not None:
        if NORMS_SPAN_HEADS:
            first_weight, weight_mask = head * HEAD_DIM, head_mask & dim_mask
            mean_square = _mean_square(row, STRIDES[1], NUM_HEADS, HEAD_DIM, HEAD_DIM_PADDED)
        else:
            first_weight, weight_mask = 0, dim_mask
            mean_square = ordered_sum(heads * heads) / HEAD_DIM
        scale = tl.rsqrt(mean_square + norm[1])
        heads *= scale * load_norm_weight(norm, first_weight + dim, weight_mask)

    if angles is not None:
        PAIRS: tl.constexpr = ROPE[0]
        partner = dim ^ 1 if ROPE[3] else (dim + PAIRS) % (2 * PAIRS)
        turns = dim < 2 * PAIRS
        others = tl.load(starts + partner, head_mask & turns, 0.0).to(tl.float32)
        if norm[1] is not None:
            others *= scale * load_norm_weight(norm, first_weight + partner, weight_mask & turns)
        heads = tl.fma(heads, angles[0], others * angles[1])
    return heads.to(x.dtype.element_ty)


@jit()
def _mean_square(
    row: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
) -> tl.tensor:
    """Average the squares of all of one token's heads."""
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    squares = tl.zeros((8, HEAD_DIM_PADDED), tl.float32)
    for first in tl.static_range(0, NUM_HEADS, 8):
        head = first + tl.arange(0, 8)[:, None]
        mask = (head < NUM_HEADS) & (dim < HEAD_DIM)
        values = tl.load(row + head * HEAD_STRIDE + dim, mask, 0.0).to(tl.float32)
        squares += values * values
    return ordered_sum(tl.trans(ordered_sum(squares))) / (NUM_HEADS * HEAD_DIM)


@jit("layer")
def _rope_and_write_kv(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    value_norm: tl.tuple,
    rotated_query: tl.tensor,
    rotated_key: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    trees: tl.tensor,
    layer: tl.tensor,
    kv_scales: tl.tuple,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    VALUE_STRIDES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    NORMS_SPAN_HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    angles = None if cos_sin is None else load_angles(cos_sin, token, HEAD_DIM_PADDED, ROPE)
    pdl_wait(USE_PDL)
    seq_len = tl.load(seq_lens + token)
    if seq_len == 0:
        return
    dim = tl.arange(0, HEAD_DIM_PADDED)[None, :]
    dim_mask = dim < HEAD_DIM

    # A token's programs take its query heads from the first on, and its KV heads from the last.
    first_head = tl.program_id(1) * TILE_HEADS
    stride = tl.num_programs(1) * TILE_HEADS
    for first in range(first_head, NUM_HEADS, stride):
        head = first + tl.arange(0, TILE_HEADS)[:, None]
        x = load_heads(
            query, token, head, head < NUM_HEADS, query_norm, angles,
            QUERY_STRIDES, NUM_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
        )  # fmt: skip
        pointers = rotated_query + (token * NUM_HEADS + head) * HEAD_DIM + dim
        tl.store(pointers, x, (head < NUM_HEADS) & dim_mask)

    if key is not None:
        block_table += tl.load(block_table_starts + token)
        KV_DTYPE: tl.constexpr = key.dtype.element_ty if kv_scales[0] is None else tl.uint8
        kv_index = seq_len - 1
        if trees is not None:
            kv_index = path_slots(trees, token, kv_index, seq_len > 0)
        slot = slot_pointer(block_table, kv_index, KV_DTYPE, HEAD_DIM, BLOCK_SIZE) + dim
        for first in range(stride - TILE_HEADS - first_head, NUM_KV_HEADS, stride):
            head = first + tl.arange(0, TILE_HEADS)[:, None]
            head_mask = head < NUM_KV_HEADS
            mask = head_mask & dim_mask
            key_offset, value_offset = kv_offsets(block_size, layer, head, NUM_KV_HEADS, HEAD_DIM)
            x = load_heads(
                key, token, head, head_mask, key_norm, angles,
                KEY_STRIDES, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
            )  # fmt: skip
            tl.store(rotated_key + (token * NUM_KV_HEADS + head) * HEAD_DIM + dim, x, mask)
            write_kv(slot + key_offset, x, kv_scales[0], mask)
            x = load_heads(
                value, token, head, head_mask, value_norm, None,
                VALUE_STRIDES, NUM_KV_HEADS, HEAD_DIM, HEAD_DIM_PADDED, NORMS_SPAN_HEADS, ROPE,
            )  # fmt: skip
            write_kv(slot + value_offset, x, kv_scales[1], mask)
