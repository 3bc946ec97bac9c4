"""A seeded property test of the allocator, through append, fork, crop, free and trim."""

import numpy as np
import pytest
import torch

from hfaccel.cache.block_pool import KVPool
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, BlockLayout
from hfaccel.patches.padded_batch import NO_BLOCK, Sequences

SHAPE = BlockLayout(1, 1, 1, torch.float32, torch.device("cpu"))


class Checked:
    """Sequences beside plain lists of what each row should hold; None marks padding."""

    def __init__(self, single_slabs):
        self.sequences = Sequences(KVPool([SHAPE._replace(single_slab=x) for x in single_slabs]), 2)
        self.rows, self.written = [[], []], 0

    def entries(self, row):
        return [value for value in self.rows[row] if value is not None]

    def append(self, random):
        mask = random.random((len(self.rows), random.integers(1, 90))) < 0.8
        mask[:, -1] = True
        begins = np.array([len(self.entries(row)) for row in range(len(mask))])
        self.sequences.stage(mask)
        self.sequences.reserve(np.arange(len(mask)), begins, begins + mask.sum(1))
        self.sequences.advance(mask.shape[1])
        blocks = [block for slab in self.sequences.pool.parts[0].tensors for block in slab]
        for row, entry in enumerate(begins):
            for real in mask[row]:
                self.written += 1
                self.rows[row].append(self.written if real else None)
                if real:
                    block = blocks[self.sequences.tables[row, entry // BLOCK_SIZE]]
                    block.numpy()[0, 0, 0, entry % BLOCK_SIZE] = self.written
                    entry += 1

    def fork_or_free(self, random):
        chosen = random.integers(len(self.rows), size=random.integers(1, 6))
        self.sequences.select(chosen)
        self.rows = [list(self.rows[row]) for row in chosen]

    def crop(self, random):
        columns = int(random.integers(self.sequences.columns + 1))
        self.sequences.truncate(columns)
        self.rows = [row[:columns] for row in self.rows]

    def trim(self, random):
        pool = self.sequences.pool
        pool.trim()
        ref_counts = pool.allocator.ref_counts
        for part in pool.parts:
            assert len(part.addresses) == len(ref_counts)
            stored = sum(slab.untyped_storage().nbytes() for slab in part.tensors)
            assert stored == len(ref_counts) * SHAPE.nbytes
        if len(ref_counts):
            # Nothing more could go: only a whole slab can, unless the pool is one tensor.
            least = max(1 if x.shape.single_slab else len(x.tensors[-1]) for x in pool.parts)
            assert ref_counts[-least:].any()

    def check(self):
        tables, pool = self.sequences.tables, self.sequences.pool
        uses = np.bincount(tables[tables != NO_BLOCK], minlength=pool.allocator.capacity)
        assert pool.allocator.ref_counts.tolist() == uses.tolist()
        assert sorted(pool.allocator._free) == np.flatnonzero(uses == 0).tolist()
        for row, table in enumerate(tables):
            entry = np.arange(len(self.entries(row)))
            assert (table != NO_BLOCK).sum() == -(-len(entry) // BLOCK_SIZE)
            if len(entry):
                held = pool.parts[0].read(
                    0, torch.tensor(table[entry // BLOCK_SIZE]), torch.tensor(entry % BLOCK_SIZE)
                )
                assert held[0, :, 0, 0].tolist() == self.entries(row)


@pytest.mark.parametrize("single_slabs", [[False], [True], [True, False]], ids=str)
@pytest.mark.parametrize("seed", range(5))
def test_no_block_leaks_or_is_used_twice(seed, single_slabs):
    random, model = np.random.default_rng(seed), Checked(single_slabs)
    for _ in range(120):
        changes = [model.append, model.append, model.fork_or_free, model.crop, model.trim]
        random.choice(changes)(random)
        model.check()
    model.append(random)
    model.sequences.retire(np.arange(len(model.rows)))
    allocator = model.sequences.pool.allocator
    assert allocator.available == allocator.capacity > 0
