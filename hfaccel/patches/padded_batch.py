"""Which blocks each row of a batch holds.

transformers counts *columns*, padding included. A row's *entries* are its real tokens
alone, and only they are stored.
"""

import numpy as np

from hfaccel.cache.block_pool import KVPool
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE

NO_BLOCK = -1


class Sequences:
    def __init__(self, pool: KVPool, rows: int) -> None:
        self.pool = pool
        self.columns = 0
        self.tables = np.full((rows, 0), NO_BLOCK)  # [rows, pages]
        self._counts = np.zeros((rows, 1), np.int64)  # Entries before each column.
        self.labels = np.zeros((rows, 0), np.int64)  # Per column; kept only for a prefix tree.

    def __len__(self) -> int:
        return len(self.tables)

    @property
    def mask(self) -> np.ndarray:
        """[rows, columns] True where there is an entry."""
        return self._counts[:, 1 : self.columns + 1] > self._counts[:, : self.columns]

    def entries_before(self, rows: np.ndarray | slice, columns: np.ndarray | int) -> np.ndarray:
        return self._counts[rows, np.maximum(columns, 0)]

    def stage(self, mask: np.ndarray) -> None:
        """Describe the next columns. They count once they are computed and `advance` is called."""
        begin, end = self.columns, self.columns + mask.shape[1]
        self._counts = _widened(self._counts, end + 1, 0)
        self._counts[:, begin + 1 : end + 1] = self._counts[:, begin, None] + mask.cumsum(1)

    def advance(self, columns: int) -> None:
        self.columns += columns

    def label(self, rows: np.ndarray | slice, first_column: int, labels: np.ndarray) -> None:
        end = first_column + labels.shape[1]
        self.labels = _widened(self.labels, end, 0)
        self.labels[rows, first_column:end] = labels

    def share(self, row: int, blocks: np.ndarray) -> None:
        """Begin an empty row with blocks that are already filled."""
        self.tables = _widened(self.tables, len(blocks), NO_BLOCK)
        self.tables[row, : len(blocks)] = blocks
        self.pool.allocator.hold(blocks)

    def reserve(self, rows: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> None:
        """Make each row's entries [begin, end) writable, copying a block that is shared."""
        tables = self.tables = _widened(
            self.tables, (int(ends.max()) - 1) // BLOCK_SIZE + 1, NO_BLOCK
        )
        allocator = self.pool.allocator
        missing, shared = [], []
        for row, begin, end in zip(rows.tolist(), begins.tolist(), ends.tolist(), strict=True):
            for page in range(begin // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1):
                if (block := tables.item(row, page)) == NO_BLOCK:
                    missing.append((row, page))
                elif allocator.ref_counts.item(block) > 1:
                    shared.append((row, page, block, begin % BLOCK_SIZE))

        self.pool.make_available(len(missing) + len(shared))
        for place in missing:
            tables[place] = allocator.allocate()
        for row, page, block, entries in shared:
            if allocator.ref_counts.item(block) > 1:  # The last holder keeps the original.
                tables[row, page] = copy = allocator.allocate()
                allocator.ref_counts[block] -= 1
                self.pool.copy(block, copy, entries)

    def select(self, rows: np.ndarray) -> None:
        """Become these rows. One named twice is forked: the copies share its blocks."""
        if rows.tolist() == list(range(len(self))):
            return
        old, self.tables, self._counts = self.tables, self.tables[rows], self._counts[rows]
        self.labels = self.labels[rows]
        self.pool.allocator.hold(self.tables[self.tables != NO_BLOCK])
        self.pool.allocator.release(old[old != NO_BLOCK])

    def truncate(self, columns: int) -> None:
        self.columns = columns
        self._release(self._page_starts() >= self._counts[:, columns, None])

    def forget(self, entries: np.ndarray) -> None:
        """Give up the blocks that lie wholly before each row's given entry."""
        self._release(self._page_starts() + BLOCK_SIZE <= entries[:, None])

    def retire(self, rows: np.ndarray) -> None:
        """Give up all the blocks of rows that will not be read again."""
        self._release(np.isin(np.arange(len(self)), rows)[:, None])

    def _page_starts(self) -> np.ndarray:
        return np.arange(self.tables.shape[1]) * BLOCK_SIZE

    def _release(self, where: np.ndarray) -> None:
        where = where & (self.tables != NO_BLOCK)
        self.pool.allocator.release(self.tables[where])
        self.tables[where] = NO_BLOCK


def _widened(array: np.ndarray, width: int, fill: int) -> np.ndarray:
    missing = width - array.shape[1]
    if missing <= 0:
        return array
    return np.pad(array, ((0, 0), (0, missing + width // 4)), constant_values=fill)
