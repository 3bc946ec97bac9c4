"""The records that operations take. Their tensors are the model's own, never copies."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Norm(NamedTuple):
    gain: Tensor  # [width]
    eps: float


class Lora(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    dtype: torch.dtype  # Of the result; under autocast, not the weight's.
    adapters: tuple[Lora, ...] = ()


class Experts(NamedTuple):
    router: Linear
    matrices: tuple[Any, ...]  # Gate, up and down; each gives an expert's matrix when indexed.
    addresses: Tensor  # [3, experts] Where those lie, since they need not share a tensor.
    aligned: bool  # All to 16 bytes.
    top_k: int
    renormalise: bool


class Heads(NamedTuple):
    """How one layer attends."""

    layer: int
    scale: float
    windowed: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    adjacent_pairs: bool = False  # RoPE pairs channels 2j and 2j + 1, not j and j + half.


@dataclass
class Stream:
    """The residual stream, updated in place. The next norm adds `pending` to `total`."""

    total: Tensor  # [tokens, width]
    pending: Tensor | None = None  # [terms, tokens, width]

    def add(self, terms: Tensor) -> None:
        self.pending = terms if self.pending is None else torch.cat([self.pending, terms])

    def settle(self) -> Tensor:
        """Add what is pending now, and return `total`."""
        if self.pending is not None:
            terms, self.pending = self.pending, None
            self.total += terms[0] if len(terms) == 1 else terms.sum(0)
        return self.total

    def select(self, tokens: Tensor) -> "Stream":
        pending = None if self.pending is None else self.pending[:, tokens]
        return Stream(self.total[tokens], pending)
