"""The cache that transformers and users see."""

from __future__ import annotations

import copy
import operator
import sys
import threading
from collections.abc import Callable, Container
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from hfaccel.executors.base import Executor
from hfaccel.forks import free_in_child
from hfaccel.patches.cache.dense_copies import copy_from_dense, extend_dense
from hfaccel.patches.cache.padded_batch import PaddedBatch


def page_in_place(cache: Any) -> PagedCache:
    """Make the user's own `DynamicCache` a paged one, so that later calls need not copy it."""
    if type(cache) is not PagedCache:
        paged = PagedCache(copy.copy(cache))
        cache.__dict__ = _added_to(cache, _DENSE_NAMES) | vars(paged)
        cache.__class__ = PagedCache
    return cache


def _added_to(cache: Cache, own_names: Container[str]) -> dict[str, Any]:
    """Return the attributes that the user has given it."""
    return {name: value for name, value in vars(cache).items() if name not in own_names}


def _most_references(holder: Any) -> tuple[int, int]:
    """Count those to its list of layers, and to any one layer. Only a comparison means anything."""
    return sys.getrefcount(holder.layers), max(map(sys.getrefcount, holder.layers), default=0)


_DENSE_NAMES = frozenset(vars(DynamicCache()))
_UNSHARED = _most_references(SimpleNamespace(layers=[object()]))


