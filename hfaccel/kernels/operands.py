"""The records that operations take. Their tensors are the model's own, never copies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.gemm.weights import Matrix

# Sums a tensor over the ranks that hold the other shards of a weight, in place.
AllReduce = Callable[[Tensor], None]


class Norm(NamedTuple):
    gain: Tensor  # [width]
    eps: float


class Lora(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Linear(NamedTuple):
    weight: Matrix  # [outputs, inputs]
    bias: Tensor | None
    dtype: torch.dtype  # Of the result; under autocast, not the weight's.
    adapters: tuple[Lora, ...] = ()
    all_reduce: AllReduce | None = None  # Set if the result is only this rank's share.

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]


class Experts(NamedTuple):
    router: Linear
    matrices: tuple[Any, ...]  # Gate, up and down; each gives an expert's matrix when indexed.
    # [3 or 6, experts] Where those lie, then their scales, since they need not share a tensor.
    addresses: Tensor
    aligned: bool  # All to 16 bytes.
    top_k: int
    renormalise: bool
    all_reduce: AllReduce | None = None


class Heads(NamedTuple):
    """How one layer attends."""

    layer: int  # Among those in its blocks.
    scale: float
    windowed: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    adjacent_pairs: bool = False  # RoPE pairs channels 2j and 2j + 1, not j and j + half.
