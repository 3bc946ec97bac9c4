"""The description of one forward pass, built once on the host and passed down."""

import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.recurrent_state import StateTable
from hfaccel.cache.spec import CacheGroup, StateGroup
from hfaccel.kernels.attention.paged_kv import AttentionMetadata, SharedPrefixes, VarlenMetadata
from hfaccel.kernels.delta_rule.state import StateMetadata
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.runtime import upload


class Phase(enum.Enum):
    PREFILL = enum.auto()  # Any number of new tokens per sequence.
    VERIFY = enum.auto()  # A few, such as drafts to check.
    DECODE = enum.auto()  # One.


class BatchInfo(NamedTuple):
    """One forward pass. Its tokens are packed in one dimension, sequence after sequence."""

    phase: Phase
    cos_sin: Tensor  # [tokens, 2, pairs] RoPE's cosines and sines at the tokens' positions.
    attention: Sequence[AttentionMetadata]  # Per cache group.
    states: Sequence[StateMetadata] = ()  # Per group of recurrent layers.
    # A decode step that shares a prefill's pass. Its tokens come before those described above.
    decodes: "BatchInfo | None" = None
    # [all tokens, layers, hidden_size] What images add to the outputs of the first layers.
    deep_features: Tensor | None = None

    def liveness(self, device: torch.device) -> Tensor:
        """Return [tokens] on the device: 0 for a graph's padding rows, and otherwise positive."""
        groups: list[AttentionMetadata | StateMetadata] = [*self.attention, *self.states]
        group = next(x for x in groups if x.layout.device == device)
        return group.seq_lens if isinstance(group, AttentionMetadata) else group.targets

    def to(self, device: torch.device) -> "BatchInfo":
        """Move what all layers read. A group's metadata is on its layers' device already."""
        decodes = self.decodes.to(device) if self.decodes else None
        return self._replace(cos_sin=self.cos_sin.to(device), decodes=decodes)

    def with_trees(self, trees: Mapping[torch.device, Trees]) -> "BatchInfo":
        """Say that the tokens are drafts. Each group takes the copy on its own device."""
        attention = [replace(x, trees=trees[x.layout.device]) for x in self.attention]
        states = [replace(x, trees=trees[x.layout.device], storage=None) for x in self.states]
        return self._replace(attention=attention, states=states)

    def with_lookaheads(self, counts: np.ndarray) -> "BatchInfo":
        """Let a prefill's tokens see so many later ones, [tokens, cache groups]."""
        attention = [
            replace(x, lookaheads=upload(own, x.layout.device), varlen=None) if own.any() else x
            for x, own in zip(self.attention, counts.T, strict=True)
        ]
        return self._replace(attention=attention)

    def with_padded_prompts(self) -> "BatchInfo":
        """Describe a graph's prefill. The copy has none of what the kernels derive."""
        count = len(self.cos_sin)
        return self._replace(attention=[replace(x, num_kv_tokens=count) for x in self.attention])

    def with_padded_keys(self, max_keys: int, groups: Sequence[CacheGroup]) -> "BatchInfo":
        """Describe a graph's step for the references. The copy has none of what they derive."""
        attention = [
            replace(metadata, max_keys=min(max_keys, group.spec.sliding_window or max_keys))
            for metadata, group in zip(self.attention, groups, strict=True)
        ]
        return self._replace(attention=attention, states=[replace(x) for x in self.states])


class MetadataParts(NamedTuple):
    """The order in which `AttentionMetadata`'s tensors are packed."""

    table_starts: Any
    seq_lens: Any
    window_starts: Any
    cu_seqlens_q: Any
    shared_lens: Any
    run_starts: Any
    run_ends: Any
    block_size: Any
    block_table: Any


_NUM_SECTIONS = 7  # The parts that have an entry for each token.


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
    pool = tables[0].pool
    num_tokens = seq_lens.shape[1]
    table_bounds = [0, *itertools.accumulate(len(table.blocks) for table in tables)]
    blocks = itertools.chain.from_iterable(table.blocks for table in tables)
    size = _NUM_SECTIONS * _section_size(num_padded) + 2 + table_bounds[-1]
    parts = split_metadata(buffers := np.zeros((len(seq_lens), size), np.int64), num_padded)
    parts.table_starts[:, :num_tokens] = np.array(table_bounds[:-1]).repeat(query_lens)
    parts.seq_lens[:, :num_tokens] = seq_lens
    if window_starts is not None:
        parts.window_starts[:, :num_tokens] = window_starts
    _fill_bounds(parts.cu_seqlens_q, query_lens)
    parts.block_size[:] = pool.block_size
    parts.block_table[:] = pool.addresses[np.fromiter(blocks, np.int64, table_bounds[-1])]
    return buffers


