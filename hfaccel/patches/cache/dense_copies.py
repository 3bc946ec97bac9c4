"""Copies between blocks and transformers' own caches: [rows, num_kv_heads, columns, head_dim].

Latent attention keeps its latent in the place of keys, and its RoPE key in that of values.
"""

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from hfaccel.cache.block_table import BlockTable, allocate_slots
from hfaccel.cache.slab_pool import NO_BLOCK
from hfaccel.cache.spec import specs_by_layer, state_specs_by_layer
from hfaccel.engine.sequence import UNKNOWN_ID
from hfaccel.executors.generic.dense_cache import states_of
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.runtime import upload
from hfaccel.patches.cache.padded_batch import PaddedBatch


def copy_from_dense(dense: Cache, mask: np.ndarray, batch: PaddedBatch) -> None:
    """Fill an empty batch with the columns of `dense` that `mask` keeps."""
    batch.append(mask)
    if not mask.any():
        return
    num_columns = mask.shape[1]
    tokens = mask.cumsum(1) - 1
    ends = batch.tokens_before(num_columns).tolist()
    for sequence, end in zip(batch.sequences, ends, strict=True):
        sequence.give(np.full(end, UNKNOWN_ID), np.arange(end))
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
                    sides = [layer.keys[row, :, column], layer.values[row, :, column]]
                    sides = [torch.cat(sides, -1)] if pool.layout.latent_dim else sides
                    for side, states in enumerate(sides):
                        pool.write(index, side, slots, states)
    _copy_states_from_dense(dense, batch)


def extend_dense(dense: Cache, batch: PaddedBatch, first: int, dtype: torch.dtype) -> None:
    """Append the columns from `first` on. Padding and absent tokens become zeros."""
    mask = batch.mask[:, first:]
    if not mask.size:
        return
    tokens = (batch.tokens_before(first)[:, None] + mask.cumsum(1) - 1) * mask
    mask = mask & (tokens < np.array([[sequence.seq_len] for sequence in batch.sequences]))

    def append(number: int, states: Tensor, latent_dim: int | None) -> None:
        # An earlier attempt may have run out of memory after some of the layers.
        sides = states[:, :, int(dense.get_seq_length(number)) - first :].transpose(2, 3)
        keys, values = sides[0].tensor_split([latent_dim], -1) if latent_dim else sides
        dense.update(keys, values, number)

    for group, pool in enumerate(batch.kv_cache.pools):
        layout = pool.layout
        tables = [x.block_tables[group] for x in batch.sequences]
        stacked = _stacked(tables, int(tokens.max()) // BLOCK_SIZE + 1)
        blocks = np.where(mask, np.take_along_axis(stacked, tokens // BLOCK_SIZE, 1), NO_BLOCK)
        shape = (layout.num_sides, *mask.shape, layout.num_kv_heads, layout.head_dim)
        absent = upload(blocks == NO_BLOCK, layout.device)[:, :, None, None]
        slots = pool.locate(blocks, tokens % BLOCK_SIZE) if pool.capacity else None
        for index, number in enumerate(pool.group.layers):
            states = absent.new_zeros(shape) if slots is None else pool.read(index, slots)
            append(number, states.masked_fill_(absent, 0).to(dtype), layout.latent_dim)
    _copy_states_to_dense(dense, batch, dtype)

    # Layers on other ranks of a pipeline get one number per column, so that lengths agree.
    stand_in = torch.zeros(len(mask), 1, mask.shape[1], 1, dtype=dtype, device=layout.device)
    cache = batch.kv_cache
    own_layers = {*specs_by_layer(cache.groups), *state_specs_by_layer(cache.state_groups)}
    for number, layer in enumerate(dense.layers):
        if number not in own_layers and not is_dummy(layer):
            dense.update(stand_in, stand_in, number)


def is_dummy(layer: object) -> bool:
    """Whether it holds the place of a layer that reads another's KV. Older releases have none."""
    return type(layer).__name__ == "DummyLayer"


def _copy_states_from_dense(dense: Cache, batch: PaddedBatch) -> None:
    for group, pool in enumerate(batch.kv_cache.state_pools):
        blocks = pool.allocate(len(batch))
        for index, number in enumerate(pool.group.layers):
            layer = dense.layers[number]
            pool.write(index, layer.conv_states[0], layer.recurrent_states[0])
        for sequence, block in zip(batch.sequences, blocks, strict=True):
            sequence.states[group].blocks[sequence.seq_len] = block


def _copy_states_to_dense(dense: Cache, batch: PaddedBatch, dtype: torch.dtype) -> None:
    for group, pool in enumerate(batch.kv_cache.state_pools):
        blocks = np.array([x.states[group].block_at(x.seq_len) for x in batch.sequences])
        for index, number in enumerate(pool.group.layers):
            layer: LinearAttentionLayer = dense.layers[number]
            # Passes write to states in place, so those must not take on the reader's mode.
            is_inference = any(x[key].is_inference() for x, key in states_of(layer))
            with torch.inference_mode(is_inference), torch.no_grad():
                conv, recurrent = pool.read(index, blocks)
                layer.update_conv_state(conv.to(dtype), conv_kernel_size=conv.shape[-1])
                layer.update_recurrent_state(recurrent.contiguous())
                if hasattr(layer, "cumulative_length_linear"):
                    layer.cumulative_length_linear.fill_(batch.num_columns)


def _stacked(tables: list[BlockTable], min_blocks: int = 1) -> np.ndarray:
    """Return the tables as one array, [rows, blocks]."""
    count = max(min_blocks, *(len(table.blocks) for table in tables))
    return np.array([table.blocks + [NO_BLOCK] * (count - len(table.blocks)) for table in tables])
