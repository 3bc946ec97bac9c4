"""Latent attention in its absorbed form, for a few new tokens per sequence. Three launches:

1. Write the entries, and take each head's query into the latent's space.
2. Attend to the entries. A program serves a tile of heads, over one split of one token's context.
3. Take each split's output out of the latent's space, and merge the splits.

A context's splits follow from its length alone, so a token's bits do not depend on the batch.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.online_softmax import row_sums
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, slot_pointer
from hfaccel.kernels.latent_attention import tiles
from hfaccel.kernels.latent_attention.operands import LatentParams
from hfaccel.kernels.latent_attention.rope import (
    VARYING,
    layer_offset,
    rope_and_write_entry,
    rope_arguments,
)
from hfaccel.kernels.latent_attention.tiles import padded
from hfaccel.kernels.rms_norm import ordered_sum
from hfaccel.kernels.runtime import LOG2_E, ceil_div, jit, pdl_wait, tl

TOKENS_AT_ONCE = 128  # Each has room for the most splits, which can be a megabyte.


def decode_latent_attention(
    query: Tensor,
    compressed_kv: Tensor,
    cos_sin: Tensor,
    params: LatentParams,
    metadata: AttentionMetadata,
) -> Tensor:
    """Attend with one or a few new tokens per sequence. Padding rows come out as zeros."""
    results = []
    for begin in range(0, len(query), TOKENS_AT_ONCE):
        own = slice(begin, begin + TOKENS_AT_ONCE)
        starts = metadata.block_table_starts[own]
        part = replace(metadata, block_table_starts=starts, seq_lens=metadata.seq_lens[own])
        results.append(_attend(query[own], compressed_kv[own], cos_sin[own], params, part))
    return results[0] if len(results) == 1 else torch.cat(results)


def _attend(
    query: Tensor,
    compressed_kv: Tensor,
    cos_sin: Tensor,
    params: LatentParams,
    metadata: AttentionMetadata,
) -> Tensor:
    dims = params.dims(metadata.layout)
    gpu = runtime.gpu_properties(query.device)
    num_tokens = len(query)
    num_heads = dims.num_heads
    use_pdl = gpu.supports_pdl
    absorb = tiles.absorb_tile(num_tokens, dims, gpu.dot_itemsize(query.itemsize))
    attend = tiles.attend_tile(num_tokens, dims, query.itemsize, gpu)
    project = tiles.project_tile(num_tokens, dims, query.itemsize, gpu)
    options = {"USE_PDL": use_pdl, "launch_pdl": use_pdl, "enable_fp_fusion": False}

    absorbed_query = query.new_empty(num_tokens, num_heads, dims.latent)
    rotated_query = query.new_empty(num_tokens, num_heads, dims.rope)
    _absorb_queries[(num_tokens + num_heads * ceil_div(dims.latent, absorb.latent),)](
        absorbed_query,
        rotated_query,
        params.up_projection,
        num_tokens,
        **rope_arguments(query, compressed_kv, cos_sin, params, metadata),
        NOPE_DIM_PADDED=padded(dims.nope),
        VALUE_DIM=dims.value,
        TILE_TOKENS=absorb.tokens,
        TILE_LATENT=absorb.latent,
        num_stages=1,
        **options,
    )

    split_outputs = query.new_empty(num_tokens, num_heads, attend.num_splits, dims.latent)
    split_lse = query.new_empty(num_tokens, num_heads, attend.num_splits, dtype=torch.float32)
    # Heads and then tokens vary fastest, so programs that share blocks meet in L2.
    _attend_to_entries[(ceil_div(num_heads, attend.heads) * num_tokens, attend.num_splits)](
        split_outputs,
        split_lse,
        absorbed_query,
        rotated_query,
        metadata.block_size,
        metadata.block_table,
        metadata.block_table_starts,
        metadata.seq_lens,
        params.layer,
        params.scale * LOG2_E,
        NUM_HEADS=num_heads,
        LATENT_DIM=dims.latent,
        LATENT_DIM_PADDED=padded(dims.latent),
        ROPE_DIM=dims.rope,
        ROPE_DIM_PADDED=padded(dims.rope),
        TILE_HEADS=attend.heads,
        TILE_KV=attend.kv,
        BLOCK_SIZE=BLOCK_SIZE,
        num_warps=attend.num_warps,
        num_stages=attend.num_stages,
        **options,
    )

    result = query.new_empty(num_tokens, num_heads * dims.value)
    grid = (ceil_div(dims.value, project.value), ceil_div(num_tokens, project.tokens), num_heads)
    _project_and_merge[grid](
        result,
        split_outputs,
        split_lse,
        params.up_projection,
        metadata.seq_lens,
        num_tokens,
        attend.num_splits,
        attend.kv,
        NUM_HEADS=num_heads,
        LATENT_DIM=dims.latent,
        LATENT_DIM_PADDED=padded(dims.latent),
        NOPE_DIM=dims.nope,
        VALUE_DIM=dims.value,
        TILE_TOKENS=project.tokens,
        TILE_SPLITS=project.splits,
        TILE_VALUE=project.value,
        num_stages=1,
        **options,
    )
    return result


@jit("num_tokens", *VARYING)
def _absorb_queries(
    absorbed_query: tl.tensor,
    rotated_query: tl.tensor,
    up_projection: tl.tensor,
    num_tokens: tl.tensor,
    query: tl.tensor,
    compressed_kv: tl.tensor,
    cos_sin: tl.tensor,
    cos_sin_stride: tl.tensor,
    sin_offset: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    layer: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_HEADS_PADDED: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    LATENT_DIM_PADDED: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_DIM_PADDED: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    NOPE_DIM_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    INTERLEAVED_ROPE: tl.constexpr,
    STORES_INTERLEAVED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The first programs serve a token each, and the others a tile of one head's key weights."""
    if tl.program_id(0) < num_tokens:
        rope_and_write_entry(
            rotated_query,
            query,
            compressed_kv,
            cos_sin,
            cos_sin_stride,
            sin_offset,
            norm_weight,
            eps,
            block_size,
            block_table,
            block_table_starts,
            seq_lens,
            layer,
            QUERY_STRIDE,
            KV_STRIDE,
            NUM_HEADS,
            NUM_HEADS_PADDED,
            LATENT_DIM,
            LATENT_DIM_PADDED,
            ROPE_DIM,
            ROPE_DIM_PADDED,
            NOPE_DIM,
            INTERLEAVED_ROPE,
            STORES_INTERLEAVED,
            BLOCK_SIZE,
            USE_PDL,
        )
        return

    TILES_PER_HEAD: tl.constexpr = (LATENT_DIM + TILE_LATENT - 1) // TILE_LATENT
    tile = tl.program_id(0) - num_tokens
    head, dim = tile // TILES_PER_HEAD, tl.arange(0, NOPE_DIM_PADDED)
    channel = tile % TILES_PER_HEAD * TILE_LATENT + tl.arange(0, TILE_LATENT)[None, :]
    up_projection += (head * (NOPE_DIM + VALUE_DIM) + dim[:, None]) * LATENT_DIM + channel
    weights = tl.load(up_projection, (dim[:, None] < NOPE_DIM) & (channel < LATENT_DIM), 0.0)
    weights = weights.to(query.dtype.element_ty)
    pdl_wait(USE_PDL)

    for start in range(0, num_tokens, TILE_TOKENS):
        token = (start + tl.arange(0, TILE_TOKENS)[:, None]).to(tl.int64)
        pointers = query + token * QUERY_STRIDE + head * (NOPE_DIM + ROPE_DIM) + dim[None, :]
        queries = tl.load(pointers, (token < num_tokens) & (dim[None, :] < NOPE_DIM), 0.0)
        tl.store(
            absorbed_query + (token * NUM_HEADS + head) * LATENT_DIM + channel,
            tl.dot(queries, weights, input_precision="ieee"),
            (token < num_tokens) & (channel < LATENT_DIM),
        )


