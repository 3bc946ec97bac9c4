"""Latent attention in its expanded form, for packed sequences with many new tokens.

The new entries are written first. Then all entries are gathered from their blocks, sequence after
sequence, so that one GEMM expands them into keys and values.
"""

from __future__ import annotations

from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.online_softmax import row_sums
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, slot_pointer
from hfaccel.kernels.latent_attention import tiles
from hfaccel.kernels.latent_attention.operands import LatentParams
from hfaccel.kernels.latent_attention.rope import layer_offset, rope_and_write_entry, rope_arguments
from hfaccel.kernels.latent_attention.tiles import padded
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.runtime import LOG2_E, jit, tl

_GATHERED_TOKENS = 16  # By one program. It divides BLOCK_SIZE.


def prefill_latent_attention(
    query: Tensor,
    compressed_kv: Tensor,
    cos_sin: Tensor,
    params: LatentParams,
    metadata: AttentionMetadata,
) -> Tensor:
    """Attend causally. Borrows memory for the expanded keys and values of `num_kv_tokens`."""
    dims = params.dims(metadata.layout)
    num_tokens = len(query)
    assert metadata.num_kv_tokens >= num_tokens
    rotated_query = query.new_empty(num_tokens, dims.num_heads, dims.rope)
    rope_and_write_entry[(num_tokens,)](
        rotated_query,
        **rope_arguments(query, compressed_kv, cos_sin, params, metadata),
        USE_PDL=False,
        enable_fp_fusion=True,
    )

    entries = _gather(params.layer, metadata)
    expansion = Linear(params.up_projection, None, query.dtype)
    expanded = LayerOps(triton=True, skinny=False).linear(entries[:, : dims.latent], expansion)

    tile = tiles.prefill_tile(dims, query.itemsize, runtime.gpu_properties(query.device))
    num_seqs = len(metadata.cu_seqlens_q) - 1
    result = query.new_empty(num_tokens, dims.num_heads * dims.value)
    _attend_to_expanded[((num_tokens // tile.q + num_seqs) * dims.num_heads,)](
        result,
        query,
        rotated_query,
        expanded,
        entries,
        metadata.seq_lens,
        metadata.cu_seqlens_q,
        metadata.cu_seqlens_k,
        num_seqs,
        params.scale * LOG2_E,
        QUERY_STRIDE=query.stride(0),
        NUM_HEADS=dims.num_heads,
        LATENT_DIM=dims.latent,
        ROPE_DIM=dims.rope,
        ROPE_DIM_PADDED=padded(dims.rope),
        NOPE_DIM=dims.nope,
        NOPE_DIM_PADDED=padded(dims.nope),
        VALUE_DIM=dims.value,
        VALUE_DIM_PADDED=padded(dims.value),
        TILE_Q=tile.q,
        TILE_KV=tile.kv,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=False,
    )
    return result


def _gather(layer: int, metadata: AttentionMetadata) -> Tensor:
    """Return every sequence's entries, [num_kv_tokens, latent_dim + rope_dim]."""
    layout = metadata.layout
    num_seqs = len(metadata.cu_seqlens_q) - 1
    shape = (metadata.num_kv_tokens, layout.head_dim)
    entries = metadata.seq_lens.new_empty(shape, dtype=layout.dtype)
    _gather_entries[(len(entries) // _GATHERED_TOKENS + num_seqs,)](
        entries,
        metadata.block_size,
        metadata.block_table,
        metadata.block_table_starts,
        metadata.cu_seqlens_q,
        metadata.cu_seqlens_k,
        num_seqs,
        layer,
        ENTRY_DIM=layout.head_dim,
        TILE_SIZE=padded(_GATHERED_TOKENS * layout.head_dim),
        TILE_TOKENS=_GATHERED_TOKENS,
        BLOCK_SIZE=BLOCK_SIZE,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return entries


@jit()
def _find_tile(
    tile: tl.tensor, cu_seqlens: tl.tensor, num_seqs: tl.tensor, TILE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's sequence, its first token among the packed ones, and its number of tokens.

    Sequence s has tiles from cu_seqlens[s] // TILE_TOKENS + s on. Some are left over, and empty.
    """
    seq, beyond = num_seqs * 0, num_seqs
    while beyond - seq > 1:
        middle = (seq + beyond) // 2
        reached = tl.load(cu_seqlens + middle) // TILE_TOKENS + middle <= tile
        seq, beyond = tl.where(reached, middle, seq), tl.where(reached, beyond, middle)
    seq_start = tl.load(cu_seqlens + seq)
    first_token = seq_start + (tile - seq_start // TILE_TOKENS - seq) * TILE_TOKENS
    count = tl.minimum(tl.load(cu_seqlens + seq + 1) - first_token, TILE_TOKENS)
    return seq, first_token, count.to(tl.int32)


@jit("num_seqs", "layer")
def _gather_entries(
    entries: tl.tensor,
    block_size: tl.tensor,
    block_table: tl.tensor,
    block_table_starts: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    num_seqs: tl.tensor,
    layer: tl.tensor,
    ENTRY_DIM: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    seq, first_token, count = _find_tile(tl.program_id(0), cu_seqlens_k, num_seqs, TILE_TOKENS)
    if count <= 0:
        return
    block_table += tl.load(block_table_starts + tl.load(cu_seqlens_q + seq))
    kv_index = first_token - tl.load(cu_seqlens_k + seq)
    slot = slot_pointer(block_table, kv_index, entries.dtype.element_ty, ENTRY_DIM, BLOCK_SIZE)
    offsets = tl.arange(0, TILE_SIZE)
    mask = offsets < count * ENTRY_DIM
    stored = tl.load(slot + layer_offset(block_size, layer, ENTRY_DIM) + offsets, mask)
    tl.store(entries + first_token * ENTRY_DIM + offsets, stored, mask)


@jit("num_seqs")
def _attend_to_expanded(
    result: tl.tensor,
    query: tl.tensor,
    rotated_query: tl.tensor,
    expanded: tl.tensor,
    entries: tl.tensor,
    seq_lens: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    num_seqs: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_DIM_PADDED: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    NOPE_DIM_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_KV: tl.constexpr,
) -> None:
    ENTRY_DIM: tl.constexpr = LATENT_DIM + ROPE_DIM
    EXPANDED_DIM: tl.constexpr = NUM_HEADS * (NOPE_DIM + VALUE_DIM)
    # One head's tiles run together, so that its keys meet in L2. Late tiles see the most keys, so
    # they go first.
    num_tiles = tl.num_programs(0) // NUM_HEADS
    head, tile = tl.program_id(0) // num_tiles, num_tiles - 1 - tl.program_id(0) % num_tiles
    seq, first_token, num_queries = _find_tile(tile, cu_seqlens_q, num_seqs, TILE_Q)
    if num_queries <= 0:
        return

    nope = tl.arange(0, NOPE_DIM_PADDED)[None, :]
    rope = tl.arange(0, ROPE_DIM_PADDED)[None, :]
    dim = tl.arange(0, VALUE_DIM_PADDED)[None, :]
    query_offsets, kv_offsets = tl.arange(0, TILE_Q)[:, None], tl.arange(0, TILE_KV)
    token, query_mask = first_token + query_offsets, query_offsets < num_queries
    query += token * QUERY_STRIDE + head * (NOPE_DIM + ROPE_DIM)
    query_nope = tl.load(query + nope, query_mask & (nope < NOPE_DIM), 0.0)
    rotated_query += (token * NUM_HEADS + head) * ROPE_DIM
    query_rope = tl.load(rotated_query + rope, query_mask & (rope < ROPE_DIM), 0.0)
    first_seq_len = tl.load(seq_lens + first_token).to(tl.int32)
    first_key = tl.load(cu_seqlens_k + seq)

    running_max = tl.full((TILE_Q,), -1e30, tl.float32)
    running_sum = tl.zeros((TILE_Q,), tl.float32)
    acc = tl.zeros((TILE_Q, VALUE_DIM_PADDED), tl.float32)
    # First the tiles that every query sees in full, then those on the diagonal.
    bounds = (0, first_seq_len // TILE_KV * TILE_KV, first_seq_len + num_queries - 1)
    for on_diagonal in tl.static_range(2):
        for start in range(bounds[on_diagonal], bounds[on_diagonal + 1], TILE_KV):
            kv_index = start + kv_offsets
            exists = (kv_index < bounds[2])[:, None] if on_diagonal else True
            heads = expanded + (first_key + start) * EXPANDED_DIM + head * (NOPE_DIM + VALUE_DIM)
            heads += kv_offsets[:, None] * EXPANDED_DIM
            shared = entries + (first_key + start) * ENTRY_DIM + kv_offsets[:, None] * ENTRY_DIM
            key_nope = tl.load(heads + nope, (nope < NOPE_DIM) & exists, 0.0)
            key_rope = tl.load(shared + LATENT_DIM + rope, (rope < ROPE_DIM) & exists, 0.0)
            scores = tl.dot(query_nope, tl.trans(key_nope), input_precision="ieee")
            scores = tl.dot(query_rope, tl.trans(key_rope), scores, input_precision="ieee")
            if on_diagonal:
                seen = kv_index[None, :] < first_seq_len + query_offsets
                scores = tl.where(seen, scores, float("-inf"))
            new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
            weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
            rescale = tl.exp2(running_max - new_max)
            values = tl.load(heads + NOPE_DIM + dim, (dim < VALUE_DIM) & exists, 0.0)
            acc *= rescale[:, None]
            acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
            running_sum = tl.fma(running_sum, rescale, row_sums(weights, values.dtype))
            running_max = new_max

    result += (token * NUM_HEADS + head) * VALUE_DIM + dim
    tl.store(result, acc / running_sum[:, None], query_mask & (dim < VALUE_DIM))
