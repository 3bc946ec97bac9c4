"""Rotary embedding of queries and keys, and the write of keys and values to their pages.

`angles` is [tokens, 2, head_size]: each token's cosines, then its sines.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention.paged_kv import PAGE, Pages, key_pointers, store_entries
from hfaccel.kernels.operands import Heads
from hfaccel.kernels.rms_norm import rms_norm_reference
from hfaccel.kernels.runtime import await_inputs, jit, power_of_two, tl


def rope_and_store_reference(
    query: Tensor, key: Tensor, value: Tensor, angles: Tensor, heads: Heads, pages: Pages
) -> tuple[Tensor, Tensor]:
    size, kv_heads = pages.shape.head_size, pages.shape.kv_heads
    if heads.query_norm and heads.key_norm:
        query = rms_norm_reference(query.unflatten(1, (-1, size)), heads.query_norm)
        key = rms_norm_reference(key.unflatten(1, (-1, size)), heads.key_norm)
    x = torch.cat([query, key], 1).view(len(value), -1, size)
    if heads.adjacent_pairs:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        low, high = x.chunk(2, -1)
        partners = torch.cat([-high, low], -1)
    cos, sin = angles.chunk(2, 1)
    query, key = (x * cos + partners * sin).to(value.dtype).tensor_split([-kv_heads], 1)
    pages.write_reference(heads.layer, key, value.view_as(key))
    return query, key


def rope_and_store(
    query: Tensor, key: Tensor, value: Tensor, angles: Tensor, heads: Heads, pages: Pages
) -> tuple[Tensor, Tensor]:
    """Take [tokens, heads * head_size]; return queries and keys, [tokens, heads, head_size]."""
    _, kv_heads, size, _, device, *_ = pages.shape
    tokens, query_heads = len(query), query.shape[1] // size
    rotated_query = query.new_empty(tokens, query_heads, size)
    rotated_key = key.new_empty(tokens, kv_heads, size)
    overlap = runtime.card_of(device).overlaps_launches
    _rope_and_store[(tokens,)](
        query,
        key,
        value,
        angles,
        *head_norms(heads),
        rotated_query,
        rotated_key,
        pages.table,
        pages.table_starts,
        pages.lengths,
        heads.layer,
        *pages.shape.scales_of(heads.layer),
        QUERY_STRIDE=query.stride(0),
        KV_STRIDE=key.stride(0),
        HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD=size,
        HEAD_BLOCK=power_of_two(size),
        ADJACENT=heads.adjacent_pairs,
        TILE_HEADS=min(power_of_two(query_heads), 8),
        PAGE=PAGE,
        OVERLAP=overlap,
        launch_pdl=overlap,
    )
    return rotated_query, rotated_key


def head_norms(heads: Heads) -> tuple[Tensor | None, float, Tensor | None, float]:
    """The per-head norms as kernel arguments."""
    return (*(heads.query_norm or (None, 0.0)), *(heads.key_norm or (None, 0.0)))


@jit()
def load_rotated(
    starts: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """Load the heads at `starts` [heads, 1], normalise and rotate in fp32, and round once."""
    channel = tl.arange(0, HEAD_BLOCK)[None, :]
    partner = channel ^ 1 if ADJACENT else (channel + HEAD // 2) % HEAD
    inside = channel < HEAD
    x = tl.load(starts + channel, live & inside, 0.0).to(tl.float32)
    other = tl.load(starts + partner, live & inside, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD + eps)[:, None]
        x *= scale * tl.load(gain + channel, inside, 0.0).to(tl.float32)
        other *= scale * tl.load(gain + partner, inside, 0.0).to(tl.float32)
    cos = tl.load(angles + channel, inside, 0.0).to(tl.float32)
    sin = tl.load(angles + HEAD + channel, inside, 0.0).to(tl.float32)
    rotated = x * cos
    rotated += other * tl.where(channel % 2 == 0 if ADJACENT else channel < HEAD // 2, -sin, sin)
    return rotated.to(starts.dtype.element_ty)


@jit("layer")
def _rope_and_store(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,
    query_eps: tl.tensor,
    key_gain: tl.tensor,
    key_eps: tl.tensor,
    rotated_query: tl.tensor,
    rotated_key: tl.tensor,
    table: tl.tensor,
    table_starts: tl.tensor,
    lengths: tl.tensor,
    layer: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ADJACENT: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    await_inputs(OVERLAP)
    length = tl.load(lengths + token)
    if length == 0:
        return
    angles += token * 2 * HEAD
    channel = tl.arange(0, HEAD_BLOCK)[None, :]
    inside = channel < HEAD

    for first in range(0, HEADS, TILE_HEADS):
        head = first + tl.arange(0, TILE_HEADS)[:, None]
        starts = query + token * QUERY_STRIDE + head * HEAD
        x = load_rotated(
            starts, head < HEADS, angles, query_gain, query_eps, HEAD, HEAD_BLOCK, ADJACENT
        )
        at = rotated_query + (token * HEADS + head) * HEAD + channel
        tl.store(at, x, (head < HEADS) & inside)

    table += tl.load(table_starts + token)
    STORED: tl.constexpr = key.dtype.element_ty if key_scale is None else tl.uint8
    slot = key_pointers(table, length - 1, layer, STORED, KV_HEADS, HEAD, PAGE)
    for first in range(0, KV_HEADS, TILE_HEADS):
        head = first + tl.arange(0, TILE_HEADS)[:, None]
        mask = (head < KV_HEADS) & inside
        offset = token * KV_STRIDE + head * HEAD
        x = load_rotated(
            key + offset, head < KV_HEADS, angles, key_gain, key_eps, HEAD, HEAD_BLOCK, ADJACENT
        )
        tl.store(rotated_key + (token * KV_HEADS + head) * HEAD + channel, x, mask)
        at = slot + head * (PAGE * HEAD) + channel
        store_entries(at, x, key_scale, mask)
        x = tl.load(value + offset + channel, mask)
        store_entries(at + KV_HEADS * PAGE * HEAD, x, value_scale, mask)
