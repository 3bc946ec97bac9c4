"""The paged KV cache as kernels see it: the layout of a block, the metadata, and the KV write.

A block holds consecutive tokens of one sequence, for a group of layers:
[layers, 2, num_kv_heads, block_size, head_dim], keys before values. `block_size` is `BLOCK_SIZE`,
or less while every sequence fits in one block. So token i is always in block i // BLOCK_SIZE, and
only the strides vary. Block tables hold addresses, so a captured graph works on any memory.

Keys and values are a block's two *sides*. Latent attention has one side, with one head.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.forks import cached_property
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.eight_bit import (
    dequantize_8bit_reference,
    quantize_fp8,
    quantize_fp8_reference,
)
from hfaccel.kernels.runtime import jit, tl

BLOCK_SIZE = 64
BLOCK_SIZE_MULTIPLE = 4  # Keeps every block aligned to 16 bytes.


class BlockLayout(NamedTuple):
    """The shape and number format of a group's blocks."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype  # Of the keys and values that are written and read.
    device: torch.device
    # Per layer, for keys and for values. With these, blocks hold FP8: value = code * scale.
    scales: tuple[tuple[float, float], ...] | None = None
    # Latent attention keeps one vector per token: this many latent channels, then the RoPE key.
    latent_dim: int | None = None

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.scales else self.dtype

    @property
    def num_sides(self) -> int:
        return 1 if self.latent_dim else 2

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        return (self.num_layers, self.num_sides, self.num_kv_heads, block_size, self.head_dim)

    def scales_of(self, layer: int) -> tuple[float, float] | tuple[None, None]:
        return self.scales[layer] if self.scales else (None, None)

    def quantize(self, states: Tensor, layer: int, side: int) -> Tensor:
        """Convert keys (side 0) or values (side 1) to the stored format."""
        if self.scales:
            return quantize_fp8_reference(states.float() / self.scales[layer][side])
        return states if states.dtype == self.dtype else states.to(self.dtype)

    def dequantize(self, stored: Tensor, layer: int) -> Tensor:
        """Convert stored keys and values, [2, ...], to `dtype`."""
        if not self.scales:
            return stored
        states = dequantize_8bit_reference(stored)
        for side, scale in enumerate(self.scales[layer]):
            states[side] *= scale
        return states.to(self.dtype)


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where one pass's tokens find their keys and values, in one cache group. Tensors are int64.

    A sequence's *queries* are its tokens in this pass, and its *context* is those that were cached
    before. A query attends to the sequence's tokens [window start, seq_len).
    """

    layout: BlockLayout
    block_size: Tensor  # [1] On the device, so that one graph serves every size.
    block_table: Tensor  # Every sequence's block addresses, one sequence after another.
    block_table_starts: Tensor  # [tokens] Where the token's sequence begins in `block_table`.
    seq_lens: Tensor  # [tokens] Up to and including the token; 0 marks a graph's padding rows.
    window_starts: Tensor | None  # [tokens] None without a sliding window.
    cu_seqlens_q: Tensor  # [sequences + 1] Where each sequence's queries begin.
    storage: Tensor | None = None  # For the references: one tensor with every block.
    varlen: VarlenMetadata | None = None  # Set where FlashAttention can serve.
    num_kv_tokens: int = 0  # At least the sum of the sequences' final lengths. Set for prefill.
    shared: SharedPrefixes | None = None  # Set if reading those only once saves time.
    max_keys: int = 0  # For the references in a graph: no sequence is longer.
    trees: Trees | None = None  # Set if the queries are drafts. Padding rows may then be anywhere.
    lookaheads: Tensor | None = None  # [tokens] For prefill: the later tokens that each sees too.

    @cached_property
    def slots(self) -> Tensor:
        """[tokens] Where in its sequence's blocks each token's KV is written."""
        kv_index = (self.seq_lens - 1).clamp(min=0)
        return kv_index if self.trees is None else self.trees.slots(kv_index[:, None])[:, 0]

    @cached_property
    def split_counters(self) -> Tensor:
        """Counters for joining splits, [tokens, num_kv_heads]. Each launch leaves them at zero."""
        shape = (len(self.seq_lens), self.layout.num_kv_heads)
        return self.seq_lens.new_zeros(shape, dtype=torch.int32)

    @cached_property
    def cu_seqlens_int32(self) -> Tensor:
        return self.cu_seqlens_q.int()

    @cached_property
    def cu_seqlens_k(self) -> Tensor:
        """Where each sequence would begin if all were packed with their context."""
        final_seq_lens = self.seq_lens[self.cu_seqlens_q[1:] - 1]
        final_seq_lens *= self.cu_seqlens_q.diff() > 0  # Those that pad a graph are empty.
        return F.pad(final_seq_lens.cumsum(0), (1, 0))


class SharedPrefixes(NamedTuple):
    """Runs of consecutive tokens whose contexts begin with the same blocks. Each is [tokens]."""

    lens: Tensor  # Whole segments; 0 for a token that is in no run.
    run_starts: Tensor
    run_ends: Tensor


class VarlenMetadata(NamedTuple):
    """Describes a pass in which no sequence has context, and windows count only its tokens."""

    max_seq_len: int
    sliding_window: int | None


@jit()
def kv_offsets(
    block_size: tl.tensor,
    layer: tl.tensor,
    kv_head: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return where a head's keys and its values begin in a block, in elements."""
    head_stride = tl.load(block_size).to(tl.int32) // 4 * (4 * HEAD_DIM)  # Shows the alignment.
    key_offset = (layer * (2 * NUM_KV_HEADS) + kv_head) * head_stride
    return key_offset, key_offset + NUM_KV_HEADS * head_stride


@jit()
def slot_pointer(
    block_table: tl.tensor,
    kv_index: tl.tensor,
    KV_DTYPE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Point at a token's slot in its block. `kv_offsets` lead on to a layer and a head."""
    block = tl.load(block_table + kv_index // BLOCK_SIZE).to(tl.pointer_type(KV_DTYPE))
    return tl.multiple_of(block, 16) + kv_index % BLOCK_SIZE * HEAD_DIM


@jit()
def write_kv(pointers: tl.tensor, x: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    """Store keys or values."""
    tl.store(pointers, x if scale is None else quantize_fp8(x.to(tl.float32) / scale), mask)
