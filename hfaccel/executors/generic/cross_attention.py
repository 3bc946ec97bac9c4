"""Attention and products that read an input's cross-attention KV once, for all of its rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def shared_attention(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    result_shape: Sequence[int],
    result_stride: Sequence[int],
) -> Tensor:
    """Give `attend`, a `masked_attention`, the rows of one input as so many query tokens.

    `query` is [rows, heads, tokens, head_dim]. `key` and `value` have a row for each input. Where
    their heads are narrower than the query's and the result's, zeros are understood.
    """
    num_rows, num_heads, query_len, _ = query.shape
    num_inputs, _, num_keys, value_dim = value.shape
    mask = mask.expand(num_rows, num_heads, query_len, num_keys)
    query = query[..., : key.shape[3]]
    query, mask = (_rows_as_tokens(x, num_inputs) for x in (query, mask))
    width = num_heads * value_dim
    by_token = (query.shape[2] * width, value_dim, width, 1)
    result = attend(query, key, value, mask, None, num_keys, scale, by_token)
    result = result.transpose(1, 2).view(num_rows, query_len, num_heads, -1).transpose(1, 2)
    if value_dim < result_shape[3]:
        result = torch.nn.functional.pad(result, (0, result_shape[3] - value_dim))
    strides = zip(result.shape, result.stride(), result_stride, strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in strides):
        return result
    return result.new_empty_strided(result.shape, result_stride).copy_(result)


def shared_product(x: Tensor, states: Tensor, is_transposed: bool) -> Tensor:
    """Do an eager attention's `bmm` of `x` [rows * heads, tokens, any] with the inputs' states."""
    num_inputs, num_heads = states.shape[:2]
    grouped = _rows_as_tokens(x.unflatten(0, (-1, num_heads)), num_inputs)
    result = torch.matmul(grouped, states.mT if is_transposed else states)
    by_row = result.unflatten(2, (-1, x.shape[1])).transpose(1, 2)
    return by_row.flatten(0, 2).contiguous()


def _rows_as_tokens(x: Tensor, num_inputs: int) -> Tensor:
    """Turn [rows, heads, tokens, any] into [inputs, heads, repeats * tokens, any]."""
    return x.unflatten(0, (num_inputs, -1)).transpose(1, 2).flatten(2, 3)
