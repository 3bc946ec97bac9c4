"""The description of one forward pass, built once on the host and passed down."""

import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.recurrent_state import StateTable
from hfaccel.cache.spec import CacheGroup, StateGroup
from hfaccel.kernels.attention.paged_kv import AttentionMetadata, VarlenMetadata
from hfaccel.kernels.delta_rule.state import StateMetadata


class Phase(enum.Enum):
    PREFILL = enum.auto()  # Any number of new tokens per sequence.
    VERIFY = enum.auto()  # A few, such as a draft to check.
    DECODE = enum.auto()  # One.


class BatchInfo(NamedTuple):
    """One forward pass. Its tokens are packed in one dimension, sequence after sequence."""

    phase: Phase
    cos_sin: Tensor  # [tokens, 2, pairs] RoPE's cosines and sines at the tokens' positions.
    attention: Sequence[AttentionMetadata]  # Per cache group.
    states: Sequence[StateMetadata] = ()  # Per group of recurrent layers.
    # A decode step that shares a prefill's pass. Its tokens come before those described above.
    decodes: "BatchInfo | None" = None

    def to(self, device: torch.device) -> "BatchInfo":
        """Move what all layers read. A group's metadata is on its layers' device already."""
        decodes = self.decodes.to(device) if self.decodes else None
        return self._replace(cos_sin=self.cos_sin.to(device), decodes=decodes)


def pack_metadata(
    tables: Sequence[BlockTable],
    query_lens: np.ndarray,
    seq_lens: np.ndarray,
    window_starts: np.ndarray | None,
    num_padded: int,
) -> np.ndarray:
    """Lay out one group's `AttentionMetadata` for some steps, so that one copy uploads it.

    `seq_lens` and `window_starts` are [steps, tokens]. Returns [steps, size], with padding rows
    up to `num_padded` tokens.
    """
    pool, section = tables[0].pool, _section_size(num_padded)
    table_bounds = [0, *itertools.accumulate(len(table.blocks) for table in tables)]
    blocks = itertools.chain.from_iterable(table.blocks for table in tables)
    buffers = np.zeros((len(seq_lens), 4 * section + 2 + table_bounds[-1]), np.int64)
    num_tokens = seq_lens.shape[1]
    buffers[:, :num_tokens] = np.array(table_bounds[:-1]).repeat(query_lens)
    buffers[:, section : section + num_tokens] = seq_lens
    if window_starts is not None:
        buffers[:, 2 * section : 2 * section + num_tokens] = window_starts
    buffers[:, 3 * section + 1 : 3 * section + 1 + len(tables)] = query_lens.cumsum()
    buffers[:, 4 * section] = pool.block_size
    buffers[:, 4 * section + 2 :] = pool.addresses[np.fromiter(blocks, np.int64, table_bounds[-1])]
    return buffers


def view_metadata(
    buffer: Tensor,
    group: CacheGroup,
    num_padded: int,
    num_seqs: int,
    storage: Tensor | None = None,
    varlen: VarlenMetadata | None = None,
    num_kv_tokens: int = 0,
) -> AttentionMetadata:
    """View the device's copy of one step from `pack_metadata`."""
    section = _section_size(num_padded)
    table_starts, seq_lens, window_starts, cu_seqlens_q = buffer[: 4 * section].view(4, section)
    return AttentionMetadata(
        layout=group.layout,
        block_size=buffer[4 * section : 4 * section + 1],
        block_table=buffer[4 * section + 2 :],
        block_table_starts=table_starts[:num_padded],
        seq_lens=seq_lens[:num_padded],
        window_starts=None if group.spec.sliding_window is None else window_starts[:num_padded],
        cu_seqlens_q=cu_seqlens_q[: num_seqs + 1],
        storage=storage,
        varlen=varlen,
        num_kv_tokens=num_kv_tokens,
    )


def pack_states(
    tables: Sequence[StateTable],
    begins: Sequence[int],
    query_lens: np.ndarray,
    num_steps: int,
    num_padded: int,
) -> np.ndarray:
    """Lay out one group's `StateMetadata`: [steps, size], for up to `num_padded` sequences."""
    section, count = _section_size(num_padded), len(tables)
    # Steps alternate between two blocks, so three lengths name them all.
    blocks = [
        [table.block_at(begin + step * query_len) for step in range(min(num_steps, 2) + 1)]
        for table, begin, query_len in zip(tables, begins, query_lens.tolist(), strict=True)
    ]
    turns = [0, *(1 + step % 2 for step in range(num_steps))]
    addresses = np.append(tables[0].pool.addresses, 0)[blocks].T[turns]  # `NO_BLOCK` gives 0.
    buffers = np.zeros((num_steps, 3 * section), np.int64)
    buffers[:, :count], buffers[:, section : section + count] = addresses[:-1], addresses[1:]
    buffers[:, 2 * section + 1 : 2 * section + 1 + count] = query_lens.cumsum()
    return buffers


def view_states(
    buffer: Tensor, group: StateGroup, num_padded: int, storage: Tensor | None = None
) -> StateMetadata:
    """View the device's copy of one step from `pack_states`."""
    section = _section_size(num_padded)
    sources, targets, cu_seqlens_q = buffer[: 3 * section].view(3, section)
    return StateMetadata(
        group.layout,
        sources[:num_padded],
        targets[:num_padded],
        cu_seqlens_q[: num_padded + 1],
        storage,
    )


def _section_size(num_tokens: int) -> int:
    """Return an even size, since Triton compiles anew for a pointer not aligned to 16 bytes."""
    return num_tokens // 2 * 2 + 2
