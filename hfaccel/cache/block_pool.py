"""One cache group's blocks: their reference counts, and memory borrowed from torch in slabs.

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

from hfaccel.cache.spec import CacheGroup
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, BLOCK_SIZE_MULTIPLE
from hfaccel.kernels.runtime import ceil_div, upload

NO_BLOCK = -1


class _Memory(NamedTuple):
    """Where the blocks are. A block keeps its number when it moves."""

    slabs: list[Tensor]  # Each [blocks, layers, 2, num_kv_heads, block_size, head_dim].
    slab_starts: list[int]  # The slabs' places are numbered through them all. Ends in the total.
    places: np.ndarray  # Per block; -1 if its memory was given back.
    addresses: np.ndarray  # Per block.
    block_size: int


class BlockPool:
    def __init__(self, group: CacheGroup) -> None:
        self.group, self.layout = group, group.layout
        self.ref_counts = np.zeros(0, np.int64)  # Per block; 0 means free.
        self._set_memory([], np.zeros(0, np.int64), 0)

    @property
    def slabs(self) -> list[Tensor]:
        return self._memory.slabs

    @property
    def block_size(self) -> int:
        return self._memory.block_size

    @property
    def addresses(self) -> np.ndarray:
        """Per block. `NO_BLOCK` gives some valid address, whose contents no query sees."""
        return self._memory.addresses

    @property
    def storage(self) -> Tensor | None:
        """The one tensor with every block, if the pool is kept so."""
        return self.slabs[0] if self.group.spec.single_slab else None

    @property
    def capacity(self) -> int:
        return self._memory.slab_starts[-1]

    @property
    def num_used(self) -> int:
        return int(np.count_nonzero(self.ref_counts))

    def fit(self, seq_len: int) -> None:
        """Enlarge the blocks, if they are too small for a sequence of this length.

        Blocks start small, so that many short sequences do not cost a full block each.
        """
        if self.block_size >= min(seq_len, BLOCK_SIZE):
            return
        roomy = ceil_div(seq_len * 3 // 2, BLOCK_SIZE_MULTIPLE) * BLOCK_SIZE_MULTIPLE
        block_size = min(roomy, BLOCK_SIZE)
        slabs = [self._new_slab(len(slab), block_size) for slab in self.slabs]
        for slab, old in zip(slabs, self.slabs, strict=True):
            slab[..., : self.block_size, :] = old
        self._set_memory(slabs, self._memory.places, block_size)

    def allocate(self, count: int) -> list[int]:
        """Take free blocks, growing the pool if there are too few."""
        free = self._free_blocks()
        if len(free) < count:
            self._grow(max(count - len(free), self.capacity // 32))
            free = self._free_blocks()
        blocks = free[:count].tolist()
        self.share(blocks)
        return blocks

    def share(self, blocks: list[int]) -> None:
        """Add a reference to each of these blocks."""
        self._count(blocks, 1)

    def free(self, blocks: list[int]) -> None:
        """Drop a reference to each of these blocks."""
        self._count(blocks, -1)

    def shrink(self) -> None:
        """Give back the memory of free blocks, if there is room to move their neighbours."""
        old_slabs, starts, places, _, block_size = self._memory
        is_used = np.zeros(self.capacity, bool)
        is_used[places[self.ref_counts[: len(places)] > 0]] = True
        parts = [
            (slab, start, np.flatnonzero(is_used[start : start + len(slab)]))
            for slab, start in zip(old_slabs, starts, strict=False)
        ]
        slabs, new_places, count = [], np.full(self.capacity + 1, -1), 0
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
        self._set_memory(slabs, new_places[places], block_size)

    def close(self) -> None:
        """Give all the memory back now, though a traceback may still refer to the pool."""
        self.slabs.clear()

    def view(self, block: int, num_tokens: int) -> Tensor:
        """Return a block's first tokens: [layers, 2, num_kv_heads, num_tokens, head_dim]."""
        slabs, starts, places, _, _ = self._memory
        place = places.item(block)
        index = bisect.bisect(starts, place) - 1
        # One operation, since beam search copies blocks while the GPU waits.
        block_stride, *strides = slabs[index].stride()
        offset = (place - starts[index]) * block_stride
        return slabs[index].as_strided(self.layout.block_shape(num_tokens), strides, offset)

    def locate(self, blocks: np.ndarray, offsets: np.ndarray) -> Tensor:
        """Turn tokens' blocks, and their offsets in those, into an index for `read` or `write`."""
        return upload(np.stack([self._memory.places[blocks], offsets]), self.layout.device)

    def read(self, layer: int, index: Tensor) -> Tensor:
        """Gather keys and values: [2, *tokens, num_kv_heads, head_dim]."""
        stored = torch.cat([slab[:, layer] for slab in self.slabs])[index[0], :, :, index[1]]
        return self.layout.dequantize(stored.movedim(-3, 0), layer)

    def write(self, layer: int, side: int, index: Tensor, states: Tensor) -> None:
        """Store keys (side 0) or values (side 1) in a pool that has grown only once."""
        (slab,) = self.slabs
        slab[index[0], layer, side, :, index[1]] = self.layout.quantize(states, layer, side)

    def _count(self, blocks: list[int], change: int) -> None:
        ref_counts = self.ref_counts.data  # Far faster than numpy's indexing, an item at a time.
        for block in blocks:
            if block != NO_BLOCK:
                ref_counts[block] += change

    def _free_blocks(self) -> np.ndarray:
        places = self._memory.places
        return ((self.ref_counts[: len(places)] == 0) & (places >= 0)).nonzero()[0]

    def _grow(self, count: int) -> None:
        capacity, block_size = self.capacity, self.block_size
        if self.group.spec.single_slab:
            slabs = [self._new_slab(capacity + count, block_size)]
            if self.slabs:
                slabs[0][:capacity] = self.slabs[0]
        else:
            slabs = [*self.slabs, self._new_slab(count, block_size)]
        places = np.concatenate([self._memory.places, capacity + np.arange(count)])
        self.ref_counts = np.concatenate([self.ref_counts, np.zeros(count, np.int64)])
        self._set_memory(slabs, places, block_size)

    def _new_slab(self, count: int, block_size: int) -> Tensor:
        # The references multiply unused slots by 0, which NaN would survive.
        make = torch.zeros if self.group.spec.single_slab else torch.empty
        shape = (count, *self.layout.block_shape(block_size))
        # An ordinary tensor, so that a cache made in inference mode can be continued outside it.
        with torch.inference_mode(False):
            return make(shape, dtype=self.layout.stored_dtype, device=self.layout.device)

    def _set_memory(self, slabs: list[Tensor], places: np.ndarray, block_size: int) -> None:
        counts = [slab.shape[0] for slab in slabs]
        starts = [0, *itertools.accumulate(counts)]
        addresses = np.zeros(len(places), np.int64)
        if slabs:
            nbytes = math.prod(slabs[0].shape[1:]) * slabs[0].itemsize
            bases = [x.data_ptr() - start * nbytes for x, start in zip(slabs, starts, strict=False)]
            addresses = (np.repeat(bases, counts) + np.arange(starts[-1]) * nbytes)[places]
        self._memory = _Memory(slabs, starts, places, addresses, block_size)
