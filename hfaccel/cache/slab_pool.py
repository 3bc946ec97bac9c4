"""Reference-counted blocks of one shape, in memory that is borrowed from torch in slabs.

Ctrl-C may come at any line. So the memory is replaced in one assignment, and a block's count rises
before a table names it and falls afterwards: an interrupt can leak a block, but never free one that
is in use.
"""

import bisect
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.budget import Budget
from hfaccel.kernels.runtime import upload

NO_BLOCK = -1


class _Memory(NamedTuple):
    """Where the blocks are. A block keeps its number when it moves."""

    slabs: list[Tensor]  # Each [blocks, *block_shape].
    slab_starts: list[int]  # The slabs' places are numbered through them all. Ends in the total.
    places: np.ndarray  # Per block; -1 if its memory was given back.
    addresses: np.ndarray  # Per block.
    block_shape: tuple[int, ...]


class SlabPool:
    def __init__(
        self,
        block_shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        single_slab: bool,
        budget: Budget | None = None,
    ) -> None:
        """See `CacheSpec` for `single_slab`."""
        self._dtype = dtype
        self._device = device
        self._single_slab = single_slab
        self.budget = budget or Budget()
        self._num_bytes = 0
        self.ref_counts = np.zeros(0, np.int64)  # Per block; 0 means free.
        self._set_memory([], np.zeros(0, np.int64), block_shape)

    @property
    def slabs(self) -> list[Tensor]:
        return self._memory.slabs

    @property
    def addresses(self) -> np.ndarray:
        """Per block. `NO_BLOCK` gives some valid address, whose contents no query sees."""
        return self._memory.addresses

    @property
    def storage(self) -> Tensor | None:
        """The one tensor with every block, if the pool is kept so."""
        return self.slabs[0] if self._single_slab else None

    @property
    def capacity(self) -> int:
        return self._memory.slab_starts[-1]

    @property
    def num_used(self) -> int:
        return int(np.count_nonzero(self.ref_counts))

    @property
    def block_bytes(self) -> int:
        return math.prod(self._memory.block_shape) * self._dtype.itemsize

    def grow(self, count: int, spare_bytes: float) -> None:
        """Add `count` blocks, and some more within `spare_bytes`, so that slabs stay few."""
        self.budget.check(count * self.block_bytes)
        self._grow(
            int(min(max(count, self.capacity // 32), count + spare_bytes / self.block_bytes))
        )

    def allocate(self, count: int) -> list[int]:
        """Take free blocks, growing the pool if there are too few."""
        free = self._free_blocks()
        if (missing := count - len(free)) > 0:
            self.grow(missing, (self.budget.room - missing * self.block_bytes) / 4)
            free = self._free_blocks()
        blocks = free[:count].tolist()
        self.share(blocks)
        return blocks

    def whole(self, block: int) -> Tensor:
        """Return one block's memory."""
        slab, index = self._find(block)
        return slab[index]

    def share(self, blocks: list[int]) -> None:
        """Add a reference to each of these blocks."""
        self._count(blocks, 1)

    def free(self, blocks: list[int]) -> None:
        """Drop a reference to each of these blocks."""
        self._count(blocks, -1)

    def shrink(self) -> None:
        """Give back the memory of free blocks, if there is room to move their neighbours."""
        old_slabs, starts, places, _, block_shape = self._memory
        is_used = np.zeros(self.capacity, bool)
        is_used[places[self.ref_counts[: len(places)] > 0]] = True
        parts = [
            (slab, start, np.flatnonzero(is_used[start : start + len(slab)]))
            for slab, start in zip(old_slabs, starts, strict=False)
        ]
        slabs = []
        new_places = np.full(self.capacity + 1, -1)
        count = 0
        for slab, start, used in parts:
            if not len(used):
                continue
            if len(used) < len(slab):
                try:
                    with torch.inference_mode(False):
                        slab = slab[upload(used, slab.device)]
                except torch.OutOfMemoryError:  # It would hide the error that may have led here.
                    return
            slabs.append(slab)
            new_places[start + used] = count + np.arange(len(used))
            count += len(used)
        self._set_memory(slabs, new_places[places], block_shape)

    def close(self) -> None:
        """Give all the memory back now, though a traceback may still refer to the pool."""
        self.slabs.clear()

    def _find(self, block: int) -> tuple[Tensor, int]:
        """Return a block's slab, and its index there."""
        slabs, starts, places, _, _ = self._memory
        place = places.item(block)
        number = bisect.bisect(starts, place) - 1
        return slabs[number], place - starts[number]

    def _count(self, blocks: list[int], change: int) -> None:
        ref_counts = self.ref_counts.data  # Far faster than numpy's indexing, an item at a time.
        for block in blocks:
            if block != NO_BLOCK:
                ref_counts[block] += change

    def _free_blocks(self) -> np.ndarray:
        places = self._memory.places
        return ((self.ref_counts[: len(places)] == 0) & (places >= 0)).nonzero()[0]

    def _grow(self, count: int) -> None:
        capacity = self.capacity
        block_shape = self._memory.block_shape
        if self._single_slab:
            slabs = [self._new_slab(capacity + count, block_shape)]
            if self.slabs:
                slabs[0][:capacity] = self.slabs[0]
        else:
            slabs = [*self.slabs, self._new_slab(count, block_shape)]
        places = np.concatenate([self._memory.places, capacity + np.arange(count)])
        self.ref_counts = np.concatenate([self.ref_counts, np.zeros(count, np.int64)])
        self._set_memory(slabs, places, block_shape)

    def _new_slab(self, count: int, block_shape: tuple[int, ...]) -> Tensor:
        # The references multiply unused slots by 0, which NaN would survive.
        make = torch.zeros if self._single_slab else torch.empty
        # An ordinary tensor, so that a cache made in inference mode can be continued outside it.
        with torch.inference_mode(False):
            return make((count, *block_shape), dtype=self._dtype, device=self._device)

    def _set_memory(
        self, slabs: list[Tensor], places: np.ndarray, block_shape: tuple[int, ...]
    ) -> None:
        counts = [slab.shape[0] for slab in slabs]
        starts = [0, *itertools.accumulate(counts)]
        addresses = np.zeros(len(places), np.int64)
        if slabs:
            nbytes = math.prod(block_shape) * slabs[0].itemsize
            bases = [x.data_ptr() - start * nbytes for x, start in zip(slabs, starts, strict=False)]
            addresses = (np.repeat(bases, counts) + np.arange(starts[-1]) * nbytes)[places]
        self._memory = _Memory(slabs, starts, places, addresses, block_shape)
        earlier = self._num_bytes
        self._num_bytes = self.capacity * self.block_bytes
        self.budget.add(self._num_bytes - earlier)
