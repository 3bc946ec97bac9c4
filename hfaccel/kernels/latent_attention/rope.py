"""The first step of both forms: norm the latent, rotate key and queries, and write the entry."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, slot_pointer
from hfaccel.kernels.latent_attention.operands import LatentParams
from hfaccel.kernels.latent_attention.tiles import padded
from hfaccel.kernels.runtime import jit, next_power_of_two, pdl_wait, tl

# Arguments of `rope_and_write_entry` that change from call to call.
VARYING = ("cos_sin_stride", "sin_offset", "layer")


def rope_arguments(
    query: Tensor,
    compressed_kv: Tensor,
    cos_sin: Tensor,
    params: LatentParams,
    metadata: AttentionMetadata,
) -> dict[str, Any]:
    """Return the kernel arguments that `rope_and_write_entry` needs in both forms."""
    dims = params.dims(metadata.layout)
    return {
        "query": query,
        "compressed_kv": compressed_kv,
        "cos_sin": cos_sin,
        "cos_sin_stride": cos_sin.stride(0),
        "sin_offset": cos_sin.stride(1),
        "norm_weight": params.norm and params.norm.weight,
        "eps": params.norm and params.norm.eps,
        "block_size": metadata.block_size,
        "block_table": metadata.block_table,
        "block_table_starts": metadata.block_table_starts,
        "seq_lens": metadata.seq_lens,
        "layer": params.layer,
        "QUERY_STRIDE": query.stride(0),
        "KV_STRIDE": compressed_kv.stride(0),
        "NUM_HEADS": dims.num_heads,
        "NUM_HEADS_PADDED": next_power_of_two(dims.num_heads),
        "LATENT_DIM": dims.latent,
        "LATENT_DIM_PADDED": padded(dims.latent),
        "ROPE_DIM": dims.rope,
        "ROPE_DIM_PADDED": padded(dims.rope),
        "NOPE_DIM": dims.nope,
        "INTERLEAVED_ROPE": params.interleaved_rope,
        "STORES_INTERLEAVED": params.stores_interleaved,
        "BLOCK_SIZE": BLOCK_SIZE,
    }


@jit()
def layer_offset(block_size: tl.tensor, layer: tl.tensor, ENTRY_DIM: tl.constexpr) -> tl.tensor:
    """Return where a layer's entries begin in a block, in elements."""
    return layer * (tl.load(block_size).to(tl.int32) // 4) * (4 * ENTRY_DIM)  # Shows the alignment.


@jit()
def _channels_of(
    pair: tl.tensor, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + ROPE_DIM // 2
    return first, second


@jit(*VARYING)
def rope_and_write_entry(
    rotated_query: tl.tensor,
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
    INTERLEAVED_ROPE: tl.constexpr,
    STORES_INTERLEAVED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write one token's entry and its part of `rotated_query`, [tokens, heads, rope_dim].

    Program i serves token i. It computes in fp32, and rounds once.
    """
    ENTRY_DIM: tl.constexpr = LATENT_DIM + ROPE_DIM
    token = tl.program_id(0).to(tl.int64)
    seq_len = tl.load(seq_lens + token).to(tl.int32)
    block_table += tl.load(block_table_starts + token)
    slot = slot_pointer(
        block_table, tl.maximum(seq_len - 1, 0), query.dtype.element_ty, ENTRY_DIM, BLOCK_SIZE
    )
    slot += layer_offset(block_size, layer, ENTRY_DIM)
    channel = tl.arange(0, LATENT_DIM_PADDED)
    if norm_weight is not None:
        weights = tl.load(norm_weight + channel, channel < LATENT_DIM, 0.0).to(tl.float32)
    pdl_wait(USE_PDL)

    # All loads come before the first store, so that they are in flight together.
    head, pair = (
        tl.arange(0, NUM_HEADS_PADDED)[:, None],
        tl.arange(0, ROPE_DIM_PADDED // 2)[None, :],
    )
    latent_mask = (channel < LATENT_DIM) & (seq_len > 0)
    pair_mask = (pair < ROPE_DIM // 2) & (seq_len > 0)
    head_mask = (head < NUM_HEADS) & pair_mask
    first, second = _channels_of(pair, ROPE_DIM, INTERLEAVED_ROPE)
    compressed_kv += token * KV_STRIDE
    query += token * QUERY_STRIDE + head * (NOPE_DIM + ROPE_DIM) + NOPE_DIM
    cos_sin += token * cos_sin_stride + pair
    latent = tl.load(compressed_kv + channel, latent_mask, 0.0).to(tl.float32)
    key_first = tl.load(compressed_kv + LATENT_DIM + first, pair_mask).to(tl.float32)
    key_second = tl.load(compressed_kv + LATENT_DIM + second, pair_mask).to(tl.float32)
    query_first = tl.load(query + first, head_mask).to(tl.float32)
    query_second = tl.load(query + second, head_mask).to(tl.float32)
    cos = tl.load(cos_sin, pair_mask).to(tl.float32)
    sin = tl.load(cos_sin + sin_offset, pair_mask).to(tl.float32)

    if norm_weight is not None:
        latent = latent * tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + eps) * weights
    tl.store(slot + channel, latent, latent_mask)
    first, second = _channels_of(pair, ROPE_DIM, STORES_INTERLEAVED)
    tl.store(slot + LATENT_DIM + first, key_first * cos - key_second * sin, pair_mask)
    tl.store(slot + LATENT_DIM + second, key_second * cos + key_first * sin, pair_mask)
    rotated_query += (token * NUM_HEADS + head) * ROPE_DIM
    tl.store(rotated_query + first, query_first * cos - query_second * sin, head_mask)
    tl.store(rotated_query + second, query_second * cos + query_first * sin, head_mask)
