"""Reference counts for numbered blocks."""

import numpy as np


class BlockAllocator:
    def __init__(self) -> None:
        self.ref_counts = np.zeros(0, np.int64)  # Per block; 0 means free.
        self._free: list[int] = []

    @property
    def capacity(self) -> int:
        return len(self.ref_counts)

    @property
    def available(self) -> int:
        return len(self._free)

    def grow(self, count: int) -> None:
        """Here and in `shrink`, an interrupt never leaves a free block that does not exist."""
        self.ref_counts = np.pad(self.ref_counts, (0, count))
        self._free[:0] = reversed(range(self.capacity - count, self.capacity))

    def shrink(self, capacity: int) -> None:
        """The blocks beyond it are free."""
        self._free = [block for block in self._free if block < capacity]
        self.ref_counts = self.ref_counts[:capacity]

    def allocate(self) -> int:
        block = self._free.pop()
        self.ref_counts[block] = 1
        return block

    def hold(self, blocks: np.ndarray) -> None:
        """A block may be named several times, here and in `release`."""
        np.add.at(self.ref_counts, blocks, 1)

    def release(self, blocks: np.ndarray) -> None:
        np.subtract.at(self.ref_counts, blocks, 1)
        self._free += set(blocks[self.ref_counts[blocks] == 0].tolist())
