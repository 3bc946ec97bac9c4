"""One cache group's blocks of keys and values."""

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.budget import Budget
from hfaccel.cache.slab_pool import SlabPool
from hfaccel.cache.spec import CacheGroup
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, BLOCK_SIZE_MULTIPLE
from hfaccel.kernels.runtime import ceil_div, upload


class BlockPool(SlabPool):
    """A block is [layers, sides, num_kv_heads, block_size, head_dim]."""

    def __init__(self, group: CacheGroup, budget: Budget | None = None) -> None:
        self.group = group
        self.layout = (layout := group.layout)
        shape = layout.block_shape(0)
        single_slab = group.spec.single_slab
        super().__init__(shape, layout.stored_dtype, layout.device, single_slab, budget)

    @property
    def block_size(self) -> int:
        return self._memory.block_shape[-2]

    def fit(self, seq_len: int) -> None:
        """Enlarge the blocks, if they are too small for a sequence of this length.

        Blocks start small, so that many short sequences do not cost a full block each.
        """
        if self.block_size >= min(seq_len, BLOCK_SIZE):
            return
        roomy = ceil_div(seq_len * 3 // 2, BLOCK_SIZE_MULTIPLE) * BLOCK_SIZE_MULTIPLE
        block_shape = self.layout.block_shape(min(roomy, BLOCK_SIZE))
        growth = (block_shape[-2] - self.block_size) * self.group.token_bytes
        self.budget.check(self.capacity * growth)
        slabs = [self._new_slab(len(slab), block_shape) for slab in self.slabs]
        for slab, old in zip(slabs, self.slabs, strict=True):
            slab[..., : self.block_size, :] = old
        self._set_memory(slabs, self._memory.places, block_shape)

    def view(self, block: int, num_tokens: int) -> Tensor:
        """Return a block's first tokens: [layers, sides, num_kv_heads, num_tokens, head_dim]."""
        slab, index = self._find(block)
        # One operation, since beam search copies blocks while the GPU waits.
        block_stride, *strides = slab.stride()
        return slab.as_strided(self.layout.block_shape(num_tokens), strides, index * block_stride)

    def locate(self, blocks: np.ndarray, offsets: np.ndarray) -> Tensor:
        """Turn tokens' blocks, and their offsets in those, into an index for `read` or `write`."""
        return upload(np.stack([self._memory.places[blocks], offsets]), self.layout.device)

    def read(self, layer: int, index: Tensor) -> Tensor:
        """Gather keys and values: [sides, *tokens, num_kv_heads, head_dim]."""
        stored = torch.cat([slab[:, layer] for slab in self.slabs])[index[0], :, :, index[1]]
        return self.layout.dequantize(stored.movedim(-3, 0), layer)

    def write(self, layer: int, side: int, index: Tensor, states: Tensor) -> None:
        """Store keys (side 0) or values (side 1) in a pool that has grown only once."""
        (slab,) = self.slabs
        slab[index[0], layer, side, :, index[1]] = self.layout.quantize(states, layer, side)
