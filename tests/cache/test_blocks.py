"""A seeded property test of pools and block tables: append, fork, truncate, evict and shrink."""

import numpy as np
import pytest
import torch

from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable, allocate_slots
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.cache.spec import CacheGroup, CacheSpec, Grouper
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE

SPEC = CacheSpec(1, 1, torch.float32, torch.device("cpu"))


class Checked:
    """Block tables beside plain lists of what each should hold; None marks an evicted token."""

    def __init__(self, single_slab, longest_append):
        self.pool = BlockPool(CacheGroup(SPEC._replace(single_slab=single_slab), (0,)))
        self.tables, self.rows = [BlockTable(self.pool) for _ in range(2)], [[], []]
        self.longest_append, self.written = longest_append, 0

    def append(self, random):
        begins = [len(row) for row in self.rows]
        ends = [begin + int(random.integers(self.longest_append + 1)) for begin in begins]
        allocate_slots(self.tables, begins, ends)
        for table, row, end in zip(self.tables, self.rows, ends, strict=True):
            for token in range(len(row), end):
                self.written += 1
                row.append(self.written)
                block = self.pool.view(table.blocks[token // BLOCK_SIZE], token % BLOCK_SIZE + 1)
                block[0, 0, 0, -1] = self.written

    def fork_or_free(self, random):
        chosen = random.integers(len(self.rows), size=random.integers(1, 6))
        old, self.tables = self.tables, [self.tables[row].fork() for row in chosen]
        self.rows = [list(self.rows[row]) for row in chosen]
        for table in old:
            table.truncate(0)

    def truncate(self, random):
        for table, row in zip(self.tables, self.rows, strict=True):
            del row[random.integers(len(row) + 1) :]
            table.truncate(len(row))

    def evict(self, random):
        for table, row in zip(self.tables, self.rows, strict=True):
            first = int(random.integers(len(row) + 1))
            table.free_before(first)
            row[:first] = [None] * first

    def shrink(self, random):
        self.pool.shrink()
        stored = sum(slab.untyped_storage().nbytes() for slab in self.pool.slabs)
        assert stored == self.pool.num_used * self.pool.block_size * 2 * 4

    def check(self):
        pool = self.pool
        used = [block for table in self.tables for block in table.blocks if block != NO_BLOCK]
        uses = np.bincount(np.array(used, int), minlength=len(pool.ref_counts))
        assert pool.ref_counts.tolist() == uses.tolist()
        assert all(pool.addresses[block] == pool.view(block, 1).data_ptr() for block in used)
        for table, row in zip(self.tables, self.rows, strict=True):
            assert len(table.blocks) == -(-len(row) // BLOCK_SIZE)
            if tokens := [token for token, value in enumerate(row) if value is not None]:
                blocks, offsets = np.divmod(tokens, BLOCK_SIZE)
                held = pool.read(0, pool.locate(np.array(table.blocks)[blocks], offsets))
                assert held[0, :, 0, 0].tolist() == [row[token] for token in tokens]


@pytest.mark.parametrize("single_slab", [False, True])
@pytest.mark.parametrize("longest_append", [5, 90])
@pytest.mark.parametrize("seed", range(5))
def test_no_block_leaks_or_is_used_twice(seed, longest_append, single_slab):
    random, model = np.random.default_rng(seed), Checked(single_slab, longest_append)
    changes = [model.append] * 3 + [model.fork_or_free, model.truncate, model.evict, model.shrink]
    for _ in range(120):
        random.choice(changes)(random)
        model.check()
    model.append(random)
    for table in model.tables:
        table.truncate(0)
    assert model.pool.capacity > model.pool.num_used == 0


def test_blocks_grow_with_the_longest_sequence():
    pool, sizes = BlockPool(CacheGroup(SPEC, (0,))), []
    for seq_len in (2, 4, 5, 20, 50, 1000):
        pool.fit(seq_len)
        sizes.append(pool.block_size)
    assert sizes == [4, 4, 8, 32, 64, 64]


def test_layers_with_equal_specs_share_a_group():
    grouper, sliding, wide = (
        Grouper(),
        SPEC._replace(sliding_window=8),
        SPEC._replace(head_dim=2),
    )
    places = [grouper.add(*pair) for pair in enumerate([sliding, SPEC, sliding, wide, SPEC])]
    assert places == [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1)]
    assert [layers for _, layers in grouper.groups()] == [(0, 2), (1, 4), (3,)]
