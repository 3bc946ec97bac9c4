"""Turns a batch's sequences into the arrays that describe its tokens to the kernels."""

import numpy as np
from torch import Tensor

from hfaccel.cache.batch_info import pack_states, view_states
from hfaccel.engine.runner import Batch
from hfaccel.kernels.attention.paged_kv import VarlenMetadata
from hfaccel.kernels.delta_rule.state import StateMetadata
from hfaccel.kernels.runtime import joined_ranges, upload


def upload_states(batch: Batch, num_padded: int) -> list[Tensor]:
    uploaded = []
    for group in range(len(batch.sequences[0].states)):
        tables = [sequence.states[group] for sequence in batch.sequences]
        begins = [sequence.seq_len for sequence in batch.sequences]
        packed = pack_states(tables, begins, batch.query_lens, batch.num_steps, num_padded)
        uploaded.append(upload(packed, tables[0].pool.layout.device))
    return uploaded


def states_of(batch: Batch, buffers: list[Tensor], count: int) -> list[StateMetadata]:
    return [
        view_states(buffer, table.pool.group, count, table.pool.storage)
        for buffer, table in zip(buffers, batch.sequences[0].states, strict=True)
    ]


def next_positions(batch: Batch) -> np.ndarray:
    return np.array([x.position_of(x.seq_len) for x in batch.sequences])


def new_positions(batch: Batch) -> np.ndarray:
    pairs = zip(batch.sequences, batch.query_lens.tolist(), strict=True)
    return np.concatenate([x.positions_of(x.seq_len, x.seq_len + count) for x, count in pairs])


def token_seq_lens(batch: Batch) -> np.ndarray:
    """Return each token's sequence length, itself included: [steps, tokens]."""
    seq_lens = np.array([sequence.seq_len + 1 for sequence in batch.sequences])
    if max(batch.query_lens.tolist()) > 1:
        seq_lens = joined_ranges(seq_lens, batch.query_lens)
    return seq_lens + np.arange(batch.num_steps)[:, None]


def window_starts(batch: Batch, seq_lens: np.ndarray, window: int | None) -> np.ndarray | None:
    if window is None:
        return None
    starts = np.maximum(seq_lens - window, 0)
    begin = 0
    for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
        if sequence.gaps:
            own = slice(begin, begin + count)
            starts[:, own] = sequence.window_starts(seq_lens[:, own] - 1, window)
        begin += count
    return starts


def varlen_metadata(batch: Batch, window: int | None) -> VarlenMetadata | None:
    """Describe the batch for FlashAttention, which can read neither context nor gaps."""
    if any(x.seq_len or (window is not None and x.gaps) for x in batch.sequences):
        return None
    return VarlenMetadata(int(batch.query_lens.max()), window)
