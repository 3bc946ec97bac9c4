"""Cuts a context at fixed positions, so that attention's bits do not depend on who computes what.

A query's softmax starts anew in each *segment*, and the segments' results are folded together from
first to last. One program may do all of that, as in prefill, or several may each store a *piece*
for the last of them to fold. A fold cannot be regrouped, so only the first piece may hold more than
one segment.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.kernels.runtime import jit, tl

# In tokens. The first two segments are halved, which spreads a short context over more programs.
SEGMENT_SIZE = 256
# Late segments are longer: so many cover each doubling of the context. Not so in a window.
SEGMENTS_PER_DOUBLING = 16
MAX_PIECES = 160  # Enough segments for a million tokens.
MAX_PIECES_BYTES = 16 << 20  # A graph keeps this memory.


class SegmentSizes(NamedTuple):
    size: int
    per_doubling: int  # A power of two, or 0 if they do not grow.


class Pieces(NamedTuple):
    """Room for softmax states, in fp32. Each is [tokens, KV heads, capacity, group, ...]."""

    accs: Tensor
    maxes: Tensor
    sums: Tensor
    capacity: int


def segment_sizes(has_window: bool) -> SegmentSizes:
    return SegmentSizes(SEGMENT_SIZE, 0 if has_window else SEGMENTS_PER_DOUBLING)


def whole_segments(num_tokens: np.ndarray) -> np.ndarray:
    """Round the lengths of contexts without a window down to the end of a segment."""
    place = num_tokens + np.minimum(num_tokens, 2 * SEGMENT_SIZE)  # See `_place`.
    doublings = np.frexp(place // (2 * SEGMENT_SIZE * SEGMENTS_PER_DOUBLING))[1]
    place -= place % (SEGMENT_SIZE << doublings)
    return place - np.minimum(place // 2, 2 * SEGMENT_SIZE)


def empty_pieces(query: Tensor, head_dim_padded: int, num_splits: int) -> Pieces:
    """Make room for the pieces of `query` [tokens, heads, any], at least one for each split."""
    num_queries = len(query) * query.shape[1]
    affordable = min(MAX_PIECES_BYTES // (4 * num_queries * head_dim_padded), MAX_PIECES)
    capacity = max(affordable, num_splits) if num_splits > 1 else 1
    accs = query.new_empty(num_queries * capacity, head_dim_padded, dtype=torch.float32)
    return Pieces(accs, accs.new_empty(len(accs)), accs.new_empty(len(accs)), capacity)


@jit()
def _place(kv_index: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Count the tokens of the halved segments twice, so that those seem as long as the next."""
    return kv_index + tl.minimum(kv_index, 2 * SIZES[0])


@jit()
def _doublings(place: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Count how often the segments have doubled in size before a place."""
    if SIZES[1] == 0:
        count = 0
    else:  # A float's exponent is the number's length in bits.
        spans = tl.cast(place // (2 * SIZES[0] * SIZES[1]), tl.float32)
        count = tl.maximum((spans.to(tl.int32, bitcast=True) >> 23) - 126, 0)
    return count


@jit()
def begins_segment(kv_index: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    place = _place(kv_index, SIZES)
    size = tl.cast(SIZES[0], tl.int32) << _doublings(place, SIZES)
    return (place & (size - 1)) == 0


@jit()
def segment_of(kv_index: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    place = _place(kv_index, SIZES)
    doublings = _doublings(place, SIZES)
    return SIZES[1] * doublings + ((place // SIZES[0]) >> doublings)


@jit()
def segment_start(segment: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    doublings = 0 if SIZES[1] == 0 else tl.maximum(segment // SIZES[1] - 1, 0)
    place = ((segment - SIZES[1] * doublings) << doublings) * SIZES[0]
    return place - tl.minimum(place // 2, 2 * SIZES[0])


@jit()
def plan_pieces(
    first: tl.tensor,
    end: tl.tensor,
    max_splits: tl.tensor,
    capacity: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Share out the tokens [first, end). Returns the pieces, the splits and the second's segment.

    Split 0 takes the first piece, and the other splits take turns at the rest.
    """
    first_segment = segment_of(first, SIZES)
    count = tl.maximum(segment_of(tl.maximum(end - 1, 0), SIZES) - first_segment + 1, 1)
    in_first_piece = tl.maximum(tl.cdiv(count, max_splits), count - capacity + 1)
    num_pieces = count - in_first_piece + 1
    return num_pieces, tl.minimum(num_pieces, max_splits), first_segment + in_first_piece


@jit()
def piece_bounds(
    piece: tl.tensor,
    second_segment: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    SIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    begin = tl.where(piece == 0, first, segment_start(second_segment + piece - 1, SIZES))
    return begin, tl.minimum(segment_start(second_segment + piece, SIZES), end)


@jit()
def empty_state(ROWS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """A *state* has each query's highest score, its weights' sum and its weighted values."""
    return (
        tl.full((ROWS,), -1e30, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, DIM), tl.float32),
    )


@jit()
def fold(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Join two states. An empty one leaves the other's bits as they are."""
    new_max = tl.maximum(earlier[0], later[0])
    first = tl.exp2(earlier[0] - new_max)
    second = tl.exp2(later[0] - new_max)
    acc = tl.fma(later[2], second[:, None], earlier[2] * first[:, None])
    return new_max, tl.fma(later[1], second, earlier[1] * first), acc


@jit()
def store_piece(pieces: tl.tuple, places: tl.tensor, state: tl.tuple, mask: tl.tensor) -> None:
    """`places` and `mask` are [queries]."""
    DIM: tl.constexpr = state[2].shape[1]
    tl.store(pieces[0] + places[:, None] * DIM + tl.arange(0, DIM), state[2], mask[:, None])
    tl.store(pieces[1] + places, state[0], mask)
    tl.store(pieces[2] + places, state[1], mask)


@jit()
def fold_pieces(
    pieces: tl.tuple,
    first_place: tl.tensor,
    num_pieces: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    GROUP_SIZE_PADDED: tl.constexpr,
    DIM: tl.constexpr,
    NUM_WARPS: tl.constexpr,
    MOST_AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """Fold one KV head's pieces. Other SMs wrote them, so the loads skip L1.

    Loading many at once saves trips to memory, but costs registers and much time to compile.
    """
    REGISTERS: tl.constexpr = 2 + max(GROUP_SIZE_PADDED * DIM // (32 * NUM_WARPS), 1)
    AT_ONCE: tl.constexpr = min(max(96 // REGISTERS, 1), MOST_AT_ONCE)
    member = tl.arange(0, GROUP_SIZE_PADDED)
    total = empty_state(GROUP_SIZE_PADDED, DIM)
    for start in range(0, num_pieces, AT_ONCE):
        loaded = ()  # type: tuple[tl.tuple, ...]
        for index in tl.static_range(AT_ONCE):
            places = first_place + (start + index) * GROUP_SIZE + member
            mask = (start + index < num_pieces) & (member < GROUP_SIZE)
            accs = pieces[0] + places[:, None] * DIM + tl.arange(0, DIM)
            loaded += (
                (
                    tl.load(pieces[1] + places, mask, -1e30, cache_modifier=".cg"),
                    tl.load(pieces[2] + places, mask, 0.0, cache_modifier=".cg"),
                    tl.load(accs, mask[:, None], 0.0, cache_modifier=".cg"),
                ),
            )
        for index in tl.static_range(AT_ONCE):
            total = fold(total, loaded[index])
    return total
