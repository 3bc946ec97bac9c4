"""The softmax of both attention kernels, online over tiles of paged keys, and its reference."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.attention.paged_kv import slot_pointer
from hfaccel.kernels.attention.segments import begins_segment, fold
from hfaccel.kernels.drafts.nodes import path_slots
from hfaccel.kernels.eight_bit import dequantize_8bit
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import jit, prefetch, tl


def attend_reference(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    params: AttentionParams,
    sinks: Tensor | None,
) -> Tensor:
    """Compute `scaled_dot_product_attention`, with a softcap and sinks, which it lacks.

    `sinks` are the layer's, shaped to broadcast over [..., queries, 1].
    """
    if params.softcap is None and sinks is None:
        query, keys, values = map(aligned, (query, keys, values))
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=params.scale)
    scores = (query @ keys.mT).float().mul_(params.scale)
    if params.softcap is not None:
        scores.div_(params.softcap).tanh_().mul_(params.softcap)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : keys.shape[-2]].to(values.dtype) @ values


def aligned(x: Tensor) -> Tensor:
    """Copy a view that torch's attention would fault on: on a GPU it assumes 16-byte alignment."""
    offsets = (x.storage_offset(), *x.stride()[:-1])
    if x.is_cpu or all(offset * x.itemsize % 16 == 0 for offset in offsets):
        return x
    return x.clone(memory_format=torch.contiguous_format)


@jit()
def cap_scores(scores: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Apply a softcap to scores that have yet to be multiplied by `scale`."""
    if softcap is not None:
        cap = softcap * 1.4426950408889634 / scale
        scores = cap - 2.0 * cap / (1.0 + tl.exp(scores * (2.0 / cap)))  # cap * tanh(scores / cap)
    return scores


@jit()
def normalized(state: tl.tuple, sinks: tl.tensor, value_scale: tl.tensor) -> tl.tensor:
    """Return the outputs of a whole context's state. `sinks` is one more score for each query."""
    if sinks is not None:
        scores = sinks.to(tl.float32) * 1.4426950408889634
        state = fold(
            state, (scores, tl.full(scores.shape, 1.0, tl.float32), tl.zeros_like(state[2]))
        )
    factors = (1.0 if value_scale is None else value_scale) / state[1]
    return state[2] * factors[:, None]


@jit()
def row_sums(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Sum weights of at most 1. For half precision it adds integers, which any order suits."""
    if tl.float32 == DTYPE:
        sums = tl.sum(weights, 1)
    else:  # Beside 2, fp32's spacing is 2^-22. The exponents' sum is a multiple of 2^32.
        units = tl.sum((weights + 2.0).to(tl.uint32, bitcast=True), 1)
        sums = units.to(tl.float32) * 2.0**-22
    return sums


@jit()
def prefetch_tile(
    kv_source: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    KV_DTYPE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_DIM_PADDED: tl.constexpr,
    TILE_KV: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Bring a tile's keys and values before `end` into L2, while the projections still run."""
    LINE: tl.constexpr = 1024 // KV_DTYPE.primitive_bitwidth
    if start < end:
        slot = slot_pointer(kv_source[0], start, KV_DTYPE, HEAD_DIM, BLOCK_SIZE)
        last = tl.minimum(end - start, TILE_KV) * HEAD_DIM - 1
        lines = slot + tl.minimum(tl.arange(0, TILE_KV * HEAD_DIM_PADDED // LINE) * LINE, last)
        prefetch(lines + kv_source[1])
        prefetch(lines + kv_source[2])


@jit()
def online_softmax_loop(
    total: tl.tuple,
    state: tl.tuple,
    queries: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    kv_source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    visibility: tl.tuple,
    KV_DTYPE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_KV: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    path: tl.tuple = None,
) -> tl.tuple:
    """Attend to the cached tokens [begin, end), where `begin` starts a tile.

    total, state: the states of the earlier segments and of the current one. Both are returned.
    scale: includes log2(e), because weights are powers of two, and the keys' FP8 scale.
    kv_source: the sequence's block table, and the head's `kv_offsets`.
    visibility: None if every query sees every token. Otherwise the first token that any
        query sees, then each query's window start and seq_len. Tokens that no query sees are
        not read, since they may hold NaN or lie beyond a small block.
    path: a tree's records and a node, along whose path the keys are gathered.
    """
    block_table, key_offset, value_offset = kv_source
    DTYPE: tl.constexpr = queries.dtype
    if tl.uint8 == KV_DTYPE and tl.bfloat16 == DTYPE:
        # FP8 converts most cheaply to fp16.
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    dim = tl.arange(0, queries.shape[1])[None, :]
    tile_offsets = tl.arange(0, TILE_KV)
    offsets = tile_offsets[:, None] * HEAD_DIM + dim
    # Following the block table one tile ahead leaves all the pipeline's stages to keys and values.
    next_slot = slot_pointer(block_table, begin * (begin < end), KV_DTYPE, HEAD_DIM, BLOCK_SIZE)
    for start in range(begin, end, TILE_KV):
        slot = tl.multiple_of(next_slot, 16)
        following = tl.where(start + TILE_KV < end, start + TILE_KV, start)
        next_slot = slot_pointer(block_table, following, KV_DTYPE, HEAD_DIM, BLOCK_SIZE)
        kv_index = start + tile_offsets
        mask = dim < HEAD_DIM
        if visibility is not None:
            is_read = (kv_index >= visibility[0]) & (kv_index < end)
            mask &= is_read[:, None]
        if path is None:
            key_pointers = slot + key_offset + offsets
            value_pointers = slot + value_offset + offsets
        else:
            places = path_slots(path[0], path[1], kv_index, is_read)
            slots = slot_pointer(block_table, places, KV_DTYPE, HEAD_DIM, BLOCK_SIZE)[:, None]
            key_pointers = slots + key_offset + dim
            value_pointers = slots + value_offset + dim
        keys = dequantize_8bit(tl.load(key_pointers, mask, 0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = cap_scores(scores, scale, softcap)
        if visibility is not None:
            seen = (kv_index[None, :] >= visibility[1]) & (kv_index[None, :] < visibility[2])
            scores = tl.where(seen, scores, float("-inf"))
        tile_max = tl.maximum(tl.max(scores, 1) * scale, -1e30)
        # The branch needs the scores, or Triton would move it up and wait for the last tile's dot.
        if begins_segment(start, SEGMENTS):
            total = fold(total, state)
            new_max = tile_max
            running_sum = tl.zeros_like(state[1])
            acc = tl.zeros_like(state[2])
        else:
            new_max = tl.maximum(state[0], tile_max)
            rescale = tl.exp2(state[0] - new_max)
            running_sum = state[1] * rescale
            acc = state[2] * rescale[:, None]
        weights = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
        values = dequantize_8bit(tl.load(value_pointers, mask, 0), queries.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
        state = (new_max, running_sum + row_sums(weights, DTYPE), acc)
    return total, state
