"""The generic executor's memory: each sequence is a row of a padded batch.

Rows that have finished idle in the batch until a smaller one pays. Rows that join are computed in
batches of their own. Either way the next decode step gathers the running rows into a new batch.
"""

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from hfaccel.cache.budget import Budget
from hfaccel.engine.runner import Memory, Step
from hfaccel.engine.sequence import Sequence
from hfaccel.executors.generic.dense_cache import held_bytes
from hfaccel.executors.generic.dense_kv import capacity_for, capacity_within
from hfaccel.kernels.runtime import ceil_div, next_power_of_two, upload
from hfaccel.patches.call.generic.batch import DenseBatch, gather
from hfaccel.patches.call.generic.examination import Facts
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.call.stopping import UNREACHABLE_LENGTH

# Each size of a batch costs a trace. Fewer rows or steps than these would not repay one.
MIN_SHRUNK_ROWS = 16
MIN_SHRUNK_STEPS = 32


class DenseMemory(Memory):
    """See `Memory`."""

    joining_is_costly = True

    def __init__(self, forward: GenericForward, facts: Facts, limit: float) -> None:
        self.forward = forward
        self.budget = Budget(limit)
        self.rows_can_leave = False
        # Batches are padded anew, from the sequences' own tokens. Otherwise they keep stock's
        # columns, and a wave has to end before the next can begin.
        self.pads_anew = False
        self.wave_size = 0
        self.places: dict[Sequence, tuple[DenseBatch, int]] = {}  # Each one's batch and row.
        self.batch: DenseBatch | None = None  # Of the latest decode step.
        self.rows: Tensor | None = None  # Its sequences' rows, unless they are all rows in order.
        self.draft: Tensor | None = None  # [1, tokens] Their KV lies hidden behind the cache's.
        self._facts = facts

    def place(self, sequences: list[Sequence], batch: DenseBatch) -> None:
        self.places |= {sequence: (batch, row) for row, sequence in enumerate(sequences)}

    def count(self) -> None:
        """Measure what is held. Raises if that is too much, and nothing could have waited."""
        batches = {batch for batch, _ in self.places.values()}
        self.budget.add(sum(held_bytes(batch.cache) for batch in batches) - self.budget.held)
        if not self.pads_anew:
            self.budget.check(0)

    @property
    def token_bytes(self) -> int:
        return max(self._facts.probed.column_bytes if self._facts.probed else 0, 1)

    def num_admissible(self, running: list[Sequence], waiting: list[Sequence]) -> int:
        if not self.pads_anew:
            return 0 if running else len(waiting)
        counts = range(len(waiting), 0, -1)
        return next((x for x in counts if self._fits([*running, *waiting[:x]])), 0)

    def cut(self, prompts: Iterable[Sequence], max_tokens: int) -> list[int]:
        """Prompts are never cut. Recurrent layers may see padding, so theirs get none."""
        counts: list[int] = []
        for sequence in prompts:
            lengths = [*counts, sequence.num_missing]
            is_full = len(counts) == self.wave_size
            if self.pads_anew:
                is_unlike = self._facts.traits.has_recurrent_layers and lengths[0] != lengths[-1]
                is_full = is_unlike or len(lengths) * max(lengths) > max_tokens
            if counts and is_full:
                break
            counts = lengths
        return counts

    def max_steps(self, sequences: list[Sequence]) -> float:
        return math.inf

    def make_room(self, step: Step) -> bool:
        if not self.pads_anew:
            return True
        batch = step.decodes or step.prompts
        assert batch is not None
        length = max(x.seq_len + x.num_missing for x in batch.sequences) + batch.num_steps - 1
        return length <= self._most_columns(len(batch.sequences))

    def reserve(self, step: Step) -> None:
        if step.decodes:
            self._arrange(step.decodes.sequences, step.decodes.num_steps)
        elif step.prompts and self.pads_anew and self.places:
            columns = int(step.prompts.query_lens.max())
            if (
                self._bytes(len(step.prompts.sequences), capacity_for(columns, 1, columns))
                > self.budget.room
            ):
                self._gather(list(self.places), len(self.places))  # Drops the idle rows.

    def accept(self, sequence: Sequence, count: int) -> None:
        assert self.batch is not None and self.draft is not None
        super().accept(sequence, count)
        for _ in range(count):
            for kv in self.batch.dense.filled_layers():
                kv.advance(1)
            self.batch.skip(self.draft[:, :1])
            self.draft = self.draft[:, 1:]

    def share(self, sequence: Sequence, source: Sequence) -> None:
        self.places[sequence] = self.places[source]
        sequence.seq_len = source.seq_len

    def free(self, sequence: Sequence) -> None:
        self.places.pop(sequence, None)
        sequence.seq_len = 0
        if not self.places:
            self.close()

    def shrink(self, is_idle: bool = False) -> None:
        """Batches are freed with their last rows."""

    def close(self, cache_is_needed: bool = False) -> None:
        self.forward.drop_graph(cache_is_needed)
        if self.pads_anew or self.wave_size:
            self.forward.executor.cache.empty()
        self.places.clear()
        self.batch = self.rows = None
        self.budget.add(-self.budget.held)

    def _arrange(self, sequences: list[Sequence], num_steps: int) -> None:
        """See that one batch has the sequences, with room for so many steps."""
        places = {self.places[sequence] for sequence in sequences}
        batches = {batch for batch, _ in places}
        batch = next(iter(batches))
        size = max(map(len, batches))
        if self.forward.wants_graphs:
            size = max(_graph_size(len(sequences)), min(size, MIN_SHRUNK_ROWS))
            pays = max(x.tokens_left for x in sequences) >= MIN_SHRUNK_STEPS
        else:
            size = len(sequences)
            pays = True
        is_scattered = len(batches) > 1 or len(places) < len(sequences)
        is_full = self.pads_anew and batch.num_columns + num_steps > batch.dense.max_columns
        if is_scattered or is_full or (self.rows_can_leave and pays and size < len(batch)):
            batch = self._gather(sequences, size, num_steps)
        rows = np.array([self.places[sequence][1] for sequence in sequences])
        device = batch.input_ids.device
        self.batch = batch
        self.rows = None if np.array_equal(rows, np.arange(len(batch))) else upload(rows, device)
        if self.rows_can_leave and len(rows) < len(batch):
            batch.idle(upload(np.setdiff1d(np.arange(len(batch)), rows), device))

    def _gather(self, sequences: list[Sequence], size: int, num_steps: int = 0) -> DenseBatch:
        """Move the sequences to a new batch. Spare rows fill it up to `size`, if they fit."""
        self.forward.drop_graph()
        parts: dict[DenseBatch, list[Sequence]] = {}
        for sequence in sequences:
            parts.setdefault(self.places[sequence][0], []).append(sequence)
        last = next(reversed(parts))
        columns = last.num_columns
        limit = last.dense.max_columns
        if self.pads_anew:
            columns = max(x.seq_len for x in sequences)
            limit = min(self._wanted_columns(sequences), self._most_columns(len(sequences)))
            limit = max(limit, columns + num_steps)
            most_rows = self.budget.limit / max(self._bytes(1, capacity_for(limit, 1, limit)), 1)
            size = int(min(size, most_rows))
        rows = {batch: [self.places[x][1] for x in own] for batch, own in parts.items()}
        rows[last] += rows[last][-1:] * (size - len(sequences))
        self.batch = batch = gather(rows, columns, limit)
        self.places.clear()  # Any others have their last token on its way.
        self.place([x for own in parts.values() for x in own], batch)
        self.count()
        return batch

    def _wanted_columns(self, sequences: list[Sequence]) -> int:
        """Give the longest row room to grow, but no more than any row may come to need."""
        longest = max(x.seq_len + x.num_missing for x in sequences)
        most_left = max(x.tokens_left for x in sequences)
        final = int(min(longest + max(most_left, 0), UNREACHABLE_LENGTH))
        return min(capacity_for(longest, _graph_size(len(sequences)), final), final)

    def _fits(self, sequences: list[Sequence]) -> bool:
        return self._wanted_columns(sequences) <= self._most_columns(len(sequences))

    def _most_columns(self, num_rows: int) -> int:
        spare = min(self.budget.limit / num_rows, 1 << 60) - self._bytes(1, 0)
        return capacity_within(int(max(spare, 0) // self.token_bytes))

    def _bytes(self, num_rows: int, num_columns: int) -> int:
        assert self._facts.probed is not None
        return num_rows * self._facts.probed.row_bytes(num_columns)


def _graph_size(num_rows: int) -> int:
    size = next_power_of_two(num_rows)
    return size if size <= 64 else ceil_div(num_rows, size // 4) * (size // 4)
