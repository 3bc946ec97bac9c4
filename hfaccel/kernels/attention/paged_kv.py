"""Where a step's tokens find their keys and values.

A block holds `PAGE` tokens of one sequence: [layers, 2, kv_heads, PAGE, head_size], keys
before values. Tables hold blocks' addresses, so a captured graph works on any memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.eight_bit import narrow, narrow_reference, widen, widen_reference
from hfaccel.kernels.runtime import ceil_div, jit, tl

PAGE = 64


class BlockShape(NamedTuple):
    """The part of a block that one device holds."""

    layers: int
    kv_heads: int
    head_size: int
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
        return (self.layers, 2, self.kv_heads, PAGE, self.head_size)

    @property
    def nbytes(self) -> int:
        return self.layers * 2 * self.kv_heads * PAGE * self.head_size * self.stored_dtype.itemsize

    def scales_of(self, layer: int) -> tuple[float, float] | tuple[None, None]:
        return self.scales[layer] if self.scales else (None, None)

    def encode(self, states: Tensor, layer: int, side: int) -> Tensor:
        """Keys (side 0) or values (side 1) as they are stored."""
        if self.scales:
            return narrow_reference(states.float() / self.scales[layer][side])
        return states if states.dtype == self.dtype else states.to(self.dtype)

    def decode(self, entries: Tensor, layer: int) -> Tensor:
        """Stored keys and values, [2, ...], as they are read."""
        if not self.scales:
            return entries
        states = widen_reference(entries)
        for side, scale in enumerate(self.scales[layer]):
            states[side] *= scale
        return states.to(self.dtype)


@dataclass(frozen=True)
class Pages:
    """All tensors are int64. A token sees its sequence's entries [start, length)."""

    shape: BlockShape
    table: Tensor  # Every sequence's block addresses, one sequence after another.
    table_starts: Tensor  # [tokens] Where the token's sequence begins in `table`.
    lengths: Tensor  # [tokens] Up to and including the token; 0 marks a graph's filler.
    window_starts: Tensor  # [tokens] The start in windowed layers; in others it is 0.
    span_bounds: Tensor  # [spans + 1] A span is a run of tokens from one sequence.
    storage: Tensor | None = None  # For the references: one tensor with every block.

    @cached_property
    def arrivals(self) -> Tensor:
        """[tokens, kv_heads] counters for merging splits, left at zero by each launch."""
        return self.lengths.new_zeros(len(self.lengths), self.shape.kv_heads, dtype=torch.int32)

    # The references cannot follow an address, so they index `storage`.

    def write_reference(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Store each token's [kv_heads, head_size] key and value."""
        entries = self._entries[layer * 2 * self.shape.kv_heads * PAGE :]
        new = [self.shape.encode(x, layer, side) for side, x in enumerate((keys, values))]
        entries.index_copy_(0, self._new_entries, torch.cat(new, 1).flatten(0, 1))

    def read_reference(self, layer: int, span: int | None = None) -> Tensor:
        """Keys and values of one span or all: [2, spans, kv_heads, entries, head_size]."""
        index = self._span_pages
        if span is not None:
            index = index[:, span : span + 1, :, : ceil_div(self.span_lengths[span], PAGE)]
        pages = self._pages[layer * 2 * self.shape.kv_heads :].index_select(0, index.flatten())
        return self.shape.decode(pages.view(*index.shape[:3], -1, self.shape.head_size), layer)

    @cached_property
    def spans(self) -> list[slice]:
        bounds = self.span_bounds.tolist()
        return [slice(begin, end) for begin, end in zip(bounds, bounds[1:], strict=False)]

    @cached_property
    def span_lengths(self) -> list[int]:
        return self.lengths[self.span_bounds[1:] - 1].tolist()

    @cached_property
    def visible(self) -> tuple[Tensor | None, Tensor | None]:
        """A decode step's masks, without and with a window: [tokens, 1, 1, entries], or None."""
        entry = torch.arange(max(self.span_lengths), device=self.table.device)
        stored = entry < self.lengths[:, None]
        whole, window = (
            None if mask.all() else mask[:, None, None]
            for mask in (stored, stored & (entry >= self.window_starts[:, None]))
        )
        return whole, window

    @cached_property
    def _pages(self) -> Tensor:
        return self._entries.view(-1, PAGE * self.shape.head_size)

    @cached_property
    def _entries(self) -> Tensor:
        assert self.storage is not None
        return self.storage.view(-1, self.shape.head_size)

    def _first_pages(self, table_index: Tensor) -> Tensor:
        """Blocks' pages in the first layer: [*table_index.shape, 2 * kv_heads]."""
        assert self.storage is not None
        blocks = (self.table[table_index] - self.storage.data_ptr()) // self.shape.nbytes
        per_layer = 2 * self.shape.kv_heads
        heads = torch.arange(per_layer, device=blocks.device)
        return blocks[..., None] * self.shape.layers * per_layer + heads

    @cached_property
    def _new_entries(self) -> Tensor:
        entry = self.lengths - 1
        pages = self._first_pages(self.table_starts + entry // PAGE)
        return (pages * PAGE + entry[:, None] % PAGE).flatten()

    @cached_property
    def _span_pages(self) -> Tensor:
        """[2, spans, kv_heads, pages]"""
        page = torch.arange(ceil_div(max(self.span_lengths), PAGE), device=self.table.device)
        pages = self._first_pages(self.table_starts[self.span_bounds[:-1], None] + page)
        return pages.unflatten(2, (2, -1)).permute(2, 0, 3, 1).contiguous()


@jit()
def key_pointers(
    table: tl.tensor,
    entry: tl.tensor,
    layer: tl.tensor,
    DTYPE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Points at `entry`'s key for KV head 0. Heads, then values, are PAGE * HEAD apart."""
    block = tl.load(table + entry // PAGE).to(tl.pointer_type(DTYPE))
    block = tl.multiple_of(block, 16)
    return block + (layer * (2 * KV_HEADS * PAGE) + entry % PAGE) * HEAD


@jit()
def store_entries(at: tl.tensor, x: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Store keys or values. Returns what the pages now hold, in fp32 and without the scale."""
    stored = x if scale is None else narrow(x.to(tl.float32) / scale)
    tl.store(at, stored, mask)
    return widen(stored, tl.float32)
