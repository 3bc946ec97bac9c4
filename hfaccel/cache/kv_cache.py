"""The cache of one batch: a pool for each cache group, and for each group of recurrent layers."""

import math

import numpy as np

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.budget import Budget
from hfaccel.cache.recurrent_state import StatePool, StateTable
from hfaccel.cache.slab_pool import SlabPool
from hfaccel.cache.spec import CacheGroup, StateGroup


class KVCache:
    def __init__(
        self,
        groups: tuple[CacheGroup, ...],
        state_groups: tuple[StateGroup, ...] = (),
        max_bytes: float = math.inf,
    ) -> None:
        self.groups = groups
        self.state_groups = state_groups
        self.budget = Budget(max_bytes)
        self.pools = [BlockPool(group, self.budget) for group in groups]
        self.state_pools = [StatePool(group, self.budget) for group in state_groups]
        self.all_pools: list[SlabPool] = [*self.pools, *self.state_pools]
        # By group index, the sliding windows behind which the cache's owner wants nothing kept.
        self.eviction_windows: dict[int, int] = {}

    def new_block_tables(self) -> list[BlockTable]:
        return [BlockTable(pool) for pool in self.pools]

    def new_state_tables(self) -> list[StateTable]:
        return [StateTable(pool) for pool in self.state_pools]

    def has_room(self, counts: np.ndarray) -> bool:
        """Whether the budget allows so many more blocks in each of `all_pools`."""
        return self._bytes_of(self._missing(counts)) <= self.budget.room

    def make_room(self, counts: np.ndarray) -> None:
        """Grow the pools together, so that none takes spare blocks that another needs."""
        missing = self._missing(counts)
        spare_bytes = (self.budget.room - self._bytes_of(missing)) / (2 * len(missing))
        for pool, count in zip(self.all_pools, missing, strict=True):
            if count:
                pool.grow(count, max(spare_bytes, 0))

    def shrink(self) -> None:
        for pool in self.all_pools:
            pool.shrink()

    def close(self) -> None:
        for pool in self.all_pools:
            pool.close()

    def _missing(self, counts: np.ndarray) -> list[int]:
        pairs = zip(self.all_pools, counts.tolist(), strict=True)
        return [max(pool.num_used + count - pool.capacity, 0) for pool, count in pairs]

    def _bytes_of(self, counts: list[int]) -> int:
        return sum(x.block_bytes * count for x, count in zip(self.all_pools, counts, strict=True))
