"""The state of one row of a batch."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace

import numpy as np

from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.prefix_tree import LABEL_BYTES
from hfaccel.cache.recurrent_state import StateTable
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import ceil_div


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


def copy_sequences(sequences: list[Sequence], kv_cache: KVCache) -> list[Sequence]:
    """Return copies in another cache of the same groups. Blocks that are shared stay so."""
    copies = [
        replace(x, block_tables=kv_cache.new_block_tables(), states=kv_cache.new_state_tables())
        for x in sequences
    ]
    pairs = [(old, new) for old, new in zip(sequences, copies, strict=True) if old.seq_len]
    if not pairs:
        return copies
    for group, pool in enumerate(kv_cache.pools):
        source = pairs[0][0].block_tables[group].pool
        pool.fit(max(old.seq_len for old, _ in pairs))
        size = min(pool.block_size, source.block_size)
        held = [x.block_tables[group].blocks[: ceil_div(x.seq_len, BLOCK_SIZE)] for x, _ in pairs]
        distinct = {block for blocks in held for block in blocks} - {NO_BLOCK}
        targets = dict(zip(distinct, pool.allocate(len(distinct)), strict=True))
        for block, target in targets.items():
            pool.view(target, size).copy_(source.view(block, size))
        for (_, new), blocks in zip(pairs, held, strict=True):
            new.block_tables[group].share([targets.get(block, NO_BLOCK) for block in blocks])
        pool.free(list(targets.values()))  # Now the tables hold them.
    for group, state_pool in enumerate(kv_cache.state_pools):
        for (old, new), target in zip(pairs, state_pool.allocate(len(pairs)), strict=True):
            table = old.states[group]
            state_pool.whole(target).copy_(table.pool.whole(table.block_at(old.seq_len)))
            new.states[group].blocks = {old.seq_len: target}
    return copies
