"""Recurrent layers' state: a pool of state blocks, and which of them a sequence has.

A pass reads one block and writes another. So a pass that ran ahead can be dropped, and forks share
a block, with no copy. Consecutive decode steps alternate between two blocks.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.budget import Budget
from hfaccel.cache.slab_pool import NO_BLOCK, SlabPool
from hfaccel.cache.spec import StateGroup
from hfaccel.kernels.runtime import upload


class StatePool(SlabPool):
    def __init__(self, group: StateGroup, budget: Budget | None = None) -> None:
        self.group = group
        self.layout = (layout := group.layout)
        shape = layout.block_shape()
        single_slab = group.spec.single_slab
        super().__init__(shape, torch.float32, layout.device, single_slab, budget)

    def read(self, layer: int, blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        """Gather conv states and recurrent states. `NO_BLOCK` gives zeros."""
        zeros = torch.zeros(1, self.layout.block_shape()[1], device=self.layout.device).float()
        places = np.append(self._memory.places, -1)[blocks]
        joined = torch.cat([*(slab[:, layer] for slab in self.slabs), zeros])
        return self.layout.split(joined[upload(places, self.layout.device)])

    def write(self, layer: int, conv: Tensor, recurrent: Tensor) -> None:
        """Fill one layer of every block, in a pool that has grown only once."""
        (slab,) = self.slabs
        for stored, given in zip(self.layout.split(slab[:, layer]), (conv, recurrent), strict=True):
            stored.copy_(given)


class StateTable:
    """One sequence's blocks in one state group."""

    def __init__(self, pool: StatePool) -> None:
        self.pool = pool
        # By sequence length, the block that has the state after so many tokens, or is going to.
        self.blocks: dict[int, int] = {}
        self.ahead: list[int] = []  # For passes with drafts, whose lengths only the device knows.

    def block_at(self, seq_len: int) -> int:
        return self.blocks[seq_len] if seq_len else NO_BLOCK

    def newest(self, seq_len: int) -> int:
        return self.ahead[-1] if self.ahead else self.block_at(seq_len)

    def arrive(self, seq_len: int) -> None:
        """Learn the length after the oldest pass that is `ahead`."""
        self.blocks[seq_len] = self.ahead.pop(0)
        self.keep_only(seq_len)

    def drop_ahead(self) -> None:
        while self.ahead:
            self.pool.free([self.ahead.pop()])

    def fork(self, seq_len: int) -> StateTable:
        copy = StateTable(self.pool)
        if seq_len:
            self.pool.share([self.blocks[seq_len]])
            copy.blocks = {seq_len: self.blocks[seq_len]}
        return copy

    def keep_only(self, seq_len: int) -> None:
        """Free every block but the one for this length."""
        kept = self.block_at(seq_len)
        held = set(self.blocks.values())
        self.blocks = {seq_len: kept} if seq_len else {}
        self.pool.free(list(held - {kept}))


def allocate_states(
    tables: Sequence[StateTable], begins: Sequence[int], query_lens: Sequence[int], num_steps: int
) -> None:
    """Give each table blocks to write in its next passes. The tables are of one pool."""
    pool = tables[0].pool
    currents = [table.block_at(begin) for table, begin in zip(tables, begins, strict=True)]
    # The second step writes over the first one's source, unless that is another's too.
    needs_second = [
        num_steps > 1 and (block == NO_BLOCK or pool.ref_counts.item(block) > 1)
        for block in currents
    ]
    spares = pool.allocate(len(tables) + sum(needs_second))
    for table, begin, query_len, current, needs_two in zip(
        tables, begins, query_lens, currents, needs_second, strict=True
    ):
        pair = (spares.pop(), spares.pop() if needs_two else current)
        table.blocks |= {begin + (x + 1) * query_len: pair[x % 2] for x in range(num_steps)}
