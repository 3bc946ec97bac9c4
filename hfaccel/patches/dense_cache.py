"""Copies between pages and transformers' own caches: [rows, num_kv_heads, columns, head_dim]."""

import numpy as np
import torch
from transformers import Cache

from hfaccel.cache.batch_info import upload
from hfaccel.cache.block_pool import KVPool
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.patches.padded_batch import NO_BLOCK, Sequences


def read_dense(dense: Cache, mask: np.ndarray, pool: KVPool) -> Sequences:
    """Page the columns of `dense` that `mask` keeps. `pool` is empty."""
    sequences = Sequences(pool, len(mask))
    columns = mask.shape[1]
    sequences.stage(mask)
    sequences.advance(columns)
    if not mask.any():
        return sequences
    # A sliding layer holds only its last columns, and a static one has room to spare.
    firsts = [max(columns - layer.keys.shape[2], 0) for layer in dense.layers]
    every = np.arange(len(mask))
    begins, ends = (sequences.entries_before(every, column) for column in (min(firsts), columns))
    sequences.reserve(every, begins, np.maximum(ends, begins + 1))

    for first in set(firsts):
        rows, held = np.nonzero(mask[:, first:])
        entries = sequences.entries_before(rows, first + held)
        places = np.stack(
            [rows, held, sequences.tables[rows, entries // BLOCK_SIZE], entries % BLOCK_SIZE]
        )
        for part in pool.parts:
            (slab,), shape = part.tensors, part.shape
            row, column, block, entry = upload(places, shape.device)
            for index, number in enumerate(shape.model_layers):
                if firsts[number] != first:
                    continue
                layer = dense.layers[number]
                for side, states in enumerate((layer.keys, layer.values)):
                    stored = shape.encode(states[row, :, column], index, side)
                    slab[block, index, side, :, entry] = stored
    return sequences


def extend_dense(dense: Cache, sequences: Sequences, first: int, dtype: torch.dtype) -> None:
    """Append the columns from `first` on. Padding and forgotten entries become zeros."""
    pool, mask = sequences.pool, sequences.mask[:, first:]
    if not mask.size:
        return
    rows = np.arange(len(sequences))[:, None]
    entries = sequences.entries_before(rows, np.arange(first, sequences.columns)) * mask
    blocks = np.where(mask, sequences.tables[rows, entries // BLOCK_SIZE], NO_BLOCK)
    for part in pool.parts:
        block, entry = upload(np.stack([blocks, entries % BLOCK_SIZE]), part.shape.device)
        absent = (block == NO_BLOCK)[:, :, None, None]
        for index, number in enumerate(part.shape.model_layers):
            states = part.read(index, block, entry).masked_fill_(absent, 0).to(dtype)
            # An earlier attempt may have run out of memory after some of the layers.
            keys, values = states[:, :, int(dense.get_seq_length(number)) - first :].transpose(2, 3)
            dense.update(keys, values, number)

    # Layers on other ranks of a pipeline get one number per column, so that lengths agree.
    stand_in = keys.new_zeros(len(mask), 1, mask.shape[1], 1)
    for number in range(len(dense.layers)):
        if not any(number in shape.model_layers for shape in pool.shapes):
            dense.update(stand_in, stand_in, number)
