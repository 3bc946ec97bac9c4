"""Causal attention for packed spans, whose keys and values are already in their pages."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.attention import tiles
from hfaccel.kernels.attention.online_softmax import attend_tiles
from hfaccel.kernels.attention.paged_kv import PAGE, Pages
from hfaccel.kernels.operands import Heads
from hfaccel.kernels.runtime import LOG2_E, jit, power_of_two, tl


def prefill_attention_reference(query: Tensor, heads: Heads, pages: Pages) -> Tensor:
    results = []
    for index, (span, length) in enumerate(zip(pages.spans, pages.span_lengths, strict=True)):
        first = int(pages.window_starts[span.start]) if heads.windowed else 0
        keys, values = pages.read_reference(heads.layer, index)[..., first:length, :]
        visible = None
        if heads.windowed or length > span.stop - span.start:
            entry = torch.arange(first, length, device=query.device)
            visible = entry < pages.lengths[span, None]
            if heads.windowed:
                visible &= entry >= pages.window_starts[span, None]
        group = query.shape[1] // pages.shape.kv_heads
        mixed = F.scaled_dot_product_attention(
            query[None, span].transpose(1, 2),
            keys.repeat_interleave(group, 1),
            values.repeat_interleave(group, 1),
            visible,
            is_causal=visible is None,
            scale=heads.scale,
        )
        results.append(mixed[0].transpose(0, 1).flatten(1))
    return torch.cat(results)


def prefill_attention(query: Tensor, heads: Heads, pages: Pages) -> Tensor:
    """Take rotated queries, [tokens, heads, head_size]; return [tokens, heads * head_size]."""
    tokens, query_heads, size = query.shape
    head_block = max(power_of_two(size), 16)
    tile = tiles.prefill_tile(head_block, query.itemsize, runtime.card_of(query.device))
    spans = len(pages.span_bounds) - 1
    result = torch.empty_like(query)
    _prefill_attention[((tokens // tile.queries + spans) * query_heads,)](
        query,
        result,
        pages.table,
        pages.table_starts,
        pages.lengths,
        pages.window_starts if heads.windowed else None,
        pages.span_bounds,
        spans,
        heads.layer,
        heads.scale * LOG2_E,
        *pages.shape.scales_of(heads.layer),
        HEADS=query_heads,
        KV_HEADS=pages.shape.kv_heads,
        HEAD=size,
        HEAD_BLOCK=head_block,
        TILE_QUERIES=tile.queries,
        TILE=tile.keys,
        PAGE=PAGE,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result.flatten(1)


@jit("spans", "layer")
def _prefill_attention(
    query: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    table_starts: tl.tensor,
    lengths: tl.tensor,
    window_starts: tl.tensor,
    span_bounds: tl.tensor,
    spans: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    head = tl.program_id(0) % HEADS
    # Late tiles see the most keys, so they go first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS
    # Span s has tiles from span_bounds[s] // TILE_QUERIES + s on; some are left over.
    span, beyond = spans * 0, spans
    while beyond - span > 1:
        middle = (span + beyond) // 2
        reached = tl.load(span_bounds + middle) // TILE_QUERIES + middle <= tile
        span, beyond = tl.where(reached, middle, span), tl.where(reached, beyond, middle)
    span_begin = tl.load(span_bounds + span)
    first_token = span_begin + (tile - span_begin // TILE_QUERIES - span) * TILE_QUERIES
    count = tl.minimum(tl.load(span_bounds + span + 1) - first_token, TILE_QUERIES).to(tl.int32)
    if count <= 0:
        return

    STORED: tl.constexpr = query.dtype.element_ty if key_scale is None else tl.uint8
    if key_scale is not None:
        scale *= key_scale
    within = tl.arange(0, TILE_QUERIES)[:, None]
    channel = tl.arange(0, HEAD_BLOCK)[None, :]
    at = (first_token * HEADS + head) * HEAD + (within * (HEADS * HEAD) + channel)
    live = (within < count) & (channel < HEAD)
    queries = tl.load(query + at, live, 0.0)
    shortest = tl.load(lengths + first_token).to(tl.int32)
    place = (table + tl.load(table_starts + first_token), layer, head // (HEADS // KV_HEADS))
    state = (
        tl.full((TILE_QUERIES,), -1e30, tl.float32),
        tl.zeros((TILE_QUERIES,), tl.float32),
        tl.zeros((TILE_QUERIES, HEAD_BLOCK), tl.float32),
    )
    if window_starts is None:
        begin = shortest // TILE * TILE
        state = attend_tiles(
            state, queries, scale, place, 0, begin, None, STORED, KV_HEADS, HEAD, TILE, PAGE
        )
        visible = (0, 0, shortest + within)
    else:
        first = tl.load(window_starts + first_token).to(tl.int32)
        starts = tl.load(window_starts + first_token + within, within < count, 0).to(tl.int32)
        begin = first // TILE * TILE
        visible = (first, starts, shortest + within)
    end = shortest + count - 1
    _, total, mixed = attend_tiles(
        state, queries, scale, place, begin, end, visible, STORED, KV_HEADS, HEAD, TILE, PAGE
    )
    if value_scale is not None:
        mixed *= value_scale
    tl.store(result + at, mixed / total[:, None], live)
