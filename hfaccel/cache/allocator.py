"""Reference counts for numbered blocks."""

import numpy as np


class BlockAllocator:
    def __init__(self) -> None:
        self.holders = np.zeros(0, np.int64)  # Per block; 0 means free.
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        return len(self.holders)

    @property
    def available(self) -> int:
        return len(self._free)

    def grow(self, count: int) -> None:
        """Here and in `shrink`, an interrupt never leaves a free block that does not exist."""
        self.holders = np.pad(self.holders, (0, count))
        self._free[:0] = reversed(range(self.capacity - count, self.capacity))

    def shrink(self, capacity: int) -> None:
        """The blocks beyond it are free."""
        self._free = [block for block in self._free if block < capacity]
        self.holders = self.holders[:capacity]

    def allocate(self) -> int:
        block = self._free.pop()
        self.holders[block] = 1
        return block

    def hold(self, blocks: np.ndarray) -> None:
        """A block may be named several times, here and in `release`."""
        np.add.at(self.holders, blocks, 1)

    def release(self, blocks: np.ndarray) -> None:
        np.subtract.at(self.holders, blocks, 1)
        self._free += set(blocks[self.holders[blocks] == 0].tolist())
