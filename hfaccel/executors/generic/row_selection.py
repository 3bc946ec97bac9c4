"""Makes a cache from some rows of others, so that rows can leave and join a padded batch."""

import copy
from typing import Any, NamedTuple

from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from hfaccel.executors.generic.dense_cache import halves_of, states_of

# Layers whose tensors all have the rows first, and whose columns are in `keys` and `values` alone.
_KNOWN_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


class Rows(NamedTuple):
    cache: Any
    rows: Tensor


def can_select(cache: Any) -> bool:
    halves = halves_of(cache)
    return all(type(half) is DynamicCache for half in halves) and all(
        type(layer).__name__ in _KNOWN_LAYERS and type(layer).__module__ == DynamicCache.__module__
        for half in halves
        for layer in half.layers
    )


def select_rows(parts: list[Rows], num_columns: int, consumes: bool) -> Any:
    """Return a cache of these rows, whose last columns line up. Any before them are zeros.

    If it `consumes` the parts, each of their layers is freed as soon as it has been read.
    """
    cache = copy.copy(parts[0].cache)
    if type(cache) is EncoderDecoderCache:
        own, cross = ([Rows(halves_of(x.cache)[half], x.rows) for x in parts] for half in (0, 1))
        source_columns = cache.cross_attention_cache.get_seq_length()
        cache.self_attention_cache = select_rows(own, num_columns, consumes)
        cache.cross_attention_cache = select_rows(cross, source_columns, consumes)
        cache.is_updated = dict(cache.is_updated)
        return cache
    cache.layers = []
    indices = [part.rows for part in parts]
    for layers in zip(*(part.cache.layers for part in parts), strict=True):
        cache.layers.append(_select_layer(layers, indices, num_columns))
        for layer in layers if consumes else ():
            vars(layer).clear()
    return cache


def aligned(tensors: list[Tensor], indices: list[Tensor], size: int, dim: int) -> Tensor:
    """Join the tensors' chosen rows, with their last `size` places along `dim`."""
    shape = [sum(map(len, indices)), *tensors[0].shape[1:]]
    shape[dim] = size
    joined = tensors[0].new_zeros(shape)
    for target, tensor, index in zip(
        joined.split([*map(len, indices)]), tensors, indices, strict=True
    ):
        count = min(size, tensor.shape[dim])
        source = tensor.narrow(dim, tensor.shape[dim] - count, count)
        target.narrow(dim, size - count, count).copy_(source[index.to(source.device)])
    return joined


def _select_layer(layers: tuple[Any, ...], indices: list[Tensor], num_columns: int) -> Any:
    new = object.__new__(type(layers[0]))
    vars(new).update({k: x.copy() if type(x) is dict else x for k, x in vars(layers[0]).items()})
    for (holder, key), *places in zip(states_of(new), *map(states_of, layers), strict=True):
        states = [own[name] for own, name in places]
        if states[0].ndim:
            holder[key] = aligned(states, indices, states[0].shape[-1], -1)
        else:  # A count or a constant.
            holder[key] = states[0].clone()
            if key == "cumulative_length_linear":
                holder[key].fill_(num_columns)
    if getattr(vars(new).get("keys"), "ndim", 0) == 4:
        size = num_columns
        if new.is_sliding:
            new.cumulative_length = num_columns
            size = min(size, new.sliding_window - 1)
        new.keys = aligned([x.keys for x in layers], indices, size, 2)
        new.values = aligned([x.values for x in layers], indices, size, 2)
    return new
