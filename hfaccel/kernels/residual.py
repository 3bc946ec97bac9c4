"""The residual stream, with the additions that have been put off."""

from dataclasses import dataclass, field

from torch import Tensor

from hfaccel.kernels.operands import AllReduce, RMSNorm
from hfaccel.kernels.rms_norm import rms_norm_reference


@dataclass
class Residual:
    """The residual stream, updated in place by the next norm.

    That computes hidden_states = (hidden_states + post_norm(sum of pending)) * multiplier.
    """

    hidden_states: Tensor  # [tokens, hidden_size]
    pending: list[Tensor] = field(default_factory=list)  # Each [addends, tokens, hidden_size].
    post_norm: RMSNorm | None = None
    multiplier: Tensor | None = None  # [1]
    # This rank's part of sums that have yet to be made across ranks.
    partial_sums: dict[AllReduce, Tensor] = field(default_factory=dict)

    @property
    def is_current(self) -> bool:
        """Whether `hidden_states` has nothing left to be done to it."""
        return not self.pending and self.multiplier is None

    def add(self, addends: Tensor, all_reduce: AllReduce | None = None) -> None:
        if all_reduce is None:
            self.pending.append(addends)
            return
        partial_sum = _summed([addends]).to(self.hidden_states.dtype)
        if (earlier := self.partial_sums.get(all_reduce)) is not None:
            partial_sum = earlier.add_(partial_sum)
        self.partial_sums[all_reduce] = partial_sum

    def reduce(self, is_warm_up: bool = False) -> None:
        """Sum the partial sums across ranks. A graph's warm-up runs on one rank, and skips that."""
        while self.partial_sums:
            all_reduce, partial_sum = self.partial_sums.popitem()
            if not is_warm_up:
                all_reduce(partial_sum)
            self.add(partial_sum[None])

    def take(self) -> tuple[list[Tensor], RMSNorm | None, Tensor | None]:
        """Hand over what is pending, to a caller that will do it."""
        taken = self.pending, self.post_norm, self.multiplier
        self.pending = []
        self.post_norm = None
        self.multiplier = None
        return taken

    def materialize(self) -> Tensor:
        """Do what is pending now, and return `hidden_states`."""
        pending, post_norm, multiplier = self.take()
        if pending:
            update = _summed(pending)
            self.hidden_states += rms_norm_reference(update, post_norm) if post_norm else update
        if multiplier is not None:
            self.hidden_states *= multiplier
        return self.hidden_states

    def select(self, tokens: Tensor) -> "Residual":
        pending = [addends[:, tokens] for addends in self.pending]
        return Residual(self.hidden_states[tokens], pending, self.post_norm, self.multiplier)


def _summed(pending: list[Tensor]) -> Tensor:
    first, *others = (addends[0] if len(addends) == 1 else addends.sum(0) for addends in pending)
    return sum(others, first)
