"""The recurrent state as kernels see it: the layout of a state block, and a pass's metadata.

A *state block* holds one sequence's state for a group of layers, in fp32. Each layer has the
convolution's last inputs, [conv_size, channels], and then the recurrent state, [value heads,
key_dim, value_dim]. A pass reads one block and writes another, so a step can be run ahead or done
again, and sequences can fork, without a copy.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.forks import cached_property
from hfaccel.kernels.addresses import Vectors
from hfaccel.kernels.delta_rule.packing import Packing
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.runtime import ceil_div, jit, tl

SECTION_MULTIPLE = 4  # Keeps every section of a block aligned to 16 bytes.


class StateLayout(NamedTuple):
    """The shape of a group's state blocks."""

    num_layers: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    device: torch.device

    @property
    def num_channels(self) -> int:
        """The convolution's channels: those of the queries, then the keys, then the values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def recurrent_offset(self) -> int:
        """Where the recurrent state begins in a layer."""
        return _aligned(self.conv_size * self.num_channels)

    def block_shape(self) -> tuple[int, int]:
        recurrent_size = self.num_value_heads * self.key_dim * self.value_dim
        return self.num_layers, self.recurrent_offset + _aligned(recurrent_size)

    def split(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """View blocks, [..., floats per layer], in stock's shapes.

        The conv state is [..., channels, conv_size], oldest input first, and is not contiguous.
        The recurrent state is [..., value heads, key_dim, value_dim].
        """
        conv = blocks.narrow(-1, 0, self.conv_size * self.num_channels)
        heads = self.num_value_heads
        key_dim = self.key_dim
        value_dim = self.value_dim
        recurrent = blocks.narrow(-1, self.recurrent_offset, heads * key_dim * value_dim)
        return (
            conv.unflatten(-1, (self.conv_size, -1)).mT,
            recurrent.unflatten(-1, (heads, key_dim, value_dim)),
        )


def _aligned(num_floats: int) -> int:
    return ceil_div(num_floats, SECTION_MULTIPLE) * SECTION_MULTIPLE


@dataclass(frozen=True)
class StateMetadata:
    """Where one pass's sequences find and leave their state. Tensors are int64.

    Sequences may share a source. No target is a source, or another sequence's target.
    """

    layout: StateLayout
    sources: Tensor  # [sequences] The address of the block to read; 0 starts from zeros.
    # [sequences] The address of the block to write. 0 marks a graph's padding rows, whose outputs
    # are undefined.
    targets: Tensor
    # [sequences + 1] Where each sequence's tokens begin; each has some. Decoding does not read it.
    cu_seqlens_q: Tensor
    storage: Tensor | None = None  # For the reference: one tensor with every block.
    # Set if the tokens are drafts. Each then counts as a sequence, which runs its whole path.
    trees: Trees | None = None

    @cached_property
    def reference(self) -> ReferenceState | AddressedState:
        """A graph outlives the blocks, and so has no `storage`."""
        return AddressedState(self) if self.storage is None else ReferenceState(self)

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.cu_seqlens_q, self.layout.conv_size)


class ReferenceState:
    """Reads and writes blocks with PyTorch, in one tensor.

    Here a conv state is as stored, [sequences, conv_size, channels].
    """

    def __init__(self, metadata: StateMetadata) -> None:
        storage = metadata.storage
        sources = metadata.sources
        targets = metadata.targets
        assert storage is not None
        conv, self._recurrent = metadata.layout.split(storage)
        self._conv = conv.mT

        def block_indices(addresses: Tensor) -> Tensor:
            return (addresses - storage.data_ptr()) // storage[0].nbytes

        has_source = (sources != 0) & (targets != 0)
        self._sources = torch.where(has_source, block_indices(sources), 0)
        self._targets = block_indices(targets[targets != 0])
        self._fresh = None if has_source.all() else (~has_source).nonzero()[:, 0]
        self._live = None if targets.all() else targets.nonzero()[:, 0]

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        """Copy each sequence's conv state and recurrent state from its source."""
        conv = self._conv[:, layer].index_select(0, self._sources)
        recurrent = self._recurrent[:, layer].index_select(0, self._sources)
        if self._fresh is not None:
            conv.index_fill_(0, self._fresh, 0)
            recurrent.index_fill_(0, self._fresh, 0)
        return conv, recurrent

    def write(self, layer: int, conv: Tensor, recurrent: Tensor) -> None:
        if self._live is not None:
            conv = conv[self._live]
            recurrent = recurrent[self._live]
        self._conv[:, layer].index_copy_(0, self._targets, conv)
        self._recurrent[:, layer].index_copy_(0, self._targets, recurrent)


class AddressedState:
    """Does as `ReferenceState` does for a graph's decode step: by address, with no wait."""

    def __init__(self, metadata: StateMetadata) -> None:
        self._layout = layout = metadata.layout
        self._conv = _Section(metadata, 0, layout.conv_size, layout.num_channels)
        head_size = layout.key_dim * layout.value_dim
        self._heads = _Section(metadata, layout.recurrent_offset, layout.num_value_heads, head_size)

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        recurrent = self._heads.read(layer).unflatten(2, (self._layout.key_dim, -1))
        return self._conv.read(layer), recurrent

    def write(self, layer: int, conv: Tensor, recurrent: Tensor) -> None:
        self._conv.write(layer, conv)
        self._heads.write(layer, recurrent.flatten(2))


class _Section:
    """`count` vectors of `size` floats, which lie `offset` floats into each layer of a block."""

    def __init__(self, metadata: StateMetadata, offset: int, count: int, size: int) -> None:
        layout = metadata.layout
        self._vectors = vectors = Vectors(size, torch.float32, layout.device)
        starts = (offset + size * torch.arange(count, device=layout.device)) * 4
        blocks = torch.stack([metadata.sources, metadata.targets])[..., None]
        self._has_source = blocks[0, ..., None] != 0
        self._rows = vectors.rows_of(blocks + starts, blocks != 0)  # [2, sequences, count]
        self._layer_steps = vectors.steps_of(layout.block_shape()[1] * 4, blocks != 0)

    def read(self, layer: int) -> Tensor:
        index = torch.add(self._rows[0], self._layer_steps[0], alpha=layer)
        return torch.where(self._has_source, self._vectors.read(index), 0)

    def write(self, layer: int, values: Tensor) -> None:
        self._vectors.write(torch.add(self._rows[1], self._layer_steps[1], alpha=layer), values)


@jit()
def layer_pointer(address: tl.tensor, layer: tl.tensor, LAYER_SIZE: tl.constexpr) -> tl.tensor:
    """Point at a layer's state in the block at `address`."""
    block = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
    return block + layer.to(tl.int64) * LAYER_SIZE


@jit()
def first_channels(
    key_head: tl.tensor,
    value_head: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return where a head's query, key and value begin among the convolution's channels."""
    keys: tl.constexpr = NUM_KEY_HEADS * KEY_DIM
    return key_head * KEY_DIM, keys + key_head * KEY_DIM, 2 * keys + value_head * VALUE_DIM