class PagedCache(DynamicCache):
    """A paged batch in front of one of transformers' caches, `dense`, which lags behind it.

    What generation needs (the length, reordering, cropping) is done on the block tables. All else
    goes through `layers`, which brings `dense` up to date; from then on this is that cache.
    """

    offloading = False
    is_compileable = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A user who calls `type(cache)(...)` for an empty one gets transformers' own."""
        is_paged = bool(args) and isinstance(args[0], Cache)
        return super().__new__(cls) if is_paged else DynamicCache(*args, **kwargs)

    def __init__(self, dense: Cache) -> None:
        self.dense = dense
        self.layer_class_to_replicate = dense.layer_class_to_replicate
        self.batch: PaddedBatch | None = None
        # Set if the sequences lack tokens; see `completion`. It computes them, or raises.
        self.complete: Callable[[], None] | None = None
        self._unpaging = free_in_child(threading.RLock())  # Threads may read or copy one cache.
        self._dense_dtype = torch.float32
        self._dense_columns = 0  # How many `dense` holds.
        self._dense_rows: np.ndarray | None = None  # A reordering that it has yet to see.
        self._trimmed_at = 0  # When sliding layers last dropped their recorded past.

    def open(self, executor: Executor, mask: np.ndarray) -> PaddedBatch:
        """Return the batch of the cached columns that `mask` [rows, columns] keeps."""
        batch = self._whole_batch()
        if (
            batch is not None
            and executor.suits(batch.kv_cache)
            and np.array_equal(batch.mask, mask)
        ):
            batch.roll_back()
        else:
            self.unpage()
            batch = PaddedBatch(executor.cache_groups, executor.state_groups, len(mask))
            try:
                copy_from_dense(self.dense, mask, batch)
            except BaseException:
                batch.kv_cache.close()
                raise
            self._dense_dtype = executor.dtype
            self._dense_columns = mask.shape[1]
            self._trimmed_at = 0
            self.batch = batch
        self._limit_eviction(batch)
        return batch

    def unpage(self) -> Cache:
        """Bring `dense` up to date and give the blocks back."""
        if self.batch is not None or self.complete:
            with self._unpaging:
                self._whole_batch()
                self._flush()
                self.drop_blocks()
        return self.dense

    def drop_blocks(self) -> None:
        if self.batch is not None:
            self.batch.kv_cache.close()
        self.batch = self.complete = None

    def leave(self, is_wanted: bool, is_filled: bool, has_failed: bool) -> None:
        """End a call on it. If it `is_filled`, the caller wants `dense` and not the blocks."""
        # A layer that the caller still holds has to go on showing the cache.
        is_held = any(map(operator.gt, _most_references(self.dense), _UNSHARED))
        if is_wanted and not (is_filled or is_held):
            if self.batch is not None and not self.complete:
                self.batch.roll_back()
                if has_failed:
                    self.batch.kv_cache.shrink()
            return
        try:
            if is_wanted:
                self.unpage()
        finally:
            self.drop_blocks()

    def empty_dense(self, config: Any) -> None:
        """Free what `dense`, a `DynamicCache` of this config, holds. Any blocks have it all."""
        if not self._is_recording:
            self.dense.layers = DynamicCache(config=config).layers
            self._dense_columns = 0

    # transformers' interface

    @property
    def layers(self) -> list[Any]:
        return self.unpage().layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self.unpage().layers = layers

    @property
    def is_sliding(self) -> list[bool]:
        return self.dense.is_sliding

    @property
    def is_croppable(self) -> bool:
        return self.dense.is_croppable

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if (batch := self.batch) is None:
            return int(self.dense.get_seq_length(layer_idx))
        return batch.num_columns if layer_idx < len(self) else 0

    def __len__(self) -> int:
        groups = () if (batch := self.batch) is None else batch.kv_cache.groups
        return max([len(self.dense), *(group.layers[-1] + 1 for group in groups)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if (batch := self._whole_batch()) is None:
            return self.dense.reorder_cache(beam_idx)
        rows = beam_idx.cpu().numpy()
        if not (rows.ndim == 1 and rows.size and 0 <= rows.min() <= rows.max() < len(batch)):
            return self.unpage().reorder_cache(beam_idx)  # Stock's own result, or its error.
        batch.select(rows)
        self._dense_rows = rows.copy() if self._dense_rows is None else self._dense_rows[rows]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch is None:
            return self.dense.batch_repeat_interleave(repeats)
        self.reorder_cache(torch.arange(len(self.batch), device="cpu").repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        change = int(tokens_to_remove)
        batch = self._whole_batch()
        if batch is None or not self._can_crop_blocks(batch.num_columns, change):
            return self.unpage().crop(change)  # Stock's own result, or its error.
        batch.truncate(batch.num_columns + change)
        self._trimmed_at = batch.num_columns

    def activate_past_recording(self, **options: Any) -> None:
        if self.batch is not None and self.batch.kv_cache.state_groups:
            self.unpage()  # Blocks keep no earlier states.
        if not self._is_recording:
            self._trimmed_at = self.get_seq_length()
        self.dense.activate_past_recording(**options)
        if self.batch is not None:
            self._limit_eviction(self.batch)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Make copies and pickles transformers' own cache."""
        dense = self.unpage()
        added = _added_to(self, vars(PagedCache(dense)))
        return object.__new__, (type(dense),), vars(dense) | added

    def __repr__(self) -> str:
        return f"PagedCache(layers={len(self)}, length={self.get_seq_length()})"

    @property
    def _is_recording(self) -> bool:
        return any(getattr(layer, "record_past", False) for layer in self.dense.layers)

    def _whole_batch(self) -> PaddedBatch | None:
        """Return the batch, once its sequences have all their tokens."""
        if self.complete:
            self.complete()
        self.complete = None
        return self.batch

    def _limit_eviction(self, batch: PaddedBatch) -> None:
        """Let the engine evict only what `dense` would drop too."""
        layers = self.dense.layers
        windows = {}
        for index, group in enumerate(batch.kv_cache.groups):
            window = group.spec.sliding_window
            if window is not None and layers and all(layers[x].is_sliding for x in group.layers):
                windows[index] = window
        batch.kv_cache.eviction_windows = windows
        if windows:
            lengths = batch.tokens_before(self._trimmed_at)
            is_recording = self._is_recording
            for sequence, length in zip(batch.sequences, lengths.tolist(), strict=True):
                sequence.rollback_len = length if is_recording else None

    def _can_crop_blocks(self, num_columns: int, change: int) -> bool:
        if change > 0 or num_columns + change < self._dense_columns:
            return False
        if self.batch is not None and self.batch.kv_cache.state_groups:
            return False
        return self._is_recording or not any(
            layer.is_sliding and num_columns >= layer.get_max_length()
            for layer in self.dense.layers
        )

    def _flush(self) -> None:
        if (batch := self.batch) is None:
            return
        if self._dense_rows is not None and self._dense_columns:
            self.dense.reorder_cache(torch.from_numpy(self._dense_rows))
        self._dense_rows = None
        extend_dense(self.dense, batch, self._dense_columns, self._dense_dtype)
        self._dense_columns = columns = batch.num_columns
        for layer in self.dense.layers:
            if isinstance(layer, DynamicSlidingWindowLayer) and columns >= layer.sliding_window:
                recorded = columns - self._trimmed_at if layer.record_past else 0
                kept = slice(-(layer.sliding_window - 1 + recorded), None)
                # Cloned, since a view would keep every column's memory.
                layer.keys = layer.keys[:, :, kept].clone()
                layer.values = layer.values[:, :, kept].clone()
