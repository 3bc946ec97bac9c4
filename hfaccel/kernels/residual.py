"""The residual stream, with the additions that have been put off."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from hfaccel.kernels.operands import AllReduce, RMSNorm
from hfaccel.kernels.rms_norm import rms_norm_reference


class Branch(NamedTuple):
    """A sum that takes a norm of its own, before it joins what else is pending."""

    addends: Tensor  # [addends, tokens, hidden_size]
    norm: RMSNorm


@dataclass
class Residual:
    """The residual stream, updated in place by the next norm.

    That computes hidden_states = (hidden_states + post_norm(pending + branches)) * multiplier.
    """

    hidden_states: Tensor  # [tokens, hidden_size]
    pending: list[Tensor] = field(default_factory=list)  # Each [addends, tokens, hidden_size].
    post_norm: RMSNorm | None = None
    multiplier: Tensor | None = None  # [1]
    branches: list[Branch] = field(default_factory=list)
    # This rank's part of sums that have yet to be made across ranks.
    partial_sums: dict[AllReduce, Tensor] = field(default_factory=dict)

    @property
    def is_current(self) -> bool:
        """Whether `hidden_states` has nothing left to be done to it."""
        return not (self.pending or self.branches) and self.multiplier is None

    def add(self, addends: Tensor, all_reduce: AllReduce | None = None) -> None:
        if all_reduce is None:
            self.pending.append(addends)
            return
        partial_sum = _summed([addends]).to(self.hidden_states.dtype)
        if (earlier := self.partial_sums.get(all_reduce)) is not None:
            partial_sum = earlier.add_(partial_sum)
        self.partial_sums[all_reduce] = partial_sum

    def add_branch(self, other: "Residual") -> None:
        """Take over the one sum that is pending in `other`, with its `post_norm`."""
        (addends,) = other.pending
        assert other.post_norm is not None
        self.branches.append(Branch(addends, other.post_norm))

    def reduce(self, is_warm_up: bool = False) -> None:
        """Sum the partial sums across ranks. A graph's warm-up runs on one rank, and skips that."""
        while self.partial_sums:
            all_reduce, partial_sum = self.partial_sums.popitem()
            if not is_warm_up:
                all_reduce(partial_sum)
            self.add(partial_sum[None])

    def take(self) -> "Residual":
        """Hand over what is pending, to a caller that will do it."""
        taken = Residual(
            self.hidden_states, self.pending, self.post_norm, self.multiplier, self.branches
        )
        self.pending = []
        self.post_norm = None
        self.multiplier = None
        self.branches = []
        return taken

    def materialize(self) -> Tensor:
        """Do what is pending now, and return `hidden_states`."""
        taken = self.take()
        dtype = self.hidden_states.dtype
        for addends, norm in taken.branches:
            taken.add(rms_norm_reference(_summed([addends]).to(dtype), norm)[None])
        if taken.pending:
            update = _summed(taken.pending)
            post_norm = taken.post_norm
            self.hidden_states += rms_norm_reference(update, post_norm) if post_norm else update
        if taken.multiplier is not None:
            self.hidden_states *= taken.multiplier
        return self.hidden_states

    def select(self, tokens: Tensor) -> "Residual":
        return replace(
            self,
            hidden_states=self.hidden_states[tokens],
            pending=[addends[:, tokens] for addends in self.pending],
            branches=[Branch(addends[:, tokens], norm) for addends, norm in self.branches],
        )


def _summed(pending: list[Tensor]) -> Tensor:
    first, *others = (addends[0] if len(addends) == 1 else addends.sum(0) for addends in pending)
    return sum(others, first)
