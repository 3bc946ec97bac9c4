"""The records that operations take. Their tensors are the model's own, never copies."""

from dataclasses import dataclass
from typing import NamedTuple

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


class Heads(NamedTuple):
    """How one layer attends."""

    layer: int
    scale: float
    windowed: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass
class Stream:
    """The residual stream, updated in place. The next norm adds `pending` to `total`."""

    total: Tensor  # [tokens, width]
    pending: Tensor | None = None  # [terms, tokens, width]

    def select(self, tokens: Tensor) -> "Stream":
        pending = None if self.pending is None else self.pending[:, tokens]
        return Stream(self.total[tokens], pending)
