"""The grouped GEMM in PyTorch for a graph, in which the host cannot ask who chose which expert."""

from typing import Any

import torch
from torch import Tensor

from hfaccel.kernels.moe.routing import Routing
from hfaccel.kernels.moe.sorted_pairs import SortedPairs

GATHER_COST = 3  # A gathered matrix is read, written and read again.


class UnsortedPairs(SortedPairs):
    """Pairs that stay in their tokens' order. The experts have to be plain stacked tensors."""

    def __init__(self, routing: Routing, num_experts: int) -> None:
        self.topk_weights = routing.topk_weights
        self.experts = routing.topk_ids.flatten().long()
        self.order = torch.arange(len(self.experts), device=self.experts.device)

    def multiply(self, rows: Tensor, matrices: Any) -> Tensor:
        """Copy each pair's matrix if there are few. Otherwise give each expert a row per token."""
        if GATHER_COST * len(rows) <= len(matrices):
            return torch.bmm(rows[:, None], matrices[self.experts].to(rows.dtype).mT)[:, 0]
        num_tokens, top_k = self.topk_weights.shape
        places = (self.experts, self.order // top_k)
        by_expert = rows.new_zeros(len(matrices), num_tokens, rows.shape[1])
        by_expert[places] = rows
        return torch.bmm(by_expert, matrices.to(rows.dtype).mT)[places]
