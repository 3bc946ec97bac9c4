"""Decides whether one of transformers' caches suits the model and the call."""

from typing import Any

import torch
from transformers import DynamicCache, StaticCache, cache_utils

from hfaccel.cache.spec import CacheSpec, StateSpec, specs_by_layer, state_specs_by_layer
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.patches.cache.dense_copies import is_dummy
from hfaccel.patches.cache.paged_cache import PagedCache

_DYNAMIC_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_STATIC_LAYERS = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)


def check_cache(cache: Any, executor: Executor, rows: int | None, max_columns: int) -> int:
    """Check that the cache suits the model and the call. Returns how many columns it holds."""
    past = int(cache.get_seq_length())
    batch = None
    if type(cache) is PagedCache:
        batch = cache.batch
        cache = cache.dense
    if past and executor.rounds_kv and not (batch is not None and executor.suits(batch.kv_cache)):
        raise Unsupported("the model rounds its cache to FP8, and this one was filled otherwise")
    # A rank of a pipeline has only some of the layers.
    specs = specs_by_layer(executor.cache_groups)
    states = state_specs_by_layer(executor.state_groups)
    _check_classes(cache, specs, states)

    count = sum(not is_dummy(layer) for layer in cache.layers)
    end = max([*specs, *states]) + 1
    fits = count == end or (count > end and executor.ranks.pipeline is not None)
    fits |= not (count or states or (past and batch is None))
    if batch is not None:
        paged_specs = specs_by_layer(batch.kv_cache.groups)
        fits &= rows in (None, len(batch)) and _head_shapes(paged_specs) == _head_shapes(specs)
        fits &= batch.kv_cache.state_groups == executor.state_groups
    for number, layer in enumerate(cache.layers):
        if number in specs:
            fits &= _has_room(layer, specs[number], max_columns)
            fits = fits and (
                batch is not None or _kv_fits(layer, specs[number], executor, rows, past)
            )
        elif number in states:
            fits = fits and (batch is not None or _state_fits(layer, states[number], rows, past))
    if not fits:
        raise Unsupported("the cache does not fit this model, batch or length")
    return past


def _check_classes(cache: Any, specs: dict[int, CacheSpec], states: dict[int, StateSpec]) -> None:
    kinds = {DynamicCache: _DYNAMIC_LAYERS, StaticCache: _STATIC_LAYERS}.get(type(cache))

    def is_expected(number: int, layer: Any) -> bool:
        if number in states:
            return type(layer) is cache_utils.LinearAttentionLayer
        return type(layer) in (kinds or ()) or (is_dummy(layer) and number not in specs)

    if kinds is None or not all(is_expected(*pair) for pair in enumerate(cache.layers)):
        raise Unsupported(f"the cache is a {type(cache).__name__} with layers of its own kind")
    if cache.offloading:
        raise Unsupported("the cache is offloaded")
    if any(cache.layers[number].record_past for number in states if number < len(cache.layers)):
        raise Unsupported("the cache records past states, which recurrent layers do not keep")


def _has_room(layer: Any, spec: CacheSpec, max_columns: int) -> bool:
    """Whether the layer keeps every column that attention will read."""
    is_static = type(layer) in _STATIC_LAYERS
    if is_static and not (layer.is_sliding and layer.max_cache_len == spec.sliding_window):
        return layer.max_cache_len >= max_columns - 1
    if not layer.is_sliding:
        return True
    window = layer.get_max_length()
    # A window that the model ignores, left over in its config, still makes the cache slide.
    if spec.sliding_window is None and window < max_columns:
        raise Unsupported(
            f"the cache slides after {window} tokens, unlike the model's attention;"
            " set config.sliding_window = None"
        )
    return spec.sliding_window in (None, window)


def _kv_fits(layer: Any, spec: CacheSpec, executor: Executor, rows: int | None, past: int) -> bool:
    if not (past or layer.is_initialized and layer.keys.ndim == 4):
        return True
    if int(layer.get_seq_length()) != past:
        return False
    sizes = (spec.latent_dim or spec.head_dim, spec.head_dim - (spec.latent_dim or 0))
    return all(
        (side.dtype, side.device) == (executor.dtype, spec.device)
        and (*side.shape[:2], side.shape[3]) == (rows or len(side), spec.num_kv_heads, size)
        for side, size in zip((layer.keys, layer.values), sizes, strict=True)
    )


def _state_fits(layer: Any, spec: StateSpec, rows: int | None, past: int) -> bool:
    if layer.number_of_states != 1 or layer.has_previous_state[0] != bool(past):
        return False
    conv = layer.conv_states[0]
    recurrent = layer.recurrent_states[0]
    if conv is None or recurrent is None:
        return not past
    num_heads, num_value_heads, key_dim, value_dim, conv_size = spec[:5]
    channels = 2 * num_heads * key_dim + num_value_heads * value_dim
    rows = rows or len(conv)
    return (
        conv.shape == (rows, channels, conv_size)
        and recurrent.shape == (rows, num_value_heads, key_dim, value_dim)
        and (recurrent.dtype, recurrent.device) == (torch.float32, spec.device)
    )


def _head_shapes(specs: dict[int, CacheSpec]) -> dict[int, tuple[Any, ...]]:
    return {layer: (x.num_kv_heads, x.head_dim, x.device) for layer, x in specs.items()}