def split_metadata(buffer: Any, num_padded: int) -> MetadataParts:
    """View the parts of a packed array or tensor, along its last dimension."""
    size = _section_size(num_padded)
    end = _NUM_SECTIONS * size
    sections = (buffer[..., start : start + size] for start in range(0, end, size))
    return MetadataParts._make((*sections, buffer[..., end : end + 1], buffer[..., end + 2 :]))


def set_seq_lens(buffer: Tensor, group: CacheGroup, seq_lens: Tensor) -> None:
    """Put lengths that only the device knows into its copy of one step from `pack_metadata`."""
    count = len(seq_lens)
    parts = split_metadata(buffer, count)
    parts.seq_lens[:count] = seq_lens
    if window := group.spec.sliding_window:
        torch.clamp(parts.seq_lens[:count] - window, min=0, out=parts.window_starts[:count])


def view_metadata(
    buffer: Tensor,
    group: CacheGroup,
    num_padded: int,
    num_seqs: int,
    storage: Tensor | None = None,
    varlen: VarlenMetadata | None = None,
    num_kv_tokens: int = 0,
    shares_prefixes: bool = False,
) -> AttentionMetadata:
    """View the device's copy of one step from `pack_metadata`."""
    parts = split_metadata(buffer, num_padded)
    has_window = group.spec.sliding_window is not None
    shared = SharedPrefixes(parts.shared_lens, parts.run_starts, parts.run_ends)
    return AttentionMetadata(
        layout=group.layout,
        block_size=parts.block_size,
        block_table=parts.block_table,
        block_table_starts=parts.table_starts[:num_padded],
        seq_lens=parts.seq_lens[:num_padded],
        window_starts=parts.window_starts[:num_padded] if has_window else None,
        cu_seqlens_q=parts.cu_seqlens_q[: num_seqs + 1],
        storage=storage,
        varlen=varlen,
        num_kv_tokens=num_kv_tokens,
        shared=shared if shares_prefixes and not has_window else None,
    )


def pack_states(
    tables: Sequence[StateTable],
    begins: Sequence[int],
    query_lens: np.ndarray,
    num_steps: int,
    num_padded: int,
) -> np.ndarray:
    """Lay out one group's `StateMetadata`: [steps, size], for up to `num_padded` sequences."""
    section = _section_size(num_padded)
    count = len(tables)
    # Steps alternate between two blocks, so three lengths name them all.
    blocks = [
        [table.block_at(begin + step * query_len) for step in range(min(num_steps, 2) + 1)]
        for table, begin, query_len in zip(tables, begins, query_lens.tolist(), strict=True)
    ]
    turns = [0, *(1 + step % 2 for step in range(num_steps))]
    addresses = np.append(tables[0].pool.addresses, 0)[blocks].T[turns]  # `NO_BLOCK` gives 0.
    buffers = np.zeros((num_steps, 3 * section), np.int64)
    buffers[:, :count] = addresses[:-1]
    buffers[:, section : section + count] = addresses[1:]
    _fill_bounds(buffers[:, 2 * section :], query_lens)
    return buffers


def pack_node_states(sources: np.ndarray, states: Tensor, num_padded: int) -> np.ndarray:
    """As `pack_states`, for drafts. Each reads an address, and writes its block of `states`."""
    buffer = np.zeros((3, _section_size(num_padded)), np.int64)
    buffer[0, : len(states)] = sources
    buffer[1, : len(states)] = states.data_ptr() + np.arange(len(states)) * states[0].nbytes
    return buffer.ravel()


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


def _fill_bounds(cu_seqlens_q: np.ndarray, query_lens: np.ndarray) -> None:
    """Fill zeros [steps, section]. The sequences that pad a graph have no queries."""
    ends = query_lens.cumsum()
    cu_seqlens_q[:, 1:] = ends[-1]
    cu_seqlens_q[:, 1 : 1 + len(ends)] = ends


def _section_size(num_tokens: int) -> int:
    """Return an even size, since Triton compiles anew for a pointer not aligned to 16 bytes."""
    return num_tokens // 2 * 2 + 2
