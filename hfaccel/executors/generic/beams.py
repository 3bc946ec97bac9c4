"""Reorders a dense cache between the steps of a beam search, without leaving its buffers."""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hfaccel.executors.generic.dense_cache import DenseCache, DenseKV, halves_of
from hfaccel.executors.generic.rewrites import FLOATS
from hfaccel.guards import is_foreign
from hfaccel.kernels.attention.dense_beams import MAX_BEAMS, reorder_beams, reorder_beams_reference
from hfaccel.kernels.runtime import launching_on, triton_runs_on, upload

_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class BeamOrder:
    def __init__(self, dense: DenseCache, num_beams: int) -> None:
        self._dense = dense
        self._num_beams = num_beams
        self._addresses: dict[tuple[int, ...], Tensor] = {}
        self._is_plain = all(type(half) is DynamicCache for half in halves_of(dense.cache))
        self._is_plain &= not any(
            is_foreign(x.reorder_cache) for x in dense.holders() if hasattr(x, "reorder_cache")
        )

    def reorder(self, rows: Tensor) -> None:
        """Do what the cache's `reorder_cache` does. Each row's parent is of its own prompt."""
        dense = self._dense
        cross = dense.cross
        if cross and not (self._is_plain and cross.repeats % self._num_beams == 0):
            cross.show_every_row()
            cross.cache.reorder_cache(rows)
        if not self._is_plain:
            return dense.own.reorder_cache(rows)
        in_buffers = {kv.layer: kv for kv in dense.filled_layers() if _is_in_buffers(kv)}
        for layer in dense.own.layers:
            if layer not in in_buffers:
                layer.reorder_cache(rows)
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        for kv in in_buffers.values():
            for buffer in kv.buffers:
                alike[kv.end, buffer.device, buffer.dtype, buffer.shape].append(buffer)
        for (end, *_), buffers in alike.items():
            self._reorder_buffers(buffers, rows, end)

    def _reorder_buffers(self, buffers: list[Tensor], rows: Tensor, num_columns: int) -> None:
        device = buffers[0].device
        addresses = tuple(map(Tensor.data_ptr, buffers))
        if addresses not in self._addresses:
            self._addresses[addresses] = upload(np.array(addresses), device)
        has_kernel = buffers[0].dtype in FLOATS and self._num_beams <= MAX_BEAMS
        reorder = (
            reorder_beams if has_kernel and triton_runs_on(device) else reorder_beams_reference
        )
        with launching_on(device):
            table = self._addresses[addresses]
            reorder(buffers, table, rows.to(device), self._num_beams, num_columns)


def _is_in_buffers(kv: DenseKV) -> bool:
    return type(kv.layer) in _PLAIN_LAYERS and kv.is_in_place
