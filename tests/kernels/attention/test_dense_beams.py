"""Beams take their parents' columns in place, and nothing else moves."""

import pytest
import torch

from hfaccel.kernels.attention.dense_beams import reorder_beams, reorder_beams_reference
from tests.helpers.pairs import DEVICE

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("num_beams", "head_dim", "num_columns", "dtype"),
    [(2, 16, 1, torch.float32), (5, 36, 37, torch.bfloat16), (3, 64, 40, torch.float16)],
)
def test_it_matches_its_reference(num_beams, head_dim, num_columns, dtype):
    random = torch.Generator().manual_seed(0)
    shape = (3, 2 * num_beams, 2, 40, head_dim)
    expected = list(torch.randn(shape, generator=random).to(DEVICE, dtype))
    actual = [buffer.clone() for buffer in expected]
    addresses = torch.tensor([buffer.data_ptr() for buffer in actual], device=DEVICE)
    parents = torch.randint(num_beams, (2, num_beams), generator=random)
    parents[0] = torch.arange(num_beams).roll(1)  # Each is overwritten, and another's parent.
    rows = (parents + torch.tensor([[0], [num_beams]])).flatten().to(DEVICE)
    reorder_beams(actual, addresses, rows, num_beams, num_columns)
    reorder_beams_reference(expected, addresses, rows, num_beams, num_columns)
    assert torch.equal(torch.stack(actual), torch.stack(expected))
