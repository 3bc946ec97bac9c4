"""The memory behind the blocks, borrowed from torch's allocator in slabs."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.allocator import BlockAllocator
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, BlockLayout


class Slabs:
    """One device's part of every block."""

    def __init__(self, shape: BlockLayout) -> None:
        self.shape = shape
        self.tensors: list[Tensor] = []  # Each [blocks, *shape.dims]
        self.addresses = np.zeros(0, np.int64)  # Per block.
        self._starts = [0]  # Each slab's first block, then the capacity.

    @property
    def storage(self) -> Tensor | None:
        return self.tensors[0] if self.shape.single_slab else None

    def new_slab(self, added: int) -> Tensor:
        shape = self.shape
        size = added + len(self.addresses) * shape.single_slab
        # Ordinary tensors, so that a cache made in inference mode can be continued outside it.
        with torch.inference_mode(False):
            return torch.empty((size, *shape.dims), dtype=shape.stored_dtype, device=shape.device)

    def add(self, slab: Tensor) -> None:
        if not self.shape.single_slab:
            return self.hold([*self.tensors, slab])
        if self.tensors:  # It stays until `hold`, since Ctrl-C may come during these copies.
            slab[: len(self.addresses)] = self.tensors[0]
        # The references weigh unused entries by 0, which NaN survives.
        slab[len(self.addresses) :] = 0
        self.hold([slab])

    def hold(self, tensors: list[Tensor]) -> None:
        starts = [0, *itertools.accumulate(map(len, tensors))]
        per_slab = [x.data_ptr() + np.arange(len(x)) * self.shape.nbytes for x in tensors]
        addresses = np.concatenate(per_slab or [self.addresses[:0]])
        self.tensors[:], self._starts, self.addresses = tensors, starts, addresses

    def least_capacity(self, blocks: int) -> int:
        """Of slabs that hold the first blocks."""
        if self.shape.single_slab:
            return blocks
        return self._starts[bisect.bisect_left(self._starts, blocks)]

    def first(self, capacity: int) -> list[Tensor]:
        """The slabs of the first blocks. A single slab's are copied, so that the rest can go."""
        if self.shape.single_slab and capacity:
            with torch.inference_mode(False):
                return [self.tensors[0][:capacity].clone()]
        return self.tensors[: bisect.bisect_left(self._starts, capacity)]

    def entries(self, block: int, count: int) -> Tensor:
        """A view of the block's first entries."""
        slab = bisect.bisect(self._starts, block) - 1
        whole = self.tensors[slab][block - self._starts[slab]]
        return whole if count == BLOCK_SIZE else whole.narrow(3, 0, count)

    def read(self, layer: int, blocks: Tensor, entries: Tensor) -> Tensor:
        """Gather [2, *blocks.shape, num_kv_heads, head_dim]."""
        stored = torch.cat([slab[:, layer] for slab in self.tensors])[blocks, :, :, entries]
        return self.shape.decode(stored.movedim(-3, 0), layer)


class KVPool:
    """A block's number is the same on every device that holds some of its layers."""

    def __init__(self, shapes: Sequence[BlockLayout]) -> None:
        self.shapes = tuple(shapes)
        self.parts = [Slabs(shape) for shape in shapes]
        self.allocator = BlockAllocator()
        self._reallocates = any(shape.single_slab for shape in shapes)

    def make_available(self, count: int) -> None:
        missing = count - self.allocator.available
        if missing <= 0:
            return
        added = max(missing, self.allocator.capacity // (2 if self._reallocates else 32))
        slabs = [part.new_slab(added) for part in self.parts]  # All or, out of memory, none.
        for part, slab in zip(self.parts, slabs, strict=True):
            part.add(slab)
        self.allocator.grow(added)

    def trim(self) -> None:
        """Give back the memory behind the last block that is held, if there is room to."""
        used = int(self.allocator.ref_counts.nonzero()[0].max(initial=-1)) + 1
        capacity = max(part.least_capacity(used) for part in self.parts)
        if capacity == self.allocator.capacity:
            return
        try:
            kept = [part.first(capacity) for part in self.parts]
        except torch.OutOfMemoryError:  # It would hide the error that led here.
            return
        self.allocator.shrink(capacity)  # First, so that it never names memory that has gone.
        for part, tensors in zip(self.parts, kept, strict=True):
            part.hold(tensors)

    def close(self) -> None:
        """Give the memory back now, though a traceback may still refer to the pool."""
        for part in self.parts:
            part.tensors.clear()

    def entries(self, block: int, count: int) -> list[Tensor]:
        return [part.entries(block, count) for part in self.parts]

    def copy(self, source: int, target: int, count: int) -> None:
        for part in self.parts:
            part.entries(target, count).copy_(part.entries(source, count))
