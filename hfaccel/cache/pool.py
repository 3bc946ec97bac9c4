"""The memory behind the blocks, borrowed from torch's allocator in slabs."""

import bisect
import itertools

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.allocator import BlockAllocator
from hfaccel.kernels.pages import BlockShape


class KVPool:
    """Kernels follow addresses, so the pool grows without copying. The PyTorch references
    index a single tensor, so for them (`single_slab`) it grows by reallocating."""

    def __init__(self, shape: BlockShape, single_slab: bool) -> None:
        self.shape = shape
        self.single_slab = single_slab
        self.allocator = BlockAllocator()
        self.slabs: list[Tensor] = []  # Each [blocks, *shape.dims]
        self.addresses = np.zeros(0, np.int64)  # Per block.
        self._slab_starts: list[int] = []

    @property
    def storage(self) -> Tensor | None:
        return self.slabs[0] if self.single_slab else None

    def make_available(self, count: int) -> None:
        missing = count - self.allocator.available
        if missing <= 0:
            return
        capacity, shape = self.allocator.capacity, self.shape
        added = max(missing, capacity // (2 if self.single_slab else 32))
        size = capacity + added if self.single_slab else added
        # Ordinary tensors, so that a cache made in inference mode can be continued outside it.
        with torch.inference_mode(False):
            slab = torch.empty((size, *shape.dims), dtype=shape.dtype, device=shape.device)
        if self.single_slab:
            if self.slabs:
                slab[:capacity] = self.slabs.pop()
            slab[capacity:] = 0  # The references weigh unused entries by 0, which NaN survives.
        self.slabs.append(slab)
        self._slab_starts = [0, *itertools.accumulate(map(len, self.slabs[:-1]))]
        self.addresses = np.concatenate(
            [slab.data_ptr() + np.arange(len(slab)) * shape.nbytes for slab in self.slabs]
        )
        self.allocator.grow(added)

    def copy(self, source: int, target: int, entries: int) -> None:
        self._block(target, entries).copy_(self._block(source, entries))

    def read(self, layer: int, blocks: Tensor, entries: Tensor) -> Tensor:
        """Gather [*blocks.shape, 2, kv_heads, head_size]."""
        return torch.cat([slab[:, layer] for slab in self.slabs])[blocks, :, :, entries]

    def _block(self, block: int, entries: int) -> Tensor:
        slab = bisect.bisect(self._slab_starts, block) - 1
        return self.slabs[slab][block - self._slab_starts[slab]].narrow(3, 0, entries)
