"""The generic executor's KV: buffers with room to grow, behind one of transformers' own caches.

The cache's layers stay transformers' own and always hold the right tensors, as views of the
buffers. So whatever reads, reorders or crops the cache needs to know nothing of this.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import EncoderDecoderCache

from hfaccel.executors.generic.cross_kv import CrossKV
from hfaccel.executors.generic.dense_kv import KV_NAMES, DenseKV, has_plain_kv

_LENT = WeakIdKeyDictionary()  # By a layer's keys: their buffers, and a reference to its values.


def halves_of(cache: Any) -> tuple[Any, ...]:
    """Return the cache of the decoder's own tokens, and then any of cross-attention."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)


def states_of(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    attributes = vars(layer)
    holders = (attributes, *(x for x in attributes.values() if type(x) is dict))
    places = ((holder, key) for holder in holders for key in holder)
    return [(x, key) for x, key in places if isinstance(x[key], Tensor) and key not in KV_NAMES]


def held_bytes(cache: Any) -> int:
    """Count the memory behind a cache's layers, with any spare room."""
    layers = (layer for half in halves_of(cache) for layer in getattr(half, "layers", ()))
    values = [x for layer in layers for x in vars(layer).values()]
    values += [item for x in values if type(x) is dict for item in x.values()]
    storages = (x.untyped_storage() for x in values if type(x) is Tensor and x.ndim > 1)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class DenseCache:
    """The buffers behind all of a cache's layers, for one `generate()` call."""

    def __init__(self, cache: Any, max_columns: int) -> None:
        self.cache = cache
        self.max_columns = max_columns
        self.own, *cross = halves_of(cache)  # `own` has the decoder's tokens.
        self.cross = CrossKV(cross[0]) if cross else None
        self._by_layer: dict[Any, DenseKV] = {}
        # Set by a graph's step, until anything else looks at the layers. Meanwhile further steps
        # may follow, whose columns the layers do not show yet.
        self.stepping: list[DenseKV] | None = None
        self.num_unshown = 0

    def settle(self) -> None:
        """Let the layers show all that steps have written."""
        layers = self.stepping
        count = self.num_unshown
        self.stepping = None
        self.num_unshown = 0
        for kv in layers if layers and count else ():
            kv.advance(count)

    def holders(self) -> list[Any]:
        """List the cache, its halves and their layers."""
        self.settle()
        halves = halves_of(self.cache)
        outer = [self.cache] if self.cross else []
        return [*outer, *halves, *(layer for half in halves for layer in half.layers)]

    @property
    def was_used(self) -> bool:
        return any(kv.was_used for kv in self._by_layer.values())

    def layers(self) -> list[DenseKV]:
        """List the layers that have plain keys and values, as the cache is now."""
        self.settle()
        found = []
        for layer in filter(has_plain_kv, self.own.layers):
            if layer not in self._by_layer:
                self._by_layer[layer] = DenseKV(layer, self.max_columns)
            found.append(self._by_layer[layer])
        return found

    def filled_layers(self) -> list[DenseKV]:
        """List those that the model has written to. One that shares another's KV stays empty."""
        return [kv for kv in self.layers() if getattr(kv.layer.keys, "ndim", 0) == 4]

    def states(self) -> list[tuple[dict[Any, Any], Any]]:
        """Find the layers' other tensors, such as recurrent states, each as a dict and its key."""
        return [place for layer in self.own.layers for place in states_of(layer)]

    @contextmanager
    def growing_in_place(self) -> Iterator[None]:
        if self.cross:
            self.cross.show_every_row()
        with ExitStack() as stack:
            for kv in self.layers():
                stack.enter_context(kv.growing_in_place())
            yield

    def can_rewind(self) -> bool:
        """Whether a step can be taken back: it has only added a column to each layer."""
        layers = self.layers()
        has_only_kv = len(layers) == len(self.own.layers) and not self.states()
        return has_only_kv and not any(kv.window for kv in layers)

    def rewind(self, num_columns: int) -> None:
        """Hide the last columns. See `can_rewind`."""
        for kv in self.filled_layers() if num_columns > 0 else ():
            kv.reserve(0)
            kv.rewind(kv.end - num_columns)

    def lend(self) -> None:
        """End a call, and leave the spare room to the next that finds these very tensors."""
        self.settle()
        for kv in self._by_layer.values():
            if kv.window or not kv.is_in_place:  # A window's buffers are written over.
                kv.compact()
            elif kv.buffers:
                _LENT[kv.layer.keys] = (kv.buffers, weakref.ref(kv.layer.values))

    def reclaim(self) -> None:
        """Go on in the buffers that `lend` has left. Only one call can, so branches get copies."""
        for kv in self.filled_layers():
            buffers, values = _LENT.pop(kv.layer.keys, ((), lambda: None))
            is_alike = buffers and buffers[0].is_inference() == torch.is_inference_mode_enabled()
            if is_alike and values() is kv.layer.values:
                kv.end = kv.layer.keys.shape[2]
                kv.move_to(buffers)

    def forget(self) -> None:
        """Leave the buffers to the layers alone, so that each is freed with its layer."""
        self.settle()
        self._by_layer.clear()
        if self.cross:
            self.cross.forget()

    def empty(self) -> None:
        """Free the cache, which nobody will read again."""
        self.forget()
        for half in halves_of(self.cache):
            half.layers = []

    def compact(self) -> None:
        self.settle()
        for kv in self._by_layer.values():
            kv.compact()
        if self.cross:
            self.cross.compact()
