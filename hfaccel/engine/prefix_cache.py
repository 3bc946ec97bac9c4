"""One call's use of the prefix tree: what it takes from there, and what it leaves."""

import hashlib
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.prefix_tree import PrefixTree, RadixNode
from hfaccel.executors.fused.rotary import depends_on_length
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.runtime import launching_on
from hfaccel.patches.padded_batch import NO_BLOCK, Sequences


def tokens_decide_kv(weights: ModelSpec) -> bool:
    """Whether equal ids at equal positions give equal KV, as long as the checksum stays."""
    known = weights.contents is not None and weights.tokens_are_independent
    return known and not depends_on_length(weights.trunk.rotary)


def labels_of(ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return (positions << 32) + ids


class Prefixes:
    def __init__(self, tree: PrefixTree, weights: ModelSpec) -> None:
        self.tree, self.weights = tree, weights
        self.key = self._key()
        self._fed: list[tuple[np.ndarray, int, np.ndarray, Tensor]] = []
        self._finished: set[int] = set()
        self._prompt_columns = 0
        self._confirmed = False  # That the answers were made under the weights of `key`.

    def prefill(
        self,
        sequences: Sequences,
        wanted: np.ndarray,
        kept: int,
        compute: Callable[[np.ndarray], None],
    ) -> np.ndarray:
        """Fill the staged columns that `wanted` marks. Returns the mask of those computed.

        Rows that would compute the same page wait for the first of them, and copy it.
        """
        self._prompt_columns = wanted.shape[1]
        rows = np.flatnonzero(wanted.any(1)).tolist()
        labels = {row: self._labels(sequences, row, wanted[row]) for row in rows}
        limits = wanted[:, :-kept].sum(1)  # The columns whose logits are needed have to run.
        computed, restored = np.zeros_like(wanted), dict[RadixNode, int]()
        for may_wait in (True, False):
            matches = [self.tree.match(self.key, labels[row][: limits[row]]) for row in rows]
            lengths = np.min(self.weights.ranks.gather([length for _, length in matches]), 0)
            wave, waiting, begun = np.zeros_like(wanted), [], set()
            for row, (pages, _), length in zip(rows, matches, lengths, strict=True):
                beginning = labels[row][: length + BLOCK_SIZE].tobytes()
                if may_wait and length + BLOCK_SIZE <= limits[row] and beginning in begun:
                    waiting.append(row)
                    continue
                begun.add(beginning)
                sequences.share(
                    row, _restore(sequences, pages[: -(-length // BLOCK_SIZE)], restored)
                )
                wave[row] = wanted[row] & (wanted[row].cumsum() > length)
            # Only the rows hold these now, and a row may write to its last one.
            sequences.pool.allocator.release(np.array([*restored.values()], np.int64))
            restored.clear()
            compute(wave)
            for row in np.flatnonzero(wave.any(1)).tolist():
                self._insert(sequences, row, labels[row])
            computed, rows = computed | wave, waiting
            if not rows:
                break
        return computed

    def feed(self, rows: np.ndarray, column: int, positions: np.ndarray, ids: Tensor) -> None:
        """Note a decode step's tokens, without waiting for them."""
        self._fed.append((rows, column, positions, ids.clone()))

    def keep(self, sequences: Sequences, rows: np.ndarray) -> None:
        """Leave these rows' answers in the tree, once each."""
        new = [row for row in rows.tolist() if row not in self._finished]
        if not new or sequences.columns == self._prompt_columns:
            return
        self._finished.update(new)
        if self._fed:
            ids = iter(torch.cat([step[3] for step in self._fed]).tolist())
            for fed_rows, column, positions, _ in self._fed:
                own = np.fromiter(ids, np.int64, len(fed_rows))
                sequences.label(fed_rows, column, labels_of(own, positions)[:, None])
            self._fed.clear()
        mask = sequences.mask
        for row in new:
            self._insert(sequences, row, self._labels(sequences, row, mask[row]))

    def finish(self, sequences: Sequences) -> None:
        """Leave every answer, and see that no callback has changed the weights meanwhile."""
        self.keep(sequences, np.arange(len(sequences)))
        self._confirmed = bool(self._finished) and self._key() == self.key

    def close(self) -> None:
        if self._finished and not self._confirmed:
            self.tree.discard(self.key)

    def _labels(self, sequences: Sequences, row: int, mask: np.ndarray) -> np.ndarray:
        (columns,) = mask.nonzero()
        if self.weights.window:  # A window counts masked columns, which labels do not show.
            columns = columns[columns - columns[0] == np.arange(len(columns))]
        return sequences.labels[row, columns]

    def _insert(self, sequences: Sequences, row: int, labels: np.ndarray) -> None:
        def entries(page: int, count: int) -> list[Tensor] | None:
            block = sequences.tables[row, page]
            return None if block == NO_BLOCK else sequences.pool.entries(block, count)

        self.tree.insert(self.key, labels, entries)

    def _key(self) -> tuple[bytes, ...]:
        weights, rotary, by_device = self.weights, self.weights.trunk.rotary, defaultdict(list)
        for tensor in (*(weights.contents or ()), *rotary.buffers()):
            by_device[tensor.device].append(tensor)
        sums = []
        for device, tensors in by_device.items():
            with launching_on(device):
                sums.append(backend_for(device).checksums(tensors))
        constants = (weights.fingerprint, weights.window, getattr(rotary, "attention_scaling", 1))
        digest = hashlib.sha256(repr(constants).encode())
        for chunks in sums:
            digest.update(chunks.cpu().numpy().tobytes())
        return tuple(weights.ranks.gather(digest.digest()))


def _restore(
    sequences: Sequences, pages: list[RadixNode], restored: dict[RadixNode, int]
) -> np.ndarray:
    """Blocks with these pages' entries. `restored` has the blocks that other rows already got."""
    pool, new = sequences.pool, [page for page in pages if page not in restored]
    pool.make_available(len(new))
    restored |= {page: pool.allocator.allocate() for page in new}
    for index, slabs in enumerate(pool.parts if new else ()):
        sources = [page.entries[index] for page in new]
        *targets, last = (slabs.entries(restored[page], len(page)) for page in new)
        last.copy_(sources[-1])  # It may be partial, and a strided one would slow them all.
        if targets:
            torch._foreach_copy_(targets, sources[:-1])
        if last.is_cuda:  # Another thread may evict them before the copy has run.
            stream = torch.cuda.current_stream(last.device)
            for source in sources:
                source.record_stream(stream)
    return np.array([restored[page] for page in pages], np.int64)
