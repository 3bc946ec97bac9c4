"""The KV cache of one batch: a block pool for each cache group."""

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.spec import CacheGroup


class KVCache:
    def __init__(self, groups: tuple[CacheGroup, ...]) -> None:
        self.groups = groups
        self.pools = [BlockPool(group) for group in groups]
        # By group index, the sliding windows behind which the cache's owner wants nothing kept.
        self.eviction_windows: dict[int, int] = {}

    def new_block_tables(self) -> list[BlockTable]:
        return [BlockTable(pool) for pool in self.pools]

    def shrink(self) -> None:
        for pool in self.pools:
            pool.shrink()

    def close(self) -> None:
        for pool in self.pools:
            pool.close()
