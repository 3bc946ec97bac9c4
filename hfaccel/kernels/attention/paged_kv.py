"""Where a step's tokens find their keys and values.

A block holds `BLOCK_SIZE` tokens of one sequence: [layers, 2, num_kv_heads, PAGE, head_dim], keys
before values. Tables hold blocks' addresses, so a captured graph works on any memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.eight_bit import (
    dequantize_8bit,
    dequantize_8bit_reference,
    quantize_fp8,
    quantize_fp8_reference,
)
from hfaccel.kernels.runtime import ceil_div, jit, tl

BLOCK_SIZE = 64


class BlockLayout(NamedTuple):
    """The part of a block that one device holds."""

    layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype  # Of the keys and values that are written and read.
    device: torch.device
    first_layer: int = 0  # In the model.
    # Kernels follow addresses, so their pool grows without copying. The references index one
    # tensor, which has to be reallocated.
    single_slab: bool = False
    # Per layer, for keys and for values. With these, entries are FP8: value = entry * scale.
    scales: tuple[tuple[float, float], ...] | None = None

    @property
    def model_layers(self) -> range:
        return range(self.first_layer, self.first_layer + self.layers)

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.scales else self.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return (self.layers, 2, self.num_kv_heads, BLOCK_SIZE, self.head_dim)

    @property
    def nbytes(self) -> int:
        return (
            self.layers
            * 2
            * self.num_kv_heads
            * BLOCK_SIZE
            * self.head_dim
            * self.stored_dtype.itemsize
        )

    def scales_of(self, layer: int) -> tuple[float, float] | tuple[None, None]:
        return self.scales[layer] if self.scales else (None, None)

    def encode(self, states: Tensor, layer: int, side: int) -> Tensor:
        """Keys (side 0) or values (side 1) as they are stored."""
        if self.scales:
            return quantize_fp8_reference(states.float() / self.scales[layer][side])
        return states if states.dtype == self.dtype else states.to(self.dtype)

    def decode(self, entries: Tensor, layer: int) -> Tensor:
        """Stored keys and values, [2, ...], as they are read."""
        if not self.scales:
            return entries
        states = dequantize_8bit_reference(entries)
        for side, scale in enumerate(self.scales[layer]):
            states[side] *= scale
        return states.to(self.dtype)


@dataclass(frozen=True)
class AttentionMetadata:
    """All tensors are int64. A token sees its sequence's entries [start, length)."""

    shape: BlockLayout
    block_table: Tensor  # Every sequence's block addresses, one sequence after another.
    block_table_starts: Tensor  # [tokens] Where the token's sequence begins in `block_table`.
    seq_lens: Tensor  # [tokens] Up to and including the token; 0 marks a graph's filler.
    window_starts: Tensor  # [tokens] The start in windowed layers; in others it is 0.
    cu_seqlens_q: Tensor  # [spans + 1] A span is a run of tokens from one sequence.
    storage: Tensor | None = None  # For the references: one tensor with every block.

    @cached_property
    def split_counters(self) -> Tensor:
        """[tokens, num_kv_heads] counters for merging splits, left at zero by each launch."""
        return self.seq_lens.new_zeros(
            len(self.seq_lens), self.shape.num_kv_heads, dtype=torch.int32
        )

    # The references cannot follow an address, so they index `storage`.

    def write_kv_reference(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store each token's [num_kv_heads, head_dim] key and value."""
        entries = self._entries[layer * 2 * self.shape.num_kv_heads * BLOCK_SIZE :]
        new = [self.shape.encode(x, layer, side) for side, x in enumerate((keys, values))]
        entries.index_copy_(0, self._new_entries, torch.cat(new, 1).flatten(0, 1))

    def read_kv_reference(self, layer: int, seq: int | None = None) -> Tensor:
        """Keys and values of one span or all: [2, spans, num_kv_heads, entries, head_dim]."""
        index = self._span_pages
        if seq is not None:
            index = index[:, seq : seq + 1, :, : ceil_div(self.span_lengths[seq], BLOCK_SIZE)]
        metadata = self._pages[layer * 2 * self.shape.num_kv_heads :].index_select(
            0, index.flatten()
        )
        return self.shape.decode(metadata.view(*index.shape[:3], -1, self.shape.head_dim), layer)

    @cached_property
    def spans(self) -> list[slice]:
        bounds = self.cu_seqlens_q.tolist()
        return [slice(begin, end) for begin, end in zip(bounds, bounds[1:], strict=False)]

    @cached_property
    def span_lengths(self) -> list[int]:
        return self.seq_lens[self.cu_seqlens_q[1:] - 1].tolist()

    @cached_property
    def visibility(self) -> tuple[Tensor | None, Tensor | None]:
        """A decode step's masks, without and with a window: [tokens, 1, 1, entries], or None."""
        kv_index = torch.arange(max(self.span_lengths), device=self.block_table.device)
        stored = kv_index < self.seq_lens[:, None]
        whole, window = (
            None if mask.all() else mask[:, None, None]
            for mask in (stored, stored & (kv_index >= self.window_starts[:, None]))
        )
        return whole, window

    @cached_property
    def _pages(self) -> Tensor:
        return self._entries.view(-1, BLOCK_SIZE * self.shape.head_dim)

    @cached_property
    def _entries(self) -> Tensor:
        assert self.storage is not None
        return self.storage.view(-1, self.shape.head_dim)

    def _first_pages(self, table_index: Tensor) -> Tensor:
        """Blocks' pages in the first layer: [*table_index.shape, 2 * num_kv_heads]."""
        assert self.storage is not None
        blocks = (self.block_table[table_index] - self.storage.data_ptr()) // self.shape.nbytes
        per_layer = 2 * self.shape.num_kv_heads
        params = torch.arange(per_layer, device=blocks.device)
        return blocks[..., None] * self.shape.layers * per_layer + params

    @cached_property
    def _new_entries(self) -> Tensor:
        kv_index = self.seq_lens - 1
        metadata = self._first_pages(self.block_table_starts + kv_index // BLOCK_SIZE)
        return (metadata * BLOCK_SIZE + kv_index[:, None] % BLOCK_SIZE).flatten()

    @cached_property
    def _span_pages(self) -> Tensor:
        """[2, spans, num_kv_heads, pages]"""
        page = torch.arange(
            ceil_div(max(self.span_lengths), BLOCK_SIZE), device=self.block_table.device
        )
        metadata = self._first_pages(self.block_table_starts[self.cu_seqlens_q[:-1], None] + page)
        return metadata.unflatten(2, (2, -1)).permute(2, 0, 3, 1).contiguous()


@jit()
def key_pointers(
    block_table: tl.tensor,
    kv_index: tl.tensor,
    layer: tl.tensor,
    DTYPE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Points at `kv_index`'s key for KV head 0. Heads, then values, are PAGE * HEAD apart."""
    block = tl.load(block_table + kv_index // BLOCK_SIZE).to(tl.pointer_type(DTYPE))
    block = tl.multiple_of(block, 16)
    return block + (layer * (2 * NUM_KV_HEADS * BLOCK_SIZE) + kv_index % BLOCK_SIZE) * HEAD_DIM


@jit()
def write_kv(pointers: tl.tensor, x: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Store keys or values. Returns what the pages now hold, in fp32 and without the scale."""
    stored = x if scale is None else quantize_fp8(x.to(tl.float32) / scale)
    tl.store(pointers, stored, mask)
    return dequantize_8bit(stored, tl.float32)
