"""The records that operations take. Their tensors are the model's own, never copies."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.gemm.weights import Weight

# Sums a tensor over the ranks that hold the other shards of a weight, in place.
AllReduce = Callable[[Tensor], None]


class RMSNorm(NamedTuple):
    weight: Tensor | None  # [hidden_size], or [head_dim] for a per-head norm.
    eps: float
    zero_centered: bool = False  # It multiplies by 1 + weight.


class Lora(NamedTuple):
    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank]
    scale: float


class Linear(NamedTuple):
    weight: Weight  # [out_features, in_features]
    bias: Tensor | None
    dtype: torch.dtype  # Of the result; under autocast, not the weight's.
    adapters: tuple[Lora, ...] = ()
    all_reduce: AllReduce | None = None  # Set if the result is only this rank's partial sum.
    scale: float = 1.0  # Multiplies the result, with its bias and adapters.

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]


class AttentionParams(NamedTuple):
    """How one layer attends."""

    layer: int  # Its index in its cache group.
    scale: float
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    value_norm: RMSNorm | None = None
    norms_span_heads: bool = False  # A norm covers all of a token's heads, not each by itself.
    interleaved_rope: bool = False  # RoPE pairs channels 2j and 2j + 1, not j and j + half.
    softcap: float | None = None  # Scores become softcap * tanh(scores / softcap).
    sinks: Tensor | None = None  # [heads] One more score in each softmax, which has no value.
