"""Decides which tokens of a given set of sequences run in each pass, and finds blocks for them.

Choosing that set, where rows join and leave, is the job of `continuous.scheduler`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hfaccel.cache.block_table import allocate_slots
from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.recurrent_state import allocate_states
from hfaccel.engine.prefix_cache import PrefixCache
from hfaccel.engine.sequence import Sequence, Status
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE

MAX_PREFILL_TOKENS = 8192  # Per pass, which bounds the activations.
# Describing this many decode steps at once keeps the host ahead of the GPU.
MAX_SCHEDULED_STEPS = 32
# Describing so many tokens, as rows times steps, takes hardly longer than describing one.
FEW_TOKENS = 1024


class ScheduledBatch(NamedTuple):
    """Sequences that run together, in one pass or in several alike. Their blocks are reserved."""

    rows: np.ndarray  # Their indices in the scheduler's list.
    sequences: list[Sequence]
    query_lens: np.ndarray  # Each one's new tokens per pass.
    num_steps: int = 1


class Step(NamedTuple):
    batch: ScheduledBatch
    number: int  # Among the batch's steps.


def steps_worth_describing(num_rows: int, num_alike: float) -> float:
    """Return how far to look ahead, if the rows have been the same for `num_alike` steps.

    What is described is wasted once a row joins or leaves, so many rows begin with few steps.
    """
    return max(num_alike, FEW_TOKENS // num_rows, 1)


class Scheduler:
    def __init__(
        self, kv_cache: KVCache, sequences: list[Sequence], prefix_cache: PrefixCache | None
    ) -> None:
        self.kv_cache, self.sequences, self.prefix_cache = kv_cache, sequences, prefix_cache
        self.running = np.arange(len(sequences))
        self.next_step: Step | None = None  # Set while steps that are already reserved remain.

    def schedule_prefill(
        self, num_tokens: dict[int, int], may_split: bool
    ) -> Iterator[ScheduledBatch]:
        """Divide each row's new tokens among chunks. Each chunk has to run before the next comes.

        Only a sequence longer than a chunk is cut, since FlashAttention cannot read blocks.
        """
        chunk: dict[int, int] = {}
        budget = MAX_PREFILL_TOKENS if may_split else sum(num_tokens.values())
        for row, count in num_tokens.items():
            if chunk and count > budget:
                yield self.reserve(np.array([*chunk]), np.array([*chunk.values()]))
                chunk, budget = {}, MAX_PREFILL_TOKENS
            while count > budget:
                yield self.reserve(np.array([row]), np.array([budget]))
                count -= budget
            chunk[row], budget = count, budget - count
        if chunk:
            yield self.reserve(np.array([*chunk]), np.array([*chunk.values()]))

    def schedule(self, max_steps: float = 1, query_len: int = 1) -> Step:
        """Return the running sequences' next step. At most `max_steps` will follow alike."""
        if self.next_step is not None and query_len == 1:
            return self.next_step
        evicted = self.evict_unreadable()
        num_steps = self.num_steps(max_steps) if max_steps > 1 else 1
        batch = self.reserve(self.running, np.full(len(self.running), query_len), num_steps)
        if evicted:
            self.shrink_sliding_pools()
        return Step(batch, 0)

    def advance(self, step: Step) -> None:
        """Count a step's tokens as computed. Until then, its pass can be dropped or run again."""
        batch = step.batch
        for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
            if sequence.status is not Status.LEFT:  # It may have left while the step ran ahead.
                sequence.seq_len += count
                sequence.next_position += count
        goes_on = batch.rows is self.running and step.number + 1 < batch.num_steps
        self.next_step = Step(batch, step.number + 1) if goes_on else None

    def finish(self, rows: np.ndarray, leave: bool) -> None:
        """Mark sequences as finished. Those that `leave` run no more, and free their blocks."""
        for row in rows.tolist():
            sequence = self.sequences[row]
            if self.prefix_cache:
                self.prefix_cache.store(sequence)
            sequence.status = Status.LEFT if leave else Status.FINISHED
            if leave:
                sequence.truncate(0)
        if leave:
            stays = np.ones(len(self.sequences), bool)
            stays[rows] = False
            self.running, self.next_step = self.running[stays[self.running]], None

    def evict_unreadable(self) -> bool:
        """Free old recurrent state and blocks behind windows. Returns whether any blocks were."""
        if self.kv_cache.state_pools:
            for row in self.running.tolist():
                for state in self.sequences[row].states:
                    state.keep_only(self.sequences[row].seq_len)
        evicted = False
        for group, window in self.kv_cache.eviction_windows.items():
            for row in self.running.tolist():
                sequence = self.sequences[row]
                table, next_token = sequence.block_tables[group], sequence.seq_len
                if sequence.rollback_len is not None:
                    next_token = min(next_token, sequence.rollback_len)
                # One token more than the next query sees: a static cache holds a whole window.
                first = next_token - window
                if sequence.gaps:
                    first = int(sequence.window_starts(np.array(next_token), window + 1))
                if table.has_blocks_before(first):
                    if self.prefix_cache and sequence.num_stored < first // BLOCK_SIZE * BLOCK_SIZE:
                        self.prefix_cache.store(sequence)
                    table.free_before(first)
                    evicted = True
        return evicted

    def shrink_sliding_pools(self) -> None:
        """Give back evicted blocks' memory, where there is too much of it to be reused."""
        for group in self.kv_cache.eviction_windows:
            pool = self.kv_cache.pools[group]
            if 2 * pool.capacity >= 3 * pool.num_used:
                pool.shrink()

    def num_steps(self, max_steps: float) -> int:
        """Look ahead only to the end of the longest sequence's block, so as to reserve little."""
        longest = max(self.sequences[row].seq_len for row in self.running.tolist())
        for pool in self.kv_cache.pools:
            pool.fit(longest + 1)
        room = pool.block_size - longest % pool.block_size
        return int(min(max_steps, MAX_SCHEDULED_STEPS, room))

    def reserve(
        self, rows: np.ndarray, query_lens: np.ndarray, num_steps: int = 1
    ) -> ScheduledBatch:
        """Make the rows' next tokens writable, for so many passes."""
        sequences = [self.sequences[row] for row in rows.tolist()]
        begins = [sequence.seq_len for sequence in sequences]
        ends = (query_lens * num_steps + begins).tolist()
        for group in range(len(self.kv_cache.pools)):
            allocate_slots([sequence.block_tables[group] for sequence in sequences], begins, ends)
        for group in range(len(self.kv_cache.state_pools)):
            states = [sequence.states[group] for sequence in sequences]
            allocate_states(states, begins, query_lens.tolist(), num_steps)
        return ScheduledBatch(rows, sequences, query_lens, num_steps)
