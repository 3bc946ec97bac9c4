"""The inner loop of both attention kernels: a running softmax over tiles of paged keys."""

from __future__ import annotations

from hfaccel.kernels.attention.paged_kv import key_pointers
from hfaccel.kernels.eight_bit import widen
from hfaccel.kernels.runtime import jit, tl


@jit()
def attend_tiles(
    state: tl.tuple,
    queries: tl.tensor,
    scale: tl.tensor,
    place: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    visible: tl.tuple,
    STORED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tuple:
    """Fold the entries [begin, end) into `state`; `begin` is a multiple of TILE.

    state: the highest score [queries], the sum of weights, and the weighted values.
    scale: includes log2(e), because weights are powers of two, and the keys' FP8 scale.
    place: the sequence's table, the layer and the KV head.
    visible: None if every query sees every entry. Otherwise the first entry that any
        query sees, then each query's start and length. Entries that no query sees are
        not read, since they may hold NaN.
    """
    top, total, mixed = state
    table, layer, kv_head = place
    if tl.uint8 == STORED and queries.dtype == tl.bfloat16:  # FP8 widens most cheaply to fp16.
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    channel = tl.arange(0, queries.shape[1])[None, :]
    within = tl.arange(0, TILE)
    offsets = (kv_head * PAGE + within[:, None]) * HEAD + channel
    for start in range(begin, end, TILE):
        at = key_pointers(table, start, layer, STORED, KV_HEADS, HEAD, PAGE) + offsets
        entry = start + within
        mask = channel < HEAD
        if visible is not None:
            mask &= ((entry >= visible[0]) & (entry < end))[:, None]
        keys = widen(tl.load(at, mask, 0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if visible is not None:
            seen = (entry[None, :] >= visible[1]) & (entry[None, :] < visible[2])
            scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        fade = tl.exp2(top - new_top)
        values = widen(tl.load(at + KV_HEADS * PAGE * HEAD, mask, 0), queries.dtype)
        mixed *= fade[:, None]
        mixed = tl.dot(weights.to(values.dtype), values, mixed, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)
    return top, total, mixed
