"""The link between transformers' padded batch and the engine's sequences.

transformers counts *columns*, padding included. A row's sequence has only its real tokens.
"""

import numpy as np

from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.spec import CacheGroup, StateGroup
from hfaccel.engine.sequence import Sequence


class PaddedBatch:
    """A sequence per row. Tokens count only once `append` has given them their columns."""

    def __init__(
        self, groups: tuple[CacheGroup, ...], state_groups: tuple[StateGroup, ...], num_rows: int
    ) -> None:
        self.kv_cache = KVCache(groups, state_groups)
        self.adopt([Sequence() for _ in range(num_rows)])
        self.num_columns = 0
        self._mask = np.zeros((num_rows, 0), bool)  # Any later columns have no padding.

    def __len__(self) -> int:
        return len(self.sequences)

    def adopt(self, sequences: list[Sequence]) -> None:
        """Take sequences that have no KV in place of its own."""
        for sequence in sequences:
            sequence.block_tables = self.kv_cache.new_block_tables()
            sequence.states = self.kv_cache.new_state_tables()
        self.sequences = sequences

    @property
    def mask(self) -> np.ndarray:
        """[rows, columns] True where there is a token."""
        mask = np.ones((len(self), self.num_columns), bool)
        known = self._mask[:, : self.num_columns]
        mask[:, : known.shape[1]] = known
        return mask

    def tokens_before(self, column: int) -> np.ndarray:
        """Count each row's tokens before this column."""
        known = self._mask[:, :column]
        return np.count_nonzero(known, 1) + column - known.shape[1]

    def append(self, mask: np.ndarray) -> None:
        """Add the columns, [rows, new columns], whose tokens the sequences now have."""
        if not mask.all():
            self._mask = np.hstack([self.mask, mask])
        self.num_columns += mask.shape[1]

    def truncate(self, num_columns: int) -> None:
        self.num_columns = num_columns
        self._mask = self._mask[:, :num_columns]
        counts = self.tokens_before(num_columns).tolist()
        for sequence, count in zip(self.sequences, counts, strict=True):
            sequence.truncate(count)

    def roll_back(self) -> None:
        """Drop the tokens and blocks of any forward pass that was not completed."""
        self.truncate(self.num_columns)

    def select(self, rows: np.ndarray) -> None:
        """Become these rows. One that is named twice is forked, and the copies share its blocks."""
        unclaimed = dict(enumerate(self.sequences))
        chosen = []
        for row in rows.tolist():
            chosen.append(unclaimed.pop(row, None) or self.sequences[row].fork())
        self.sequences = chosen
        self._mask = self._mask[rows]
        for sequence in unclaimed.values():
            sequence.drop_kv()

    def mark_gaps(self, mask: np.ndarray) -> None:
        """Tell the sequences of holes in the whole `mask`, which stock's sliding window counts."""
        for row, gaps in gaps_in(mask).items():
            self.sequences[row].gaps = gaps


def gaps_in(mask: np.ndarray) -> dict[int, tuple[tuple[int, int], ...]]:
    """Return `Sequence.gaps` for each row that has holes."""
    found = {}
    for row in np.flatnonzero((mask[:, :-1] > mask[:, 1:]).any(1)).tolist():
        sizes = np.diff(np.flatnonzero(mask[row])) - 1
        (before,) = sizes.nonzero()
        found[row] = tuple(zip((before + 1).tolist(), sizes[before].tolist(), strict=True))
    return found
