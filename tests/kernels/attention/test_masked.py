"""Attention on dense keys and values, against torch's."""

import pytest
import torch

from hfaccel.kernels.attention.masked import masked_attention, masked_attention_reference
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random
from tests.helpers.pairs import DEVICE


@pytest.mark.pairwise
@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "query_len"), [(4, 2, 1), (2, 2, 3), (20, 1, 1)])
@pytest.mark.parametrize(
    ("key_dim", "tail_dim", "value_dim"), [(16, 0, 16), (48, 0, 24), (32, 8, 24)]
)
@pytest.mark.parametrize(("num_keys", "start"), [(5, None), (150, None), (70, 9)])
def test_masked_attention(
    dtype, heads, kv_heads, query_len, key_dim, tail_dim, value_dim, num_keys, start
):
    torch.manual_seed(0)
    query = random(2, query_len, heads, key_dim, dtype=dtype).transpose(1, 2)
    key, value = (random(2, kv_heads, 160, dim, dtype=dtype) for dim in (key_dim, value_dim))
    mask = random(2, heads, 1, num_keys, dtype=dtype)  # A bias, as ALiBi's.
    mask[0, :, :, : num_keys // 2] = mask[1, :, :, 3:] = -torch.inf
    if start is None:
        key, value = key[:, :, :num_keys], value[:, :, :num_keys]
    else:
        start = torch.tensor(start, device=DEVICE)
    strides = (query_len * heads * value_dim, value_dim, heads * value_dim, 1)
    key, tail = key.split([key_dim - tail_dim, tail_dim], -1) if tail_dim else (key, None)
    operands = (query, key, value, mask, start, num_keys, 0.2, strides, tail)
    actual = masked_attention(*operands)
    assert actual.stride() == strides
    exact = masked_attention_reference(*in_fp32(operands))
    assert_as_accurate(actual, masked_attention_reference(*operands), exact)
