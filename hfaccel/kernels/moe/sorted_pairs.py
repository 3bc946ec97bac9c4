"""The grouped GEMM in PyTorch: pairs are sorted by expert, so that each expert is read once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.kernels.gemm.packed.reference import round_activations_reference
from hfaccel.kernels.gemm.weights import dequantize_reference, rounds_input
from hfaccel.kernels.moe.routing import Routing

PYTHON_LOOP_COST = 6  # A turn of a loop over experts in Python costs about so many of torch's own.


class SortedPairs:
    """A routing's pairs, sorted by expert. `rows` always has a row for each, in that order."""

    def __init__(self, routing: Routing, num_experts: int) -> None:
        self.topk_weights = routing.topk_weights
        self.experts, self.order = routing.topk_ids.flatten().sort(stable=True)
        self.counts = self.experts.bincount(minlength=num_experts)

    def gather(self, x: Tensor) -> Tensor:
        """Return each pair's token."""
        return x.index_select(0, self.order // self.topk_weights.shape[1])

    def multiply(self, rows: Tensor, matrices: Any) -> Tensor:
        """Multiply each row by its expert's matrix. Only those chosen are dequantized."""
        if _suits_grouped_mm(rows, matrices):
            return F.grouped_mm(rows, matrices.mT, offs=self.counts.cumsum(0, dtype=torch.int32))
        counts = {expert: count for expert, count in enumerate(self.counts.tolist()) if count}
        if rounds_input(first := matrices[0]):
            rows = round_activations_reference(rows, first)
        parts = rows.split_with_sizes(list(counts.values()))
        chosen = (dequantize_reference(matrices[expert], rows.dtype) for expert in counts)
        return torch.cat(list(map(F.linear, parts, chosen)))

    def multiply_gate_up(self, rows: Tensor, gate: Any, up: Any) -> tuple[Tensor, ...]:
        """Multiply by gate and by up; in one product, if together they make up one tensor."""
        if _share_storage(gate, up):
            num_experts, size, hidden_size = gate.shape
            strides = gate.stride()
            shape = (num_experts, 2 * size, hidden_size)
            distance = up.storage_offset() - gate.storage_offset()
            if distance == size * strides[1]:
                return self.multiply(rows, gate.as_strided(shape, strides)).chunk(2, 1)
            if 2 * distance == strides[1]:
                interleaved = gate.as_strided(shape, (strides[0], distance, strides[2]))
                return self.multiply(rows, interleaved).unflatten(1, (size, 2)).unbind(2)
        return self.multiply(rows, gate), self.multiply(rows, up)

    def weighted_sum(self, rows: Tensor) -> Tensor:
        """Sum each token's rows by its routing weights."""
        by_token = rows.index_select(0, self.order.argsort()).unflatten(0, self.topk_weights.shape)
        return (by_token * self.topk_weights[..., None]).sum(1)


def _suits_grouped_mm(rows: Tensor, matrices: Any) -> bool:
    """Whether torch's loop over all the experts applies, and beats a loop over the chosen ones."""
    if not (isinstance(matrices, Tensor) and rows.is_cpu and matrices.dtype == rows.dtype):
        return False
    strides = (*matrices.stride(), *matrices.shape[1:])
    aligned = all(stride == 1 or stride * rows.itemsize % 16 == 0 for stride in strides)
    is_dense = 1 in matrices.stride()[1:] and min(matrices.shape[1:]) > 1
    return aligned and is_dense and PYTHON_LOOP_COST * len(rows) >= len(matrices)


def _share_storage(gate: Any, up: Any) -> bool:
    if not isinstance(gate, Tensor) or gate.stride() != up.stride():
        return False
    return gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
