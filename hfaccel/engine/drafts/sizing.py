"""Chooses the size of the rows' trees: from the rows, the costs and the acceptance so far."""

import math
from collections.abc import Hashable

from hfaccel.engine.drafts.costs import DraftCosts
from hfaccel.engine.drafts.repeats import Acceptance, Repeats
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.drafts.nodes import MAX_NODES
from hfaccel.kernels.runtime import next_power_of_two

# In free text, a tree's gain grows with its size as `_reach` does. This is the usual factor.
PRIOR_YIELD = 0.18
PRIOR_WEIGHT = 12.0  # For each row, so that a batch too outlasts the passes that fill a new table.
MAX_CREDITED = 4  # Of one tree's nodes. Any more are a repeat's.
DRAFTING_MEMORY = 0.97
PLAIN_MEMORY = 0.998  # Without drafts a poor yield is forgotten slowly, and then tried again.
PASSES_PER_CHOICE = 16
LONG_MATCH = 4  # A shorter repeat adds little to the table's guesses.
MAX_FOLLOWED_ROWS = 16  # Following more rows' repeats would hold the host up.
MAX_CHOOSING_SHARE = 0.02  # Of plain steps' time. A small model's steps wait for the host.
MIN_PADDED_NODES = 16  # With powers of two from here on, there are four shapes of graph.


def padded_nodes(num_nodes: int) -> int:
    return max(next_power_of_two(num_nodes), MIN_PADDED_NODES)


class TreeSizer:
    def __init__(self, costs: DraftCosts) -> None:
        self.acceptance = Acceptance()
        self._costs = costs
        self._accepted = 0.0
        self._reached = 0.0
        self._num_passes = 0
        self._rests_until = 0
        self._is_drafting = False
        self._choice: tuple[Hashable, int] = (None, 1)

    def size(self, sequences: list[Sequence], host_waits: bool) -> int:
        """Return 1 if a plain step is better."""
        costs = self._costs
        if not 0 < len(sequences) <= costs.max_rows or self._num_passes < self._rests_until:
            return 1
        follows = len(sequences) <= MAX_FOLLOWED_ROWS
        matches = [self._repeats(x).longest_match() for x in sequences] if follows else [0]
        long_matches = sum((x // LONG_MATCH).bit_length() for x in matches)
        key = (len(sequences), long_matches, self._num_passes // PASSES_PER_CHOICE, host_waits)
        if key != self._choice[0]:
            self._choice = (key, self._best_size(sequences, matches, host_waits))
        if self._choice[1] == 1:
            self.rest(int((costs.choice + costs.match * len(matches)) / MAX_CHOOSING_SHARE))
        return self._choice[1]

    def size_for_free_text(self, sequences: list[Sequence], host_waits: bool) -> int:
        """Say what `size` would choose for rows that do not repeat themselves."""
        may_draft = len(sequences) <= self._costs.max_rows
        return self._best_size(sequences, [0], host_waits) if may_draft else 1

    def count_pass(self, has_drafts: bool) -> None:
        memory = DRAFTING_MEMORY if has_drafts else PLAIN_MEMORY
        self._accepted *= memory
        self._reached *= memory
        self._num_passes += 1
        self._is_drafting = has_drafts

    def record(self, size: int, num_accepted: int) -> None:
        """Note how many of a tree's nodes, besides its root, were right."""
        self._accepted += min(num_accepted, MAX_CREDITED)
        self._reached += _reach(size)

    def rest(self, num_passes: int = PASSES_PER_CHOICE) -> None:
        """Draft nothing for a while."""
        self._rests_until = self._num_passes + num_passes

    def _repeats(self, sequence: Sequence) -> Repeats:
        if sequence.repeats_itself is None:
            sequence.repeats_itself = Repeats(sequence.shown_ids(), self.acceptance)
        return sequence.repeats_itself

    def _best_size(self, sequences: list[Sequence], matches: list[int], host_waits: bool) -> int:
        costs = self._costs
        num_rows = len(sequences)
        context_len = sum(x.seq_len for x in sequences) / num_rows
        prior_weight = PRIOR_WEIGHT * num_rows
        own_yield = (PRIOR_YIELD * prior_weight + self._accepted) / (prior_weight + self._reached)
        own_yield *= 1 if costs.may_branch else 0.5
        in_chains = self.acceptance.expected(matches) if max(matches) >= LONG_MATCH else None
        # The host waits before the first pass with drafts, and again after the last. Free text
        # goes on for long enough to hide that, but a repeat soon ends.
        tokens_left = max(min(max(x.tokens_left for x in sequences), MAX_NODES), 1)
        first_wait = 0 if self._is_drafting else costs.wait

        def speed(size: int, gain: float, wait: float) -> float:
            # A batch ends with its slowest row, so the rows' mean gain promises too much.
            gain = min(gain / (1 + math.log2(num_rows) / 8), tokens_left - 1 + self._is_drafting)
            if host_waits:  # Then it also takes its time over each token.
                wait = costs.wait * (1 + gain / 5)
            return (1 + gain) / (costs.of_trees(num_rows, size, context_len) + wait)

        speeds = {1: 1 / costs.of_plain(num_rows, context_len)}
        totals = (1 << power for power in range(costs.max_nodes.bit_length()))
        for size in (x // num_rows for x in totals if 2 <= x // num_rows <= MAX_NODES):
            gain = own_yield * _reach(size)
            speeds[size] = speed(size, gain, 2 * first_wait / tokens_left)
            if in_chains is not None:
                gain = sum(max(x, gain) for x in in_chains[:, size - 2].tolist()) / num_rows
                speeds[size] = max(speeds[size], speed(size, gain, first_wait))
        return max(speeds, key=speeds.__getitem__)


def _reach(size: int) -> float:
    return math.log2(size) ** 0.8
