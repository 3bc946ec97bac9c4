"""Which blocks of a pool hold a sequence's tokens."""

from __future__ import annotations

from collections.abc import Sequence

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import ceil_div


class BlockTable:
    """One sequence's blocks in one cache group. Token i is in `blocks[i // BLOCK_SIZE]`."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.blocks: list[int] = []  # `NO_BLOCK` for those that a sliding window has left behind.

    def share(self, blocks: list[int]) -> None:
        """Begin an empty table with blocks that are already filled."""
        self.pool.share(blocks)
        self.blocks = list(blocks)

    def fork(self) -> BlockTable:
        copy = BlockTable(self.pool)
        copy.share(self.blocks)
        return copy

    def truncate(self, seq_len: int) -> None:
        """Free the blocks after the first `seq_len` tokens."""
        count = ceil_div(seq_len, BLOCK_SIZE)
        if dropped := self.blocks[count:]:
            del self.blocks[count:]
            self.pool.free(dropped)

    def has_blocks_before(self, token: int) -> bool:
        count = min(token // BLOCK_SIZE, len(self.blocks))
        return count > 0 and self.blocks[count - 1] != NO_BLOCK

    def free_before(self, token: int) -> None:
        """Free the blocks that lie wholly before this token."""
        dropped = self.blocks[: token // BLOCK_SIZE]
        self.blocks[: len(dropped)] = [NO_BLOCK] * len(dropped)
        self.pool.free(dropped)


def allocate_slots(
    tables: Sequence[BlockTable], begins: Sequence[int], ends: Sequence[int]
) -> None:
    """Make each table's tokens [begin, end) writable. The tables are of one pool.

    A shared block is copied on write; its last holder keeps the original.
    """
    pool = tables[0].pool
    pool.fit(max(ends))
    if not (wanted := missing_blocks(tables, begins, ends)):
        return
    for (blocks, index, num_filled), new in zip(wanted, pool.allocate(len(wanted)), strict=True):
        blocks += [NO_BLOCK] * (index + 1 - len(blocks))
        shared = blocks[index]
        if shared != NO_BLOCK and num_filled > 0:
            pool.view(new, num_filled).copy_(pool.view(shared, num_filled))
        blocks[index] = new
        pool.free([shared])


def missing_blocks(
    tables: Sequence[BlockTable], begins: Sequence[int], ends: Sequence[int]
) -> list[tuple[list[int], int, int]]:
    """List the places that need a new block: a table's blocks, an index, the tokens to copy."""
    ref_counts = tables[0].pool.ref_counts.data
    wanted = []
    num_leaving = dict[int, int]()
    for table, begin, end in zip(tables, begins, ends, strict=True):
        if begin == end:
            continue
        blocks = table.blocks
        first = begin // BLOCK_SIZE
        last = (end - 1) // BLOCK_SIZE
        block = blocks[last] if first == last < len(blocks) else NO_BLOCK
        if block != NO_BLOCK and ref_counts[block] == 1:
            continue  # Nearly every row of a decode step.
        for index in range(first, last + 1):
            if index < len(blocks) and (block := blocks[index]) != NO_BLOCK:
                if ref_counts[block] - num_leaving.get(block, 0) == 1:
                    continue
                num_leaving[block] = num_leaving.get(block, 0) + 1
            wanted.append((blocks, index, begin - index * BLOCK_SIZE))
    return wanted
