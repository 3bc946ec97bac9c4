"""Copies between blocks and transformers' own caches: [rows, num_kv_heads, columns, head_dim]."""

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from hfaccel.cache.block_pool import NO_BLOCK
from hfaccel.cache.block_table import BlockTable, allocate_slots
from hfaccel.cache.spec import specs_by_layer
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import upload
from hfaccel.patches.padded_batch import PaddedBatch


def copy_from_dense(dense: Cache, mask: np.ndarray, batch: PaddedBatch) -> None:
    """Fill an empty batch with the columns of `dense` that `mask` keeps."""
    batch.append(mask)
    if not mask.any():
        return
    num_columns, tokens = mask.shape[1], mask.cumsum(1) - 1
    ends = batch.tokens_before(num_columns).tolist()
    for sequence, end in zip(batch.sequences, ends, strict=True):
        sequence.seq_len = end

    for group, pool in enumerate(batch.kv_cache.pools):
        tables = [sequence.block_tables[group] for sequence in batch.sequences]
        layers = [dense.layers[number] for number in pool.group.layers]
        # A sliding layer holds only its last columns, and a static one has room to spare.
        firsts = [max(num_columns - layer.keys.shape[2], 0) for layer in layers]
        allocate_slots(tables, batch.tokens_before(min(firsts)).tolist(), ends)
        for first in set(firsts):
            rows, columns = np.nonzero(mask[:, first:])
            if not len(rows):
                continue
            held = tokens[rows, first + columns]
            slots = pool.locate(_stacked(tables)[rows, held // BLOCK_SIZE], held % BLOCK_SIZE)
            row, column = upload(np.stack([rows, columns]), pool.layout.device)
            for index, layer in enumerate(layers):
                if firsts[index] == first:
                    pool.write(index, 0, slots, layer.keys[row, :, column])
                    pool.write(index, 1, slots, layer.values[row, :, column])


def extend_dense(dense: Cache, batch: PaddedBatch, first: int, dtype: torch.dtype) -> None:
    """Append the columns from `first` on. Padding and evicted tokens become zeros."""
    mask = batch.mask[:, first:]
    if not mask.size:
        return
    tokens = (batch.tokens_before(first)[:, None] + mask.cumsum(1) - 1) * mask

    def append(number: int, states: Tensor) -> None:
        # An earlier attempt may have run out of memory after some of the layers.
        keys, values = states[:, :, int(dense.get_seq_length(number)) - first :].transpose(2, 3)
        dense.update(keys, values, number)

    for group, pool in enumerate(batch.kv_cache.pools):
        layout, tables = pool.layout, [x.block_tables[group] for x in batch.sequences]
        stacked = _stacked(tables, int(tokens.max()) // BLOCK_SIZE + 1)
        blocks = np.where(mask, np.take_along_axis(stacked, tokens // BLOCK_SIZE, 1), NO_BLOCK)
        shape = (2, *mask.shape, layout.num_kv_heads, layout.head_dim)
        absent = upload(blocks == NO_BLOCK, layout.device)[:, :, None, None]
        slots = pool.locate(blocks, tokens % BLOCK_SIZE) if pool.capacity else None
        for index, number in enumerate(pool.group.layers):
            states = absent.new_zeros(shape) if slots is None else pool.read(index, slots)
            append(number, states.masked_fill_(absent, 0).to(dtype))

    # Layers on other ranks of a pipeline get one number per column, so that lengths agree.
    stand_in = torch.zeros(len(mask), 1, mask.shape[1], 1, dtype=dtype, device=layout.device)
    own_layers = specs_by_layer(batch.kv_cache.groups)
    for number in range(len(dense.layers)):
        if number not in own_layers:
            dense.update(stand_in, stand_in, number)


def _stacked(tables: list[BlockTable], min_blocks: int = 1) -> np.ndarray:
    """Return the tables as one array, [rows, blocks]."""
    count = max(min_blocks, *(len(table.blocks) for table in tables))
    return np.array([table.blocks + [NO_BLOCK] * (count - len(table.blocks)) for table in tables])
