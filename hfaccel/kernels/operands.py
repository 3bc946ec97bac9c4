"""The records that operations take. Their tensors are the model's own, never copies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.matrices import Matrix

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


@dataclass
class Stream:
    """The residual stream, updated in place. The next norm adds `pending` to `total`."""

    total: Tensor  # [tokens, width]
    pending: Tensor | None = None  # [terms, tokens, width]
    # This rank's part of sums that have yet to be made across ranks.
    shares: dict[AllReduce, Tensor] = field(default_factory=dict)
    saved: dict[int, Tensor] = field(default_factory=dict)  # Earlier streams, for skips.

    def add(self, terms: Tensor, all_reduce: AllReduce | None = None) -> None:
        if all_reduce is None:
            self.pending = terms if self.pending is None else torch.cat([self.pending, terms])
            return
        share, earlier = _summed(terms).to(self.total.dtype), self.shares.get(all_reduce)
        self.shares[all_reduce] = share if earlier is None else earlier.add_(share)

    def reduce(self, alone: bool = False) -> None:
        """Sum the shares across ranks, unless this rank is rehearsing `alone`."""
        while self.shares:
            all_reduce, share = self.shares.popitem()
            if not alone:
                all_reduce(share)
            self.add(share[None])

    def settle(self) -> Tensor:
        """Add what is pending now, and return `total`."""
        if self.pending is not None:
            self.total += _summed(self.pending)
            self.pending = None
        return self.total

    def to(self, device: torch.device) -> "Stream":
        if device == self.total.device:
            return self
        saved = {slot: earlier.to(device) for slot, earlier in self.saved.items()}
        return Stream(self.settle().to(device), saved=saved)

    def select(self, tokens: Tensor) -> "Stream":
        pending = None if self.pending is None else self.pending[:, tokens]
        return Stream(self.total[tokens], pending)


def _summed(terms: Tensor) -> Tensor:
    return terms[0] if len(terms) == 1 else terms.sum(0)
