"""The description of one forward pass, built once on the host and passed down."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.block_pool import KVPool, Slabs
from hfaccel.kernels.attention.flash import VarlenMetadata
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE, AttentionMetadata, BlockLayout
from hfaccel.patches.padded_batch import Sequences


class Phase(enum.Enum):
    PREFILL = enum.auto()  # Any number of new tokens per sequence.
    VERIFY = enum.auto()  # A few, such as a draft to check.
    DECODE = enum.auto()  # One.


@dataclass(frozen=True)
class BatchInfo:
    """For the layers on one device. Tokens are packed in one dimension, without padding."""

    phase: Phase
    cos_sin: Tensor  # [tokens, 2, head_dim] Cosines and sines of the tokens' position ids.
    pages: AttentionMetadata
    varlen_metadata: VarlenMetadata | None = None  # Set where FlashAttention can serve.


class Steps(NamedTuple):
    """Decode steps, or one verify step, described on the device ahead of time."""

    phase: Phase
    rows: int
    width: int  # New columns per step.
    bucket: int  # Tokens per step, filler included.
    buffers: list[Tensor]  # Per device, [steps, size]. See `Placement.packed`.
    cos_sin: Tensor  # [steps, rows * width, 2, head_dim]

    def batches(self, index: int, pool: KVPool) -> list[BatchInfo]:
        """One step, for each device, where it is not replayed from a graph."""
        return [
            BatchInfo(
                self.phase,
                self.cos_sin[index].to(slabs.shape.device),
                pages_in(buffers[index], self.bucket, self.rows, slabs.shape, slabs.storage),
            )
            for buffers, slabs in zip(self.buffers, pool.parts, strict=True)
        ]


class Placement(NamedTuple):
    """`AttentionMetadata` on the host. It reaches the device as one buffer, in one copy."""

    block_table_starts: np.ndarray
    lengths: np.ndarray
    window_starts: np.ndarray
    cu_seqlens_q: np.ndarray
    blocks: np.ndarray  # The table, as block numbers.

    def packed(self, slabs: Slabs, tokens: int, steps: int = 1) -> np.ndarray:
        """[steps, size], with filler up to `tokens`. Step i has the i-th token of every span."""
        # An empty place gets the last block's address: harmless, since nothing there is visible.
        section, table = _section(tokens), slabs.addresses[self.blocks]
        buffers = np.zeros((steps, 4 * section + len(table)), np.int64)
        parts = [part.reshape(-1, steps).T for part in self[:3]]
        for index, part in enumerate([*parts, self.cu_seqlens_q // steps, table]):
            buffers[:, index * section : index * section + part.shape[-1]] = part
        return buffers

    def varlen_metadata(self, window: int | None, device: torch.device) -> VarlenMetadata | None:
        """None if a span has history, or a mask's holes make its window differ in tokens."""
        if (self.lengths[self.cu_seqlens_q[:-1]] != 1).any():
            return None
        if window and (self.window_starts != np.maximum(self.lengths - window, 0)).any():
            return None
        bounds = upload(self.cu_seqlens_q.astype(np.int32), device)
        return VarlenMetadata(bounds, int(self.lengths.max()), window)


def place(
    sequences: Sequences, rows: np.ndarray, columns: np.ndarray, window: int | None
) -> Placement:
    """Reserve room for the tokens at these rows and columns, which come row by row."""
    lengths = sequences.entries_before(rows, columns + 1)
    # Stock's window counts columns, masked ones too.
    window_starts = sequences.entries_before(rows, columns + 1 - window) if window else lengths * 0
    begins_span = np.ones(len(rows) + 1, bool)
    begins_span[1:-1] = rows[1:] != rows[:-1]
    (bounds,) = begins_span.nonzero()
    span_rows = rows[bounds[:-1]]
    sequences.reserve(span_rows, lengths[bounds[:-1]] - 1, lengths[bounds[1:] - 1])

    width = -(-int(lengths.max()) // BLOCK_SIZE)
    blocks = sequences.tables[span_rows, :width].ravel()
    block_table_starts = (begins_span[:-1].cumsum() - 1) * width
    return Placement(block_table_starts, lengths, window_starts, bounds, blocks)


def pages_in(
    buffer: Tensor, tokens: int, spans: int, shape: BlockLayout, storage: Tensor | None = None
) -> AttentionMetadata:
    """View the device's copy of one row of `Placement.packed`."""
    section = _section(tokens)
    block_table_starts, lengths, window_starts, bounds = buffer[: 4 * section].view(4, section)
    return AttentionMetadata(
        shape,
        buffer[4 * section :],
        block_table_starts[:tokens],
        lengths[:tokens],
        window_starts[:tokens],
        bounds[: spans + 1],
        storage,
    )


def upload_pages(placement: Placement, slabs: Slabs) -> AttentionMetadata:
    tokens, spans = len(placement.lengths), len(placement.cu_seqlens_q) - 1
    buffer = upload(placement.packed(slabs, tokens)[0], slabs.shape.device)
    return pages_in(buffer, tokens, spans, slabs.shape, slabs.storage)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work queued on it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def _section(tokens: int) -> int:
    """Even, because Triton compiles anew for a pointer that is not aligned to 16 bytes."""
    return tokens // 2 * 2 + 2
