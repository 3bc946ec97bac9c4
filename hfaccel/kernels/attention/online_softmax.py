"""The inner loop of both attention kernels: a running softmax over tiles of paged keys."""

from __future__ import annotations

from hfaccel.kernels.attention.paged_kv import key_pointers
from hfaccel.kernels.eight_bit import dequantize_8bit
from hfaccel.kernels.runtime import jit, tl


@jit()
def online_softmax_loop(
    state: tl.tuple,
    queries: tl.tensor,
    scale: tl.tensor,
    kv_source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    visibility: tl.tuple,
    KV_DTYPE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_KV: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Fold the entries [begin, end) into `state`; `begin` is a multiple of TILE.

    state: the highest score [queries], the sum of weights, and the weighted values.
    scale: includes log2(e), because weights are powers of two, and the keys' FP8 scale.
    place: the sequence's table, the layer and the KV head.
    visible: None if every query sees every entry. Otherwise the first entry that any
        query sees, then each query's start and length. Entries that no query sees are
        not read, since they may hold NaN.
    """
    running_max, running_sum, acc = state
    block_table, layer, kv_head = kv_source
    if tl.uint8 == KV_DTYPE and queries.dtype == tl.bfloat16:  # FP8 widens most cheaply to fp16.
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    dim = tl.arange(0, queries.shape[1])[None, :]
    tile_offsets = tl.arange(0, TILE_KV)
    offsets = (kv_head * BLOCK_SIZE + tile_offsets[:, None]) * HEAD_DIM + dim
    for start in range(begin, end, TILE_KV):
        pointers = (
            key_pointers(block_table, start, layer, KV_DTYPE, NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE)
            + offsets
        )
        kv_index = start + tile_offsets
        mask = dim < HEAD_DIM
        if visibility is not None:
            mask &= ((kv_index >= visibility[0]) & (kv_index < end))[:, None]
        keys = dequantize_8bit(tl.load(pointers, mask, 0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if visibility is not None:
            seen = (kv_index[None, :] >= visibility[1]) & (kv_index[None, :] < visibility[2])
            scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        values = dequantize_8bit(
            tl.load(pointers + NUM_KV_HEADS * BLOCK_SIZE * HEAD_DIM, mask, 0), queries.dtype
        )
        acc *= rescale[:, None]
        acc = tl.dot(weights.to(values.dtype), values, acc, input_precision="ieee")
        running_max, running_sum = new_max, running_sum * rescale + tl.sum(weights, 1)
    return running_max, running_sum, acc
