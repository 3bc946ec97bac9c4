"""Reordering the beams' last tokens in place."""

import pytest
import torch

from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.attention.reorder import reorder_kv, reorder_kv_reference
from tests.helpers.kernels import random
from tests.helpers.pairs import DEVICE


@pytest.mark.parametrize("function", [reorder_kv, reorder_kv_reference])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "block_size", "ends"),
    [(torch.float32, 6, 64, (70, 128)), (torch.bfloat16, 128, 12, (11, 12))],
)
def test_each_beam_gets_its_parents_last_tokens(function, dtype, head_dim, block_size, ends):
    layout, parents = BlockLayout(3, 3, head_dim, dtype, DEVICE), [1, 2, 0, 3, 3, 4]
    storage = random(12, *layout.block_shape(block_size), dtype=dtype)
    differing = [[0, 11, 11], [11, 0, 2], [11, 2, 0], [0, 1, 9], [1, 0, 9], [9, 9, 0]]
    table = [
        [ends[row // 3], *counts, storage[row].data_ptr(), storage[6 + row].data_ptr()]
        for row, counts in enumerate(differing)
    ]

    def by_row():  # [rows, layers, sides, heads, tokens, head_dim]
        return torch.cat(storage.chunk(2), 4)

    before, expected = by_row(), by_row()
    for row, parent in enumerate(parents):
        tokens = slice(ends[row // 3] - differing[row][parent % 3], ends[row // 3])
        expected[row, ..., tokens, :] = before[parent, ..., tokens, :]
    operands = (torch.tensor(x, device=DEVICE) for x in (table, [x % 3 for x in parents]))
    function(*operands, 3, layout, block_size, storage)
    assert torch.equal(by_row(), expected)
