"""Paged attention for a decode step, with RoPE and the cache write in the same launch.

A program serves the query heads of one KV head, over one split of one token's context.
The last split to finish merges them all.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import attend_tiles
from hfaccel.kernels.attention.paged_kv import PAGE, Pages, key_pointers, store_entries
from hfaccel.kernels.attention.rope import head_norms, load_rotated, rope_and_store_reference
from hfaccel.kernels.operands import Heads
from hfaccel.kernels.runtime import LOG2_E, await_inputs, jit, power_of_two, tl


def decode_attention_reference(
    query: Tensor, key: Tensor, value: Tensor, angles: Tensor, heads: Heads, pages: Pages
) -> Tensor:
    query, _ = rope_and_store_reference(query, key, value, angles, heads, pages)
    longest = max(pages.span_lengths)
    keys, values = pages.read_reference(heads.layer)[..., :longest, :]
    visible = pages.visible[heads.windowed]
    # A KV head's query heads stand in for the query positions, so keys are not repeated.
    grouped = query.unflatten(1, (pages.shape.kv_heads, -1))
    attend = partial(F.scaled_dot_product_attention, attn_mask=visible, scale=heads.scale)
    mixed = attend(grouped, keys, values)
    # Masking does not stop NaN, and an unseen entry may be another row's.
    if visible is not None and mixed.isnan().any():
        unseen = ~visible.mT
        mixed = attend(grouped, keys.masked_fill(unseen, 0), values.masked_fill(unseen, 0))
    return mixed.flatten(1)


def verify_attention(query: Tensor, heads: Heads, pages: Pages) -> Tensor:
    """`prefill_attention` for a few tokens after a long history, which it splits."""
    return decode_attention(query.flatten(1), None, None, None, heads, pages)


def decode_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    angles: Tensor | None,
    heads: Heads,
    pages: Pages,
) -> Tensor:
    """Attend with one new token per sequence; all are [tokens, heads * head_size].

    Without `key`, `value` and `angles`, `rope_and_store` has already run, and a sequence
    may have several new tokens.
    """
    _, kv_heads, size, dtype, device, *_, scales = pages.shape
    tokens, group = len(query), query.shape[1] // (kv_heads * size)
    card = runtime.card_of(device)
    head_block = max(power_of_two(size), 16)
    tile = tiles.decode_tile(
        tokens * kv_heads, group, head_block * dtype.itemsize, bool(scales), card
    )
    result = query.new_empty(query.shape)
    splits_shape = (tokens, kv_heads, tile.splits if tile.splits > 1 else 0, group)
    # Tokens vary fastest, so rows that share blocks run together and meet in L2.
    _decode_attention[(tokens, kv_heads, tile.splits)](
        query,
        key,
        value,
        angles,
        *head_norms(heads),
        result,
        query.new_empty((*splits_shape, head_block), dtype=torch.float32),
        query.new_empty(splits_shape, dtype=torch.float32),
        pages.arrivals,
        pages.table,
        pages.table_starts,
        pages.lengths,
        pages.window_starts if heads.windowed else None,
        heads.layer,
        heads.scale * LOG2_E,
        *pages.shape.scales_of(heads.layer),
        QUERY_STRIDE=query.stride(0),
        KV_STRIDE=0 if key is None else key.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        GROUP_BLOCK=power_of_two(group),
        HEAD=size,
        HEAD_BLOCK=head_block,
        ADJACENT=heads.adjacent_pairs,
        TILE=tile.keys,
        PAGE=PAGE,
        OVERLAP=card.overlaps_launches,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=card.overlaps_launches,
    )
    return result


@jit("layer")
def _decode_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,
    query_eps: tl.tensor,
    key_gain: tl.tensor,
    key_eps: tl.tensor,
    result: tl.tensor,
    split_values: tl.tensor,
    split_weights: tl.tensor,
    arrivals: tl.tensor,
    table: tl.tensor,
    table_starts: tl.tensor,
    lengths: tl.tensor,
    window_starts: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ADJACENT: tl.constexpr,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + token).to(tl.int32)
    table += tl.load(table_starts + token)
    first = 0 if window_starts is None else tl.load(window_starts + token).to(tl.int32)
    stored = length if key is None else length - 1
    tile_count = tl.cdiv(stored, TILE) - first // TILE
    share = tl.maximum(tl.cdiv(tile_count, tl.num_programs(2)), 1)
    splits = tl.maximum(tl.cdiv(tile_count, share), 1)
    await_inputs(OVERLAP)
    if (length == 0) | (split >= splits):
        return

    STORED: tl.constexpr = query.dtype.element_ty if key_scale is None else tl.uint8
    if key_scale is not None:
        scale *= key_scale
    ROWS: tl.constexpr = max(GROUP_BLOCK, 16)  # The least that a dot takes.
    member = tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, HEAD_BLOCK)[None, :]
    live, inside = member < GROUP, channel < HEAD
    starts = query + token * QUERY_STRIDE + (kv_head * GROUP + member) * HEAD
    top = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, HEAD_BLOCK), tl.float32)
    if key is None:
        queries = tl.load(starts + channel, live & inside, 0.0)
    else:
        # The first split stores the new entry and starts from it, so nobody reads it back.
        angles += token * 2 * HEAD
        queries = load_rotated(
            starts, live, angles, query_gain, query_eps, HEAD, HEAD_BLOCK, ADJACENT
        )
        offset = token * KV_STRIDE + kv_head * HEAD + tl.zeros((1, 1), tl.int32)
        owner = split == 0
        new_key = load_rotated(
            key + offset, owner, angles, key_gain, key_eps, HEAD, HEAD_BLOCK, ADJACENT
        )
        new_value = tl.load(value + offset + channel, owner & inside, 0.0)
        slot = key_pointers(table, stored, layer, STORED, KV_HEADS, HEAD, PAGE)
        slot += kv_head * (PAGE * HEAD) + channel
        new_key = store_entries(slot, new_key, key_scale, owner & inside)
        slot += KV_HEADS * PAGE * HEAD
        new_value = store_entries(slot, new_value, value_scale, owner & inside)
        own_score = tl.sum(queries.to(tl.float32) * new_key, 1) * scale
        top = tl.where(owner, own_score, top)
        total += owner.to(tl.float32)
        mixed += new_value

    begin = (first // TILE + split * share) * TILE
    end = tl.minimum(begin + share * TILE, stored)
    top, total, mixed = attend_tiles(
        (top, total, mixed),
        queries,
        scale,
        (table, layer, kv_head),
        begin,
        end,
        (first, first, end),
        STORED,
        KV_HEADS,
        HEAD,
        TILE,
        PAGE,
    )
    mixed /= total[:, None]
    if value_scale is not None:
        mixed *= value_scale

    program = token * KV_HEADS + kv_head
    result += program * GROUP * HEAD
    if splits == 1:
        tl.store(result + member * HEAD + channel, mixed, live & inside)
    else:
        split_weights += program * tl.num_programs(2) * GROUP
        split_values += program * tl.num_programs(2) * GROUP * HEAD_BLOCK
        mine = split * GROUP + member
        tl.store(split_weights + mine, (top + tl.log2(total))[:, None], live)
        tl.store(split_values + mine * HEAD_BLOCK + channel, mixed, live)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + program, 1) == splits - 1:
            tl.store(arrivals + program, 0)
            _merge(
                result, split_values, split_weights, splits, GROUP, GROUP_BLOCK, HEAD, HEAD_BLOCK
            )


@jit()
def _merge(
    result: tl.tensor,
    split_values: tl.tensor,
    split_weights: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """Average the splits' results by their log2 weights. Other processors wrote them: skip L1."""
    AT_ONCE: tl.constexpr = min(max(8192 // (GROUP_BLOCK * HEAD_BLOCK), 1), 16)
    member = tl.arange(0, GROUP_BLOCK)[:, None]
    channel = tl.arange(0, HEAD_BLOCK)
    top = tl.full((GROUP_BLOCK,), -1e30, tl.float32)
    total = tl.zeros((GROUP_BLOCK,), tl.float32)
    mixed = tl.zeros((GROUP_BLOCK, HEAD_BLOCK), tl.float32)
    for start in range(0, splits, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[None, :]
        at, live = split * GROUP + member, (split < splits) & (member < GROUP)
        logs = tl.load(split_weights + at, live, -1e30, cache_modifier=".cg")
        values_at = split_values + at[:, :, None] * HEAD_BLOCK + channel[None, None, :]
        values = tl.load(values_at, live[:, :, None], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(logs, 1))
        weights, fade = tl.exp2(logs - new_top[:, None]), tl.exp2(top - new_top)
        mixed = mixed * fade[:, None] + tl.sum(values * weights[:, :, None], 1)
        top, total = new_top, total * fade + tl.sum(weights, 1)
    stored = (member < GROUP) & (channel[None, :] < HEAD)
    tl.store(result + member * HEAD + channel[None, :], mixed / total[:, None], stored)
