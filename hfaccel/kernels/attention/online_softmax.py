"""The softmax of both attention kernels, online over tiles of paged keys, and its reference."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.attention.paged_kv import slot_pointer
from hfaccel.kernels.eight_bit import dequantize_8bit
from hfaccel.kernels.operands import AttentionParams
from hfaccel.kernels.runtime import jit, tl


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
def add_sinks(state: tl.tuple, sinks: tl.tensor) -> tl.tuple:
    """Fold in one more score for each query, which has no value."""
    running_max, running_sum, acc = state
    sinks = sinks.to(tl.float32) * 1.4426950408889634
    new_max = tl.maximum(running_max, sinks)
    rescale = tl.exp2(running_max - new_max)
    return new_max, running_sum * rescale + tl.exp2(sinks - new_max), acc * rescale[:, None]


@jit()
def online_softmax_loop(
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
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Fold the cached tokens [begin, end) into `state`; `begin` is a multiple of TILE_KV.

    state: each query's running max, running sum and accumulator.
    scale: includes log2(e), because weights are powers of two, and the keys' FP8 scale.
    kv_source: the sequence's block table, and the head's `kv_offsets`.
    visibility: None if every query sees every token. Otherwise the first token that any
        query sees, then each query's window start and seq_len. Tokens that no query sees are
        not read, since they may hold NaN or lie beyond a small block.
    """
    running_max, running_sum, acc = state
    block_table, key_offset, value_offset = kv_source
    if tl.uint8 == KV_DTYPE and queries.dtype == tl.bfloat16:
        # FP8 converts most cheaply to fp16.
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    dim = tl.arange(0, queries.shape[1])[None, :]
    tile_offsets = tl.arange(0, TILE_KV)
    offsets = tile_offsets[:, None] * HEAD_DIM + dim
    for start in range(begin, end, TILE_KV):
        slot = slot_pointer(block_table, start, KV_DTYPE, HEAD_DIM, BLOCK_SIZE)
        kv_index = start + tile_offsets
        mask = dim < HEAD_DIM
        if visibility is not None:
            mask &= ((kv_index >= visibility[0]) & (kv_index < end))[:, None]
        keys = dequantize_8bit(tl.load(slot + key_offset + offsets, mask, 0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = cap_scores(scores, scale, softcap)
        if visibility is not None:
            seen = (kv_index[None, :] >= visibility[1]) & (kv_index[None, :] < visibility[2])
            scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        values = dequantize_8bit(tl.load(slot + value_offset + offsets, mask, 0), queries.dtype)
        acc *= rescale[:, None]
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
        running_max, running_sum = new_max, running_sum * rescale + tl.sum(weights, 1)
    return running_max, running_sum, acc
