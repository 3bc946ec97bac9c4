"""The residual stream, with the additions that have been put off."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hfaccel.kernels.operands import AllReduce


@dataclass
class Residual:
    """The residual stream, updated in place. The next norm adds `pending` to `hidden_states`."""

    hidden_states: Tensor  # [tokens, hidden_size]
    pending: Tensor | None = None  # [addends, tokens, hidden_size]
    # This rank's part of sums that have yet to be made across ranks.
    partial_sums: dict[AllReduce, Tensor] = field(default_factory=dict)

    def add(self, addends: Tensor, all_reduce: AllReduce | None = None) -> None:
        if all_reduce is None:
            self.pending = addends if self.pending is None else torch.cat([self.pending, addends])
            return
        partial_sum, earlier = (
            _summed(addends).to(self.hidden_states.dtype),
            self.partial_sums.get(all_reduce),
        )
        self.partial_sums[all_reduce] = (
            partial_sum if earlier is None else earlier.add_(partial_sum)
        )

    def reduce(self, is_warm_up: bool = False) -> None:
        """Sum the partial sums across ranks. A graph's warm-up runs on one rank, and skips that."""
        while self.partial_sums:
            all_reduce, partial_sum = self.partial_sums.popitem()
            if not is_warm_up:
                all_reduce(partial_sum)
            self.add(partial_sum[None])

    def materialize(self) -> Tensor:
        """Add what is pending now, and return `hidden_states`."""
        if self.pending is not None:
            self.hidden_states += _summed(self.pending)
            self.pending = None
        return self.hidden_states

    def to(self, device: torch.device) -> "Residual":
        if device == self.hidden_states.device:
            return self
        return Residual(self.materialize().to(device))

    def select(self, tokens: Tensor) -> "Residual":
        pending = None if self.pending is None else self.pending[:, tokens]
        return Residual(self.hidden_states[tokens], pending)


def _summed(addends: Tensor) -> Tensor:
    return addends[0] if len(addends) == 1 else addends.sum(0)
