"""The cache that transformers and users see."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicSlidingWindowLayer

from hfaccel.cache.block_pool import KVPool
from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.patches.dense_cache import extend_dense, read_dense
from hfaccel.patches.padded_batch import Sequences


class PagedCache(DynamicCache):
    """Pages in front of one of transformers' caches, `dense`, which lags behind them.

    What generation needs (the length, reordering, cropping) is done on the tables. All else
    goes through `layers`, which brings `dense` up to date; from then on this is that cache.
    """

    offloading = False
    is_compileable = False
    is_croppable = True

    def __init__(self, dense: Cache) -> None:
        self.dense = dense
        self.layer_class_to_replicate = dense.layer_class_to_replicate
        self.sequences: Sequences | None = None
        self.runner: Any = None  # Set while a generate() call is using the pages.
        self._dense_dtype = torch.float32
        self._dense_columns = 0  # How many `dense` holds.
        self._dense_rows: np.ndarray | None = None  # A reordering that it has yet to see.
        self._trimmed_at = 0  # When sliding layers last dropped their recorded past.

    def open(
        self, shapes: tuple[BlockLayout, ...], mask: np.ndarray, dense_dtype: torch.dtype
    ) -> Sequences:
        """The pages of the cached columns that `mask` [rows, columns] keeps."""
        if (sequences := self.sequences) is not None:
            if sequences.pool.shapes == shapes and np.array_equal(sequences.mask, mask):
                return sequences
            self.unpage()
        pool = KVPool(shapes)
        try:
            self.sequences = read_dense(self.dense, mask, pool)
        except BaseException:
            pool.close()
            raise
        self._dense_dtype, self._dense_columns, self._trimmed_at = dense_dtype, mask.shape[1], 0
        return self.sequences

    def unpage(self) -> Cache:
        """Bring `dense` up to date and give the pages back."""
        self._flush()
        self.drop_pages()
        return self.dense

    def drop_pages(self) -> None:
        if self.sequences is not None:
            self.sequences.pool.close()
        self.sequences = None

    def trim(self) -> None:
        """Give back what was reserved for columns that never came."""
        if self.sequences is not None:
            self.sequences.truncate(self.sequences.columns)
            self.sequences.pool.trim()

    def slide(self, next_columns: np.ndarray | int, cropped: bool = False) -> None:
        """Forget what no token from each row's next column on can see, if all layers slide."""
        layers, sequences = self.dense.layers, self.sequences
        if sequences is None or not layers or not all(layer.is_sliding for layer in layers):
            return
        if cropped or not self._is_recording:
            window = max(layer.get_max_length() for layer in layers)
            # One column of slack: a static sliding layer holds a whole window.
            sequences.forget(
                sequences.entries_before(np.arange(len(sequences)), next_columns - window)
            )

    # transformers' interface

    @property
    def layers(self) -> list[Any]:
        if self.runner is None:
            return self.unpage().layers
        self._flush()
        return self.dense.layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self.unpage().layers = layers

    @property
    def is_sliding(self) -> list[bool]:
        return self.dense.is_sliding

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self.sequences is None:
            return int(self.dense.get_seq_length(layer_idx))
        return self.sequences.columns if layer_idx < len(self) else 0

    def __len__(self) -> int:
        paged = 0 if self.sequences is None else self.sequences.pool.shapes[-1].model_layers.stop
        return max(len(self.dense), paged)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.sequences is None:
            return self.dense.reorder_cache(beam_idx)
        rows = beam_idx.cpu().numpy()
        self.sequences.select(rows)
        self._dense_rows = rows.copy() if self._dense_rows is None else self._dense_rows[rows]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.sequences is None:
            return self.dense.batch_repeat_interleave(repeats)
        self.reorder_cache(torch.arange(len(self.sequences)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        change, sequences = int(tokens_to_remove), self.sequences
        if sequences is None or not self._can_crop_pages(sequences.columns, change):
            return self.unpage().crop(change)  # Stock's own result, or its error.
        sequences.truncate(sequences.columns + change)
        self._trimmed_at = sequences.columns
        self.slide(sequences.columns, cropped=True)

    def activate_past_recording(self, **options: Any) -> None:
        if not self._is_recording:
            self._trimmed_at = self.get_seq_length()
        self.dense.activate_past_recording(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are transformers' own cache."""
        dense = self.unpage()
        return object.__new__, (type(dense),), copy.copy(vars(dense))

    def __repr__(self) -> str:
        return f"PagedCache(layers={len(self)}, length={self.get_seq_length()})"

    @property
    def _is_recording(self) -> bool:
        return any(getattr(layer, "record_past", False) for layer in self.dense.layers)

    def _can_crop_pages(self, columns: int, change: int) -> bool:
        if change > 0 or columns + change < self._dense_columns:
            return False
        return self._is_recording or not any(
            layer.is_sliding and columns >= layer.get_max_length() for layer in self.dense.layers
        )

    def _flush(self) -> None:
        if (sequences := self.sequences) is None:
            return
        if self._dense_rows is not None and self._dense_columns:
            self.dense.reorder_cache(torch.from_numpy(self._dense_rows))
        self._dense_rows = None
        extend_dense(self.dense, sequences, self._dense_columns, self._dense_dtype)
        self._dense_columns = columns = sequences.columns
        for layer in self.dense.layers:
            if isinstance(layer, DynamicSlidingWindowLayer) and columns >= layer.sliding_window:
                recorded = columns - self._trimmed_at if layer.record_past else 0
                kept = slice(-(layer.sliding_window - 1 + recorded), None)
                # Cloned, since a view would keep every column's memory.
                layer.keys = layer.keys[:, :, kept].clone()
                layer.values = layer.values[:, :, kept].clone()
