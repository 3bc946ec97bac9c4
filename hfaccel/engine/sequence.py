"""The state of one row of a batch."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

import numpy as np

from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.prefix_tree import LABEL_BYTES
from hfaccel.cache.recurrent_state import StateTable
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE


class Status(enum.Enum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()  # It is still run, on the pad token, because something may be watching.
    LEFT = enum.auto()  # It has finished, runs no more and holds no blocks.


@dataclass(eq=False)
class Sequence:
    """One row's tokens, without padding. Nothing here assumes that rows advance together."""

    block_tables: list[BlockTable]  # One per cache group.
    states: list[StateTable] = field(default_factory=list)  # One per group of recurrent layers.
    seq_len: int = 0  # The tokens whose keys and values are in the cache.
    next_position: int = 0  # The position id of the next token.
    status: Status = Status.RUNNING
    # Each (token, size): before that token, a sliding window counts `size` tokens that are absent.
    gaps: tuple[tuple[int, int], ...] = ()
    rollback_len: int | None = None  # Set if it may be truncated, as far back as this length.
    labels: bytes = b""  # For the prefix cache; see `prefix_tree`.
    num_stored: int = 0  # The tokens that the prefix cache has been offered.

    def fork(self) -> Sequence:
        """Return a copy that shares this sequence's blocks."""
        copy = Sequence(**vars(self))
        copy.block_tables = [table.fork() for table in self.block_tables]
        copy.states = [table.fork(self.seq_len) for table in self.states]
        return copy

    def copy_to(self, kv_cache: KVCache) -> Sequence:
        """Return a copy in another cache of the same groups."""
        copy = Sequence(**vars(self))
        copy.block_tables, copy.states = kv_cache.new_block_tables(), kv_cache.new_state_tables()
        for source, target in zip(self.block_tables, copy.block_tables, strict=True):
            target.pool.fit(self.seq_len)
            for start, block in zip(
                range(0, self.seq_len, BLOCK_SIZE), source.blocks, strict=False
            ):
                target.blocks += [NO_BLOCK] if block == NO_BLOCK else target.pool.allocate(1)
                if block != NO_BLOCK:
                    count = min(self.seq_len - start, BLOCK_SIZE)
                    target.pool.view(target.blocks[-1], count).copy_(source.pool.view(block, count))
        for old, new in zip(self.states, copy.states, strict=True) if self.seq_len else ():
            (block,) = new.pool.allocate(1)
            new.pool.whole(block).copy_(old.pool.whole(old.block_at(self.seq_len)))
            new.blocks = {self.seq_len: block}
        return copy

    def truncate(self, seq_len: int) -> None:
        """Keep at most `seq_len` tokens, and free any blocks that were reserved beyond them.

        Recurrent state can go back only to 0, or to where the latest passes began.
        """
        self.seq_len = seq_len = min(self.seq_len, seq_len)
        self.num_stored = min(self.num_stored, seq_len)
        self.labels = self.labels[: seq_len * LABEL_BYTES]
        if self.gaps:
            self.gaps = tuple(gap for gap in self.gaps if gap[0] < seq_len)
        for table in self.block_tables:
            table.truncate(seq_len)
        for state in self.states:
            state.keep_only(seq_len)

    def window_starts(self, tokens: np.ndarray, window: int) -> np.ndarray:
        """Return the first token that each of `tokens` sees through a sliding window."""
        if not self.gaps:
            return np.maximum(tokens + 1 - window, 0)
        strides = np.ones(max(int(tokens.max()), self.gaps[-1][0]) + 1, np.int64)
        after_gap, sizes = np.array(self.gaps).T
        strides[after_gap] += sizes
        distances = strides.cumsum()
        return distances.searchsorted(distances[tokens] + 1 - window)
