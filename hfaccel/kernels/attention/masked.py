"""Decode attention on dense keys and values, under any additive mask.

A program serves the queries of one KV head over one split of the keys, and loads only the keys
that the mask shows. A second launch merges the splits.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import ceil_div, jit, next_power_of_two, pdl_wait, tl

MAX_QUERIES = 64  # For one KV head.
MAX_HEAD_DIM = 256  # In half precision.
MAX_SPLITS = 32


def masked_attention_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    start: Tensor | None,
    num_keys: int,
    scale: float,
    result_stride: Sequence[int],
    key_tail: Tensor | None = None,
) -> Tensor:
    if key_tail is not None:
        key = torch.cat([key, key_tail], -1)
    if start is not None:
        columns = start + torch.arange(num_keys, device=key.device)
        key = key.index_select(2, columns)
        value = value.index_select(2, columns)
    result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return query.new_empty_strided(result.shape, result_stride).copy_(result)


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    start: Tensor | None,
    num_keys: int,
    scale: float,
    result_stride: Sequence[int],
    key_tail: Tensor | None = None,
) -> Tensor:
    """Attend to `num_keys` columns from `start` on. Tensors are [rows, heads, tokens, head_dim].

    `key_tail` continues each key, as the rotated part does in latent attention.
    """
    num_rows, num_heads, query_len, _ = query.shape
    key_dim = key.shape[3]
    tail_dim = 0 if key_tail is None else key_tail.shape[3]
    num_kv_heads = key.shape[1]
    value_dim = value.shape[3]
    num_queries = num_heads // num_kv_heads * query_len
    gpu = runtime.gpu_properties(query.device)
    key_dim_padded, tail_dim_padded, value_dim_padded = (
        max(next_power_of_two(x), 16) if x else 0 for x in (key_dim, tail_dim, value_dim)
    )
    num_queries_padded = max(next_power_of_two(num_queries), gpu.min_dot_rows)
    width = key_dim_padded + tail_dim_padded
    column_bytes = (width + value_dim_padded) * gpu.dot_itemsize(key.itemsize)
    tile = 64 if column_bytes <= 512 else 32
    if not gpu.has_fast_dot:
        tile //= 2
        if num_queries_padded * (width + tile) * 4 + tile * column_bytes > gpu.shared_memory:
            operands = (query, key, value, mask, start, num_keys, scale, result_stride, key_tail)
            return masked_attention_reference(*operands)
    num_programs = num_rows * num_kv_heads
    num_tiles = ceil_div(num_keys, tile)
    tiles_per_split = ceil_div(num_tiles, min(ceil_div(2 * gpu.num_sms, num_programs), MAX_SPLITS))
    num_splits = ceil_div(num_tiles, tiles_per_split)

    result = query.new_empty_strided((*query.shape[:3], value_dim), result_stride)
    splits_shape = (num_programs, num_queries, num_splits)
    split_outputs = query.new_empty((*splits_shape, value_dim), dtype=torch.float32)
    split_lse = query.new_empty(splits_shape, dtype=torch.float32)
    mask = mask.expand(num_rows, num_heads, query_len, num_keys)
    options = {
        "USE_PDL": gpu.supports_pdl,
        "launch_pdl": gpu.supports_pdl,
        "enable_fp_fusion": True,
    }
    _attend_to_split[(num_programs, num_splits)](
        (query, query.stride()),
        (key, key.stride()),
        None if key_tail is None else (key_tail, key_tail.stride()),
        (value, value.stride()),
        (mask, mask.stride()),
        start,
        split_outputs,
        split_lse,
        num_keys,
        tiles_per_split,
        float(scale),
        NUM_KV_HEADS=num_kv_heads,
        QUERY_LEN=query_len,
        NUM_QUERIES=num_queries,
        NUM_QUERIES_PADDED=num_queries_padded,
        KEY_DIM=key_dim,
        KEY_DIM_PADDED=key_dim_padded,
        TAIL_DIM=tail_dim,
        TAIL_DIM_PADDED=tail_dim_padded,
        VALUE_DIM=value_dim,
        VALUE_DIM_PADDED=value_dim_padded,
        TILE_KV=tile,
        num_stages=3 if gpu.shared_memory > 128 * 1024 else 2,
        **options,
    )
    _merge_masked_splits[(num_rows * num_heads * query_len,)](
        split_outputs,
        split_lse,
        result,
        result.stride(),
        num_splits,
        NUM_HEADS=num_heads,
        QUERY_LEN=query_len,
        VALUE_DIM=value_dim,
        VALUE_DIM_PADDED=value_dim_padded,
        MAX_SPLITS=MAX_SPLITS,
        **options,
    )
    return result


@jit("num_keys", "tiles_per_split")
def _attend_to_split(
    query: tl.tuple,
    key: tl.tuple,
    key_tail: tl.tuple,
    value: tl.tuple,
    mask: tl.tuple,
    start: tl.tensor,
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    num_keys: tl.tensor,
    tiles_per_split: tl.tensor,
    scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
    NUM_QUERIES_PADDED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    TAIL_DIM_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    TILE_KV: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    program, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, kv_head = program // NUM_KV_HEADS, program % NUM_KV_HEADS
    number = tl.arange(0, NUM_QUERIES_PADDED)
    is_query = number < NUM_QUERIES
    head = (kv_head * (NUM_QUERIES // QUERY_LEN) + number // QUERY_LEN)[:, None]
    token = (number % QUERY_LEN)[:, None]
    key_dim, value_dim = (
        tl.arange(0, KEY_DIM_PADDED)[None, :],
        tl.arange(0, VALUE_DIM_PADDED)[None, :],
    )
    pdl_wait(USE_PDL)

    first = 0 if start is None else tl.load(start)
    wanted = is_query[:, None] & (key_dim < KEY_DIM)
    queries = tl.load(_pointers(query, row, head, token, key_dim), wanted, 0.0)
    if TAIL_DIM > 0:
        tail_dim = tl.arange(0, TAIL_DIM_PADDED)[None, :]
        wanted_tail = is_query[:, None] & (tail_dim < TAIL_DIM)
        query_tails = tl.load(
            _pointers(query, row, head, token, KEY_DIM + tail_dim), wanted_tail, 0.0
        )
    running_max = tl.full((NUM_QUERIES_PADDED,), -1e30, tl.float32)
    running_sum = tl.zeros((NUM_QUERIES_PADDED,), tl.float32)
    acc = tl.zeros((NUM_QUERIES_PADDED, VALUE_DIM_PADDED), tl.float32)
    begin = split * tiles_per_split * TILE_KV
    for tile in range(begin, tl.minimum(begin + tiles_per_split * TILE_KV, num_keys), TILE_KV):
        column = tile + tl.arange(0, TILE_KV)
        wanted_bias = is_query[:, None] & (column < num_keys)[None, :]
        bias = tl.load(
            _pointers(mask, row, head, token, column[None, :]), wanted_bias, -float("inf")
        )
        bias = bias.to(tl.float32)
        is_shown = (tl.max(bias, 0) > -1e30)[:, None]
        stored = (first + column)[:, None]
        keys = tl.load(
            _pointers(key, row, kv_head, stored, key_dim), is_shown & (key_dim < KEY_DIM), 0.0
        )
        values = tl.load(
            _pointers(value, row, kv_head, stored, value_dim),
            is_shown & (value_dim < VALUE_DIM),
            0.0,
        )
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if TAIL_DIM > 0:
            tail_pointers = _pointers(key_tail, row, kv_head, stored, tail_dim)
            tails = tl.load(tail_pointers, is_shown & (tail_dim < TAIL_DIM), 0.0)
            scores = tl.dot(query_tails, tl.trans(tails), scores, input_precision="ieee")
        scores = scores * scale + bias
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        acc = tl.dot(
            weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
        )
        running_max, running_sum = new_max, running_sum * rescale + tl.sum(weights, 1)

    running_sum = tl.where(running_sum == 0, 1.0, running_sum)  # The mask hid the whole split.
    place = (program * NUM_QUERIES + number) * tl.num_programs(1) + split
    tl.store(split_lse + place, running_max + tl.log(running_sum), is_query)
    pointers = split_outputs + place[:, None] * VALUE_DIM + value_dim
    tl.store(pointers, acc / running_sum[:, None], is_query[:, None] & (value_dim < VALUE_DIM))


@jit()
def _pointers(
    tensor: tl.tuple, row: tl.tensor, head: tl.tensor, token: tl.tensor, last: tl.tensor
) -> tl.tensor:
    stride = tensor[1]
    return tensor[0] + row * stride[0] + head * stride[1] + token * stride[2] + last * stride[3]


@jit("num_splits")
def _merge_masked_splits(
    split_outputs: tl.tensor,
    split_lse: tl.tensor,
    result: tl.tensor,
    result_stride: tl.tuple,
    num_splits: tl.tensor,
    NUM_HEADS: tl.constexpr,
    QUERY_LEN: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Average one query's splits by their log-sum-exp."""
    query = tl.program_id(0).to(tl.int64)
    split, dim = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_DIM_PADDED)
    place, is_split = query * num_splits + split, split < num_splits
    pdl_wait(USE_PDL)
    lse = tl.load(split_lse + place, is_split, -float("inf"))
    wanted = is_split[:, None] & (dim < VALUE_DIM)[None, :]
    outputs = tl.load(split_outputs + place[:, None] * VALUE_DIM + dim[None, :], wanted, 0.0)
    weights = tl.exp(lse - tl.max(lse))
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    row, head = query // (NUM_HEADS * QUERY_LEN), query // QUERY_LEN % NUM_HEADS
    pointers = _pointers((result, result_stride), row, head, query % QUERY_LEN, dim)
    tl.store(pointers, merged, dim < VALUE_DIM)
