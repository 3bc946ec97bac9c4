"""The residual stream, with the sums that have yet to be made."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hfaccel.kernels.operands import AllReduce


@dataclass
class Stream:
    """Updated in place. The next norm adds `pending` to `total`."""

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
