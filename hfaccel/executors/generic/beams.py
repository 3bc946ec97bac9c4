"""Reorders a dense cache between the steps of a beam search, without leaving its buffers."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hfaccel.executors.generic.dense_cache import DenseCache, halves_of
from hfaccel.executors.generic.dense_kv import DenseKV
from hfaccel.executors.generic.rewrites import FLOATS
from hfaccel.guards import is_foreign
from hfaccel.kernels.attention.dense_beams import MAX_BEAMS, reorder_beams, reorder_beams_reference
from hfaccel.kernels.runtime import launching_on, triton_runs_on, upload

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class _Group(NamedTuple):
    """Buffers of one layout, which hold equally many columns."""

    first: DenseKV
    buffers: list[Tensor]
    addresses: Tensor


class BeamOrder:
    def __init__(self, dense: DenseCache, num_beams: int) -> None:
        self._dense = dense
        self._num_beams = num_beams
        self._groups: list[_Group] = []
        self._layers: list[DenseKV] | None = None  # Those of the graph that the groups suit.
        self._is_plain = all(type(half) is DynamicCache for half in halves_of(dense.cache))
        self._is_plain &= not any(
            is_foreign(x.reorder_cache) for x in dense.holders() if hasattr(x, "reorder_cache")
        )

    def reorder(self, rows: Tensor) -> None:
        """Do what the cache's `reorder_cache` does. Each row's parent is of its own prompt."""
        dense = self._dense
        if dense.stepping is None or dense.stepping is not self._layers:
            self._reorder_layers(rows)
        for first, buffers, addresses in self._groups:
            device = addresses.device
            has_kernel = buffers[0].dtype in FLOATS and self._num_beams <= MAX_BEAMS
            has_kernel &= triton_runs_on(device)
            reorder = reorder_beams if has_kernel else reorder_beams_reference
            num_columns = first.end + dense.num_unshown
            with launching_on(device):
                reorder(buffers, addresses, rows.to(device), self._num_beams, num_columns)

    def _reorder_layers(self, rows: Tensor) -> None:
        """Reorder all that is not in buffers, and sort those into groups."""
        dense = self._dense
        stepping = dense.stepping
        cross = dense.cross
        in_buffers = [kv for kv in dense.filled_layers() if self._is_plain and _is_in_buffers(kv)]
        alike: dict[Any, list[tuple[DenseKV, Tensor]]] = defaultdict(list)
        for kv in in_buffers:
            for buffer in kv.buffers:
                layout = (buffer.device, buffer.dtype, buffer.shape)
                alike[kv.window, kv.end, layout].append((kv, buffer))
        self._groups = [_group(members) for members in alike.values()]

        others = [dense.own]
        if self._is_plain:
            done = {kv.layer for kv in in_buffers}
            others = [layer for layer in dense.own.layers if layer not in done]
        if cross and not (self._is_plain and cross.repeats % self._num_beams == 0):
            cross.show_every_row()
            others.append(cross.cache)
        for holder in others:
            holder.reorder_cache(rows)
        # If only the buffers' contents change, a graph's next step needs to know nothing of this.
        dense.stepping = self._layers = None if others else stepping


def _group(members: list[tuple[DenseKV, Tensor]]) -> _Group:
    buffers = [buffer for _, buffer in members]
    addresses = np.array([buffer.data_ptr() for buffer in buffers])
    return _Group(members[0][0], buffers, upload(addresses, buffers[0].device))


def _is_in_buffers(kv: DenseKV) -> bool:
    return type(kv.layer) in _PLAIN_LAYERS and kv.is_in_place
