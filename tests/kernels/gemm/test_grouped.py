"""Products with each row's own expert, against torch's."""

import pytest
import torch

from hfaccel.kernels.gemm.grouped import grouped_gemm, grouped_gemm_reference
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random
from tests.helpers.pairs import DEVICE


@pytest.mark.pairwise
@each_dtype
@pytest.mark.parametrize("counts", [(0, 1, 0), (2, 0, 19), (40, 3, 0)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_grouped_gemm(dtype, counts, is_transposed, is_sorted):
    torch.manual_seed(0)
    x, weights = random(sum(counts), 72, dtype=dtype), random(3, 72, 40, dtype=dtype, scale=0.1)
    if is_transposed:
        weights = weights.mT.contiguous().mT
    counts = torch.tensor(counts, device=DEVICE)
    ids = torch.arange(3, device=DEVICE).repeat_interleave(counts)
    operands = (x, weights, *((counts.cumsum(0).int(), None) if is_sorted else (None, ids)), 48)
    exact = torch.stack([row.float() @ weights[i].float() for row, i in zip(x, ids, strict=True)])
    torch.testing.assert_close(grouped_gemm_reference(*in_fp32(operands)), exact)
    assert_as_accurate(grouped_gemm(*operands), grouped_gemm_reference(*operands), exact)