@jit()
def _split_len(seq_len: tl.tensor, max_splits: tl.tensor, tile_kv: tl.tensor) -> tl.tensor:
    """Return how many tokens of a context each split takes. Later splits may be empty."""
    balanced = tl.sqrt(seq_len.to(tl.float32) * 16).to(tl.int32)  # Their number grows as fast.
    return (
        tl.maximum(tl.cdiv(tl.maximum(balanced, tl.cdiv(seq_len, max_splits)), tile_kv), 1)
        * tile_kv
    )


@jit("layer")
def _attend_to_entries(
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    absorbed_query: tl.tensor,
    rotated_query: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    seq_lens: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    LATENT_DIM_PADDED: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_DIM_PADDED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KV: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Store one split's average of the latents, and its log-sum-exp, for a tile of heads."""
    DTYPE: tl.constexpr = absorbed_query.dtype.element_ty
    ENTRY_DIM: tl.constexpr = LATENT_DIM + ROPE_DIM
    HEAD_TILES: tl.constexpr = (NUM_HEADS + TILE_HEADS - 1) // TILE_HEADS
    token, split = (tl.program_id(0) // HEAD_TILES).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % HEAD_TILES * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    seq_len = tl.load(seq_lens + token).to(tl.int32)
    block_table += tl.load(block_table_starts + token)
    offset = layer_offset(block_size, layer, ENTRY_DIM)
    split_len = _split_len(seq_len, tl.num_programs(1), TILE_KV)
    begin = split * split_len
    end = tl.minimum(begin + split_len, seq_len)
    slot = slot_pointer(block_table, tl.where(begin < end, begin, 0), DTYPE, ENTRY_DIM, BLOCK_SIZE)
    pdl_wait(USE_PDL)
    if begin >= end:
        return

    channel = tl.arange(0, LATENT_DIM_PADDED)[None, :]
    dim = tl.arange(0, ROPE_DIM_PADDED)[None, :]
    row, head_mask = token * NUM_HEADS + head, head < NUM_HEADS
    latent_mask, rope_mask = channel < LATENT_DIM, dim < ROPE_DIM
    queries = tl.load(absorbed_query + row * LATENT_DIM + channel, head_mask & latent_mask, 0.0)
    query_rope = tl.load(rotated_query + row * ROPE_DIM + dim, head_mask & rope_mask, 0.0)
    running_max = tl.full((TILE_HEADS,), -1e30, tl.float32)
    running_sum = tl.zeros((TILE_HEADS,), tl.float32)
    acc = tl.zeros((TILE_HEADS, LATENT_DIM_PADDED), tl.float32)
    tile_offsets = tl.arange(0, TILE_KV)
    for start in range(begin, end, TILE_KV):
        entries = tl.multiple_of(slot, 16) + offset + tile_offsets[:, None] * ENTRY_DIM
        seen = start + tile_offsets < end  # Other slots may hold NaN, or lie beyond a small block.
        latents = tl.load(entries + channel, seen[:, None] & latent_mask, 0.0)
        key_rope = tl.load(entries + LATENT_DIM + dim, seen[:, None] & rope_mask, 0.0)
        # Following the block table one tile ahead leaves all the pipeline's stages to the entries.
        following = tl.where(start + TILE_KV < end, start + TILE_KV, start)
        slot = slot_pointer(block_table, following, DTYPE, ENTRY_DIM, BLOCK_SIZE)
        scores = tl.dot(query_rope, tl.trans(key_rope), input_precision="ieee")
        scores = tl.dot(queries, tl.trans(latents), scores, input_precision="ieee")
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        acc *= rescale[:, None]
        acc = tl.dot(weights.to(DTYPE), latents, acc, input_precision="ieee")
        running_max, running_sum = new_max, running_sum * rescale + row_sums(weights, DTYPE)

    mine = row * tl.num_programs(1) + split
    tl.store(split_lse + mine, (running_max + tl.log2(running_sum))[:, None], head_mask)
    output = acc * (1 / running_sum)[:, None]
    tl.store(split_outputs + mine * LATENT_DIM + channel, output, head_mask & latent_mask)


@jit("num_tokens", "max_splits")
def _project_and_merge(
    result: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    up_projection: tl.tensor,
    seq_lens: tl.tensor,
    num_tokens: tl.tensor,
    max_splits: tl.tensor,
    tile_kv: tl.tensor,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    LATENT_DIM_PADDED: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_VALUE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Apply a tile of one head's value weights to the splits' outputs, and average the results.

    In this order the splits fill a dot's rows, and the merged latent is never rounded.
    """
    ROWS: tl.constexpr = TILE_TOKENS * TILE_SPLITS
    dim = tl.program_id(0) * TILE_VALUE + tl.arange(0, TILE_VALUE)[:, None]
    first_token, head = tl.program_id(1).to(tl.int64) * TILE_TOKENS, tl.program_id(2)
    channel = tl.arange(0, LATENT_DIM_PADDED)[None, :]
    up_projection += (head * (NOPE_DIM + VALUE_DIM) + NOPE_DIM + dim) * LATENT_DIM + channel
    weights = tl.load(up_projection, (dim < VALUE_DIM) & (channel < LATENT_DIM), 0.0)
    weights = weights.to(result.dtype.element_ty)
    # A row is one split of one token.
    row_token = first_token + tl.arange(0, ROWS) // TILE_SPLITS
    seq_len = tl.load(seq_lens + row_token, row_token < num_tokens, 0).to(tl.int32)
    num_splits = tl.cdiv(seq_len, _split_len(seq_len, max_splits, tile_kv))
    most_splits = tl.max(num_splits)
    pdl_wait(USE_PDL, is_eager=False)

    running_max = tl.full((TILE_TOKENS,), -1e30, tl.float32)
    running_sum = tl.zeros((TILE_TOKENS,), tl.float32)
    acc = tl.zeros((TILE_VALUE, TILE_TOKENS), tl.float32)
    for start in range(0, most_splits, TILE_SPLITS):
        split = start + tl.arange(0, ROWS) % TILE_SPLITS
        row, row_mask = (row_token * NUM_HEADS + head) * max_splits + split, split < num_splits
        lse = tl.load(split_lse + row, row_mask, float("-inf"))
        pointers = split_outputs + row[:, None] * LATENT_DIM + channel
        latents = tl.load(pointers, row_mask[:, None] & (channel < LATENT_DIM), 0.0)
        values = tl.dot(weights, tl.trans(latents), input_precision="ieee")
        values = tl.reshape(values, (TILE_VALUE, TILE_TOKENS, TILE_SPLITS))
        lse = tl.reshape(lse, (TILE_TOKENS, TILE_SPLITS))
        new_max = tl.maximum(running_max, tl.max(lse, 1))
        shares, rescale = tl.exp2(lse - new_max[:, None]), tl.exp2(running_max - new_max)
        weighted = tl.reshape(values * shares[None, :, :], (TILE_VALUE * TILE_TOKENS, TILE_SPLITS))
        acc = acc * rescale[None, :] + tl.reshape(ordered_sum(weighted), acc.shape)
        running_sum = running_sum * rescale + tl.reshape(ordered_sum(shares), (TILE_TOKENS,))
        running_max = new_max

    token = first_token + tl.arange(0, TILE_TOKENS)[None, :]
    output = acc / tl.where(running_sum == 0, 1.0, running_sum)[None, :]
    mask = (token < num_tokens) & (dim < VALUE_DIM)
    tl.store(result + (token * NUM_HEADS + head) * VALUE_DIM + dim, output, mask)
