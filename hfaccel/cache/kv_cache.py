"""The cache of one batch: a pool for each cache group, and for each group of recurrent layers."""

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.recurrent_state import StatePool, StateTable
from hfaccel.cache.spec import CacheGroup, StateGroup


class KVCache:
    def __init__(
        self, groups: tuple[CacheGroup, ...], state_groups: tuple[StateGroup, ...] = ()
    ) -> None:
        self.groups, self.state_groups = groups, state_groups
        self.pools = [BlockPool(group) for group in groups]
        self.state_pools = [StatePool(group) for group in state_groups]
        # By group index, the sliding windows behind which the cache's owner wants nothing kept.
        self.eviction_windows: dict[int, int] = {}

    def new_block_tables(self) -> list[BlockTable]:
        return [BlockTable(pool) for pool in self.pools]

    def new_state_tables(self) -> list[StateTable]:
        return [StateTable(pool) for pool in self.state_pools]

    def shrink(self) -> None:
        for pool in (*self.pools, *self.state_pools):
            pool.shrink()

    def close(self) -> None:
        for pool in (*self.pools, *self.state_pools):
            pool.close()
